"""JAX's primitives, spelled out in the spec's ops and primitives."""

from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from opspec.graph.spelling import NotSpelled, cast
from opspec.graph.symbols import Symbol, constant
from opspec.lowering.given import Given
from opspec.runtime.frameworks import READABLE
from opspec.spec.op import TensorInfo
from opspec_jax.recorder.equations import arithmetic, indexing, moves, windows

RULES = arithmetic.RULES | moves.RULES | indexing.RULES | windows.RULES


def spell(equation: Any, symbols: list[Symbol], arrays: list[Any] | None) -> list[Symbol]:
    """A rule gets the equation's params, its inputs as `xs`, and their elements as `arrays`.

    Inside a function that is spelled out whole, nobody knows the elements.
    """
    name, likes = equation.primitive.name, [y.aval for y in equation.outvars]
    if not likes or any(str(y.dtype) not in READABLE for y in likes):
        raise NotSpelled
    if name in ("jit", "custom_jvp_call"):
        return _spell_all(body_of(equation), symbols)
    if name not in RULES:
        raise NotSpelled
    inputs = {"x": next(iter(symbols), None), "xs": symbols, "arrays": arrays}
    infos = [TensorInfo(y.shape, str(y.dtype)) for y in likes]
    found = RULES[name](Given(inputs | equation.params, infos))
    return [found] if isinstance(found, Symbol) else [y for y in found if y]


def body_of(equation: Any) -> Any:
    body = equation.params.get("jaxpr", equation.params.get("call_jaxpr"))
    return body if isinstance(body, ClosedJaxpr) else ClosedJaxpr(body, ())


def _spell_all(closed: Any, symbols: list[Symbol]) -> list[Symbol]:
    jaxpr = closed.jaxpr
    known = dict(zip(jaxpr.invars, symbols, strict=True))
    known |= {
        x: _literal(array, x) for x, array in zip(jaxpr.constvars, closed.consts, strict=True)
    }

    def read(atom: Any) -> Symbol:
        return _literal(atom.val, atom) if isinstance(atom, Literal) else known[atom]

    for equation in jaxpr.eqns:
        results = spell(equation, list(map(read, equation.invars)), None)
        for y, symbol in zip(equation.outvars, results, strict=True):
            known[y] = cast(symbol, str(y.aval.dtype))
    return list(map(read, jaxpr.outvars))


def _literal(value: Any, atom: Any) -> Symbol:
    dtype = str(atom.aval.dtype)
    if dtype not in READABLE:
        raise NotSpelled
    is_number = isinstance(value, float)
    return (
        cast(constant(value, "float64"), dtype) if is_number else constant(np.asarray(value), dtype)
    )
