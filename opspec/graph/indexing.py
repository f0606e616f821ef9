"""NumPy's indexing by arrays, in primitives."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opspec.graph.spelling import (
    NotSpelled,
    arithmetic,
    broadcast,
    cast,
    sliced,
    transposed,
    viewed,
)
from opspec.graph.symbols import Symbol, apply, constant

# For each leading axis, its indices, or None to take the whole of it.
Indices = Sequence[Symbol | None]


def positions(mask: Symbol, count: int) -> list[Symbol]:
    """The indices that a mask with `count` true elements stands for, one for each of its axes."""
    found = apply("nonzero", mask, count=count)
    return [
        viewed(sliced(found, {1: slice(axis, axis + 1)}), (count,)) for axis in range(mask.ndim)
    ]


class _Selection:
    """The indexed axes as one, in the place where NumPy puts the indices' own axes."""

    def __init__(self, x: Symbol, indices: Indices) -> None:
        given = {axis: cast(i, "int64") for axis, i in enumerate(indices) if i is not None}
        if not given:
            raise NotSpelled
        rest = [axis for axis in range(x.ndim) if axis not in given]
        self.axis = min(given) if max(given) - min(given) < len(given) else 0
        self.order = [*rest[: self.axis], *given, *rest[self.axis :]]
        self.moved = transposed(x, self.order)
        before, after = self.moved.shape[: self.axis], self.moved.shape[self.axis + len(given) :]
        self.flat = viewed(self.moved, (*before, math.prod(x.shape[a] for a in given), *after))
        (_, self.index), *others = given.items()
        for axis, index in others:  # only the first index may stay negative
            index = arithmetic("mod", "int64", index, x.shape[axis])
            scaled = arithmetic("mul", "int64", self.index, x.shape[axis])
            self.index = arithmetic("add", "int64", scaled, index)
        self.shape = (*before, *self.index.shape, *after)


def indexed(x: Symbol, indices: Indices) -> Symbol:
    """`x[indices]`."""
    where = _Selection(x, indices)
    return apply("take", where.flat, where.index, axis=where.axis)


def assigned(x: Symbol, indices: Indices, values: Symbol, reduce: str | None = None) -> Symbol:
    """`x` after `x[indices] = values`."""
    where = _Selection(x, indices)
    values = viewed(cast(values, x.dtype), values.shape[max(values.ndim - len(where.shape), 0) :])
    values = broadcast(values, where.shape)
    y = apply("put", where.flat, where.index, values, axis=where.axis, reduce=reduce)
    return transposed(viewed(y, where.moved.shape), np.argsort(where.order).tolist())


def subscripted(x: Symbol, items: Sequence[Any]) -> Symbol:
    """`x[items]`, of slices, whole numbers, None, an ellipsis and indices. Numbers select first."""
    given = sum(item is not None and item is not ... for item in items)
    items = list(items) if any(item is ... for item in items) else [*items, ...]
    at = next(number for number, item in enumerate(items) if item is ...)
    items[at : at + 1] = [slice(None)] * (x.ndim - given)
    parts: dict[int, slice] = {}
    shape: list[int] = []
    indices: list[Symbol | None] = []
    for item in items:
        size = 1 if item is None else x.shape[len(parts)]
        if isinstance(item, int):
            parts[len(parts)] = slice(item % size, item % size + 1)
            continue
        part = item if isinstance(item, slice) else slice(None)
        parts |= {} if item is None else {len(parts): part}
        shape.append(len(range(size)[part]))
        indices.append(item if isinstance(item, Symbol) else None)
    y = viewed(sliced(x, parts), shape)
    return indexed(y, indices) if any(indices) else y


def overwritten(x: Symbol, items: Sequence[Any], values: Symbol) -> Symbol:
    """`x` after `x[items] = values`."""
    places = subscripted(constant(np.arange(math.prod(x.shape)).reshape(x.shape)), items)
    return viewed(assigned(viewed(x, (-1,)), [places], values), x.shape)
