"""Primitives that put the same elements in other places, known before the call."""

import numpy as np

from opspec.graph.spelling import (
    broadcast,
    filled,
    joined,
    padded,
    sliced,
    split,
    transposed,
    viewed,
    with_axis,
)
from opspec.graph.symbols import Symbol, apply, constant
from opspec.lowering import RULES as SHARED
from opspec.lowering.given import Given, Rule
from opspec_jax.recorder.equations.arithmetic import number


def _broadcast_in_dim(a: Given) -> Symbol:
    sizes = dict(zip(a.broadcast_dimensions, a.x.shape, strict=True))
    x = transposed(a.x, np.argsort(a.broadcast_dimensions).tolist())
    return broadcast(viewed(x, [sizes.get(axis, 1) for axis in range(len(a.y.shape))]), a.y.shape)


def _slice(a: Given) -> Symbol:
    parts = map(slice, a.start_indices, a.limit_indices, a.strides or [1] * a.x.ndim)
    return sliced(a.x, dict(enumerate(parts)))


def _iota(a: Given) -> Symbol:
    sizes = [size if axis == a.dimension else 1 for axis, size in enumerate(a.y.shape)]
    steps = np.arange(a.y.shape[a.dimension]).reshape(sizes)
    return broadcast(constant(steps, a.y.dtype), a.y.shape)


def dilated(x: Symbol, gaps: list[int], value: float = 0) -> Symbol:
    """With so many further elements between each two, along each axis."""
    for axis, gap in enumerate(gaps):
        if gap and (size := x.shape[axis]) > 1:
            widths = [(0, gap * (other == axis + 1)) for other in range(x.ndim + 1)]
            shape = (*x.shape[:axis], size * (gap + 1), *x.shape[axis + 1 :])
            spread = viewed(padded(with_axis(x, axis + 1), widths, value), shape)
            x = sliced(spread, {axis: slice(-gap)})
    return x


def _pad(a: Given) -> Symbol:
    def around(x: Symbol, value: float) -> Symbol:
        x = dilated(x, [gap for _, _, gap in a.padding_config], value)
        grown = padded(x, [(max(low, 0), max(high, 0)) for low, high, _ in a.padding_config], value)
        return padded(grown, [(min(low, 0), min(high, 0)) for low, high, _ in a.padding_config])

    fill = number(a.xs[1])
    if not isinstance(fill, Symbol):
        return around(a.x, fill)
    if fill.array is not None:
        return around(a.x, fill.array.item())
    return apply("where", around(filled(a.x.shape, True, "bool"), False), around(a.x, 0), fill)


RULES: dict[str, Rule] = {
    "stop_gradient": SHARED["detach"],
    "squeeze": SHARED["view"],
    "reshape": lambda a: viewed(transposed(a.x, a.get("dimensions", range(a.x.ndim))), a.y.shape),
    "transpose": lambda a: transposed(a.x, a.permutation),
    "rev": lambda a: sliced(a.x, dict.fromkeys(a.dimensions, slice(None, None, -1))),
    "concatenate": lambda a: joined(a.xs, a.dimension),
    "stack": lambda a: joined([with_axis(x, a.axis) for x in a.xs], a.axis),
    "split": lambda a: split(a.x, a.sizes, a.axis),
    "unstack": lambda a: SHARED["unbind"](a.changed(dim=a.axis)),
    "tile": lambda a: SHARED["repeat"](a.changed(repeats=a.reps)),
    "broadcast_in_dim": _broadcast_in_dim,
    "slice": _slice,
    "iota": _iota,
    "pad": _pad,
}
