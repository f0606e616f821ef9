"""Runs of equations that are one function of `jax.nn`, and so one op of the spec.

Taken apart, they would hold constants that are already rounded to the tensor's type. A run counts
only if it is, equation for equation, what that function gives when it is traced here.
"""

import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, Literal

from opspec.graph.symbols import Symbol, apply
from opspec.spec.dtypes import FLOATS
from opspec_jax.recorder.kernels import Kernel
from opspec_jax.recorder.places import callers, own_function
from opspec_jax.recorder.staging import jaxpr_of

Options = tuple[tuple[str, Any], ...]

_WHOLE = ("relu", "relu6", "silu", "log_softmax")  # each is one equation that holds a jaxpr
_INLINE = {jax.nn.gelu.__code__: "gelu", jax.nn.softmax.__code__: "softmax"}


class Idiom(NamedTuple):
    name: str
    options: Options
    invars: list[Any]
    outvars: list[Any]
    last: Any  # its last equation

    @property
    def kernel(self) -> Kernel:
        return _kernel(self.name, self.options)

    def spell(self, symbols: list[Symbol], arrays: list[Any]) -> list[Symbol]:
        attrs = dict(self.options)
        if self.name == "relu6":
            return [apply("clip", *symbols, 0.0, 6.0)]
        if self.name == "gelu":
            attrs["approximate"] = "tanh" if attrs["approximate"] else "none"
        return [apply(self.name, *symbols, **attrs)]


def with_idioms(jaxpr: Any) -> list[Any]:
    """Its equations, with an `Idiom` in the place of each run that is one."""
    equations, steps, at = jaxpr.eqns, [], 0
    uses = _uses([*(x for equation in equations for x in equation.invars), *jaxpr.outvars])
    while at < len(equations):
        step, count = next(_matches(equations, at, uses), (equations[at], 1))
        steps.append(step)
        at += count
    return steps


def _uses(atoms: list[Any]) -> Counter[Any]:
    return Counter(x for x in atoms if not isinstance(x, Literal))


def _matches(equations: list[Any], at: int, uses: Counter[Any]) -> Iterator[tuple[Idiom, int]]:
    first, name = equations[at], _name(equations[at])
    # The first equations may only prepare a number.
    given = (x for later in equations[at : at + 2] for x in _uses(later.invars))
    x = next((x for x in given if x not in first.outvars), None) if name else None
    if x is None or str(x.aval.dtype) not in FLOATS:
        return
    for options in _options(name, x.aval.ndim):
        template = _template(name, options, x.aval)
        run = equations[at : at + len(template.eqns)]
        if [one.primitive for one in run] != [one.primitive for one in template.eqns]:
            continue
        inner = [y for equation in run[:-1] for y in equation.outvars]
        inside = _uses([atom for equation in run for atom in equation.invars])
        if set(inside) != {x, *inner} or any(inside[y] != uses[y] for y in inner):
            continue
        found = Jaxpr([], [x], run[-1].outvars, run, debug_info=template.debug_info)
        if str(found) == str(template):
            yield Idiom(name, options, [x], run[-1].outvars, run[-1]), len(run)


def _name(equation: Any) -> str:
    body = equation.params.get("jaxpr", equation.params.get("call_jaxpr"))
    if equation.primitive.name in ("jit", "custom_jvp_call") and own_function(body) in _WHOLE:
        return own_function(body)
    return next((_INLINE[code] for code in callers(equation) if code in _INLINE), "")


def _options(name: str, rank: int) -> list[Options]:
    if name == "gelu":
        return [(("approximate", approximate),) for approximate in (True, False)]
    return [(("axis", axis),) for axis in range(rank)[::-1]] if "softmax" in name else [()]


def _kernel(name: str, options: Options) -> Kernel:
    return Kernel((name, options), lambda x: [getattr(jax.nn, name)(x, **dict(options))])


@functools.lru_cache(256)
def _template(name: str, options: Options, like: Any) -> Any:
    return jaxpr_of(_kernel(name, options).function, like).jaxpr
