"""The functions on complex tensors, which a trace holds with a last axis of two real numbers.

`complex` names the arguments that are such tensors.
"""

from functools import partial

from opspec.graph.spelling import (
    NotSpelled,
    broadcast,
    cast,
    filled,
    joined,
    split,
    with_axis,
    without_axis,
)
from opspec.graph.symbols import Symbol, apply, constant
from opspec.lowering.given import Given, Rule, by_rule
from opspec_torch.recorder.aten.call import RULES as ON_REALS


def _parts(a: Given, name: str) -> list[Symbol]:
    if not isinstance(x := a.get(name), Symbol):
        return [constant(part, "float64") for part in (x.real, x.imag)]
    x = cast(x, a.y.dtype)
    if name not in a.complex:
        return [x, filled(x.shape, 0, x.dtype)]
    return [without_axis(part, -1) for part in split(x, [1, 1], -1)]


def _paired(a: Given, *parts: Symbol) -> Symbol:
    return joined([with_axis(broadcast(part, a.y.shape[:-1]), -1) for part in parts], -1)


def _product(a: Given) -> Symbol:
    (p, q), (r, s), times = _parts(a, "self"), _parts(a, "other"), partial(apply, "mul")
    real = apply("sub", times(p, r), times(q, s))
    return _paired(a, real, apply("broadcast_add", times(p, s), times(q, r)))


def _sum(name: str, a: Given) -> Symbol:
    if a.alpha != 1:
        raise NotSpelled
    return _paired(a, *map(partial(apply, name), _parts(a, "self"), _parts(a, "other")))


def _polar(a: Given) -> Symbol:
    return _paired(a, *(apply("mul", a.abs, apply(name, a.angle)) for name in ("cos", "sin")))


def _converted(a: Given) -> Symbol:
    real, imaginary = _parts(a, "self")
    return real if real.shape == a.y.shape else _paired(a, real, imaginary)


def _moved(rule: Rule, a: Given) -> list[Symbol]:
    """The rule for real tensors, with axes counted from the front, which leaves the pairs alone."""
    rank = a.x.ndim - 1
    axes = {name: a.get(name) % rank for name in ("dim", "dim0", "dim1") if a.get(name) is not None}
    if (order := a.get("dims")) is not None:
        axes["dims"] = [*(axis % rank for axis in order), rank]
    return by_rule(rule, a.changed(**axes))


_MOVES = """view unsafe_view reshape_alias squeeze unsqueeze alias clone detach expand slice select
transpose permute split split_with_sizes index index_select"""
RULES: dict[str, Rule] = {
    **{name: partial(_moved, ON_REALS[name]) for name in _MOVES.split()},
    **dict.fromkeys(("view_as_complex", "view_as_real"), lambda a: a.x),
    "complex": lambda a: _paired(a, a.real, a.imag),
    "polar": _polar,
    "to_copy": _converted,
    "mul": _product,
    "add": partial(_sum, "broadcast_add"),
    "sub": partial(_sum, "sub"),
}
