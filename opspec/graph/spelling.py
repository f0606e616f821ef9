"""The small steps in which a recorder spells a function out. Each skips what would do nothing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opspec.graph.symbols import Symbol, apply, constant
from opspec.spec.dtypes import FLOATS

# A tensor, or a Python number.
Operand = Symbol | float


class NotSpelled(Exception):
    """The spec cannot express this form of the function."""


def cast(x: Symbol, dtype: str) -> Symbol:
    return x if x.dtype == dtype else apply("cast", x, dtype=dtype)


def viewed(x: Symbol, shape: Sequence[int]) -> Symbol:
    """One size may be -1."""
    given = math.prod(size for size in shape if size != -1)
    sizes = tuple(math.prod(x.shape) // max(given, 1) if n == -1 else int(n) for n in shape)
    return x if x.shape == sizes else apply("view", x, shape=sizes)


def transposed(x: Symbol, axes: Sequence[int]) -> Symbol:
    order = tuple(axis % x.ndim for axis in axes)
    return x if order == tuple(range(x.ndim)) else apply("transpose", x, axes=order)


def swapped(x: Symbol, first: int, second: int) -> Symbol:
    axes = list(range(x.ndim))
    if axes:
        axes[first], axes[second] = axes[second], axes[first]
    return transposed(x, axes)


def broadcast(x: Symbol, shape: Sequence[int]) -> Symbol:
    return x if x.shape == tuple(shape) else apply("broadcast", x, shape=tuple(shape))


def with_axis(x: Symbol, axis: int) -> Symbol:
    """With a new axis of size 1."""
    axis %= x.ndim + 1
    return viewed(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def without_axis(x: Symbol, axis: int) -> Symbol:
    return viewed(x, [size for other, size in enumerate(x.shape) if other != axis % x.ndim])


def sliced(x: Symbol, parts: dict[int, slice]) -> Symbol:
    """Python's slices, by axis."""
    slices = [slice(None)] * x.ndim
    for axis, part in parts.items():
        slices[axis] = part
    if all(range(n)[part] == range(n) for n, part in zip(x.shape, slices, strict=True)):
        return x
    starts, stops, steps = zip(*((s.start, s.stop, s.step or 1) for s in slices), strict=True)
    return apply("slice", x, starts=starts, stops=stops, steps=steps)


def split(x: Symbol, sizes: Sequence[int], axis: int) -> list[Symbol]:
    ends = np.cumsum(sizes).tolist()
    return [sliced(x, {axis: slice(end - n, end)}) for n, end in zip(sizes, ends, strict=True)]


def joined(xs: Sequence[Symbol], axis: int) -> Symbol:
    return apply("concat" if xs[0].dtype in FLOATS else "join", *xs, axis=axis % xs[0].ndim)


def filled(shape: Sequence[int], value: Operand, dtype: str) -> Symbol:
    return broadcast(tensor(value, dtype), shape)


def tensor(x: Operand, dtype: str) -> Symbol:
    return cast(x, dtype) if isinstance(x, Symbol) else constant(x, dtype)


def operand(x: Operand, dtype: str) -> Symbol:
    """For arithmetic in `dtype`. A number, or a wider tensor of rank 0, may keep its digits."""
    if dtype not in FLOATS:
        return tensor(x, dtype)
    if not isinstance(x, Symbol):
        return constant(x, "float64")
    wider = x.dtype == "float64" or (x.dtype == "float32" and dtype != "float64")
    return cast(x, "float64" if x.ndim == 0 and wider and x.dtype != dtype else dtype)


def arithmetic(name: str, dtype: str, *operands: Operand) -> Symbol:
    """A broadcasting primitive that computes in `dtype`. "add" is the op where that applies."""
    xs = [operand(x, dtype) for x in operands]
    if all(x.dtype != dtype for x in xs):
        xs[0] = cast(xs[0], dtype)
    if name == "add" and not (dtype in FLOATS and xs[0].info == xs[1].info):
        name = "broadcast_add"
    return apply(name, *xs)


def scaled(x: Operand, factor: Any, dtype: str) -> Operand:
    if factor == 1:
        return x
    return arithmetic("mul", dtype, x, factor) if isinstance(x, Symbol) else x * factor


def chosen(condition: Symbol, x: Operand, y: Operand, dtype: str) -> Symbol:
    xs = [cast(one, dtype) if isinstance(one, Symbol) else operand(one, dtype) for one in (x, y)]
    if all(one.dtype != dtype for one in xs):
        xs[0] = cast(xs[0], dtype)
    return apply("where", cast(condition, "bool"), *xs)


def padded(x: Symbol, widths: Sequence[tuple[int, int]], value: float = 0) -> Symbol:
    """With a constant, on every dtype. A negative width crops."""
    if x.dtype in FLOATS:
        return apply("pad", x, widths, value=value) if np.any(widths) else x
    for axis, (before, after) in enumerate(widths):
        x = sliced(x, {axis: slice(max(-before, 0), after if after < 0 else None)})
        ends = [
            filled((*x.shape[:axis], max(width, 0), *x.shape[axis + 1 :]), value, x.dtype)
            for width in (before, after)
        ]
        x = joined([ends[0], x, ends[1]], axis) if max(before, after) > 0 else x
    return x
