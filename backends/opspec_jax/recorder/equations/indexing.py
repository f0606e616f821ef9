"""Primitives that read or write windows of a tensor, at positions that another tensor gives."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from opspec.graph.indexing import assigned, indexed
from opspec.graph.spelling import (
    NotSpelled,
    arithmetic,
    broadcast,
    cast,
    chosen,
    padded,
    sliced,
    transposed,
    viewed,
)
from opspec.graph.symbols import Symbol, apply, constant
from opspec.lowering.given import Given, Rule
from opspec.spec.dtypes import FLOATS


class _Windows:
    """One window of `sizes` for each index vector, whose entries are its starts on `axes`.

    The windows are laid out as the batch, then their extent on `self.axes`, then on the others.
    Where the recorded indices are in range, as they mostly are, nothing is spelled for any other.
    """

    def __init__(
        self,
        a: Given,
        sizes: Sequence[int],
        axes: Sequence[int],
        batching: dict[int, int],
    ) -> None:
        x, vectors = a.xs[:2]
        self.batch, self.sizes = vectors.shape[:-1], sizes
        self.axes = [*axes, *batching]
        self.order = [*self.axes, *(axis for axis in range(x.ndim) if axis not in self.axes)]
        self.valid: Symbol | None = None
        self.starts: list[Symbol] = []
        for entry, axis in enumerate(axes):
            start = viewed(sliced(vectors, {-1: slice(entry, entry + 1)}), self.batch)
            known, last = a.arrays and a.arrays[1][..., entry], x.shape[axis] - sizes[axis]
            if known is None or known.min(initial=0) < 0 or known.max(initial=0) > last:
                given, start = cast(start, "int64"), apply("clip", cast(start, "int64"), 0, last)
                fits = apply("equal", given, start)
                self.valid = apply("bitwise_and", self.valid, fits) if self.valid else fits
            self.starts.append(start)
        for other in batching.values():
            shape = [size if n == other else 1 for n, size in enumerate(self.batch)]
            self.starts.append(constant(np.arange(self.batch[other]).reshape(shape)))
        if not self.starts:
            raise NotSpelled

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.batch, *(self.sizes[axis] for axis in self.order))

    def indices(self) -> list[Symbol]:
        """For each of `axes`, as the batch and then the windows' extent on `axes`."""
        count, found = len(self.axes), []
        for number, (axis, start) in enumerate(zip(self.axes, self.starts, strict=True)):
            index = self.spread(start, count)
            if self.sizes[axis] != 1:
                steps = np.arange(self.sizes[axis]).reshape(-1, *[1] * (count - number - 1))
                index = arithmetic("add", "int64", index, constant(steps))
            found.append(index)
        shape = self.shape[: len(self.batch) + count]
        return [broadcast(found[0], shape), *found[1:]]

    def spread(self, of_batch: Symbol, count: int) -> Symbol:
        return viewed(of_batch, (*of_batch.shape, *[1] * count))

    def arrangement(self, window_places: Sequence[int], dropped: Sequence[int]) -> list[int]:
        """For each axis of JAX's own layout, the one here. The dropped ones, of size 1, follow."""
        here = {axis: len(self.batch) + number for number, axis in enumerate(self.order)}
        kept = iter(here[axis] for axis in sorted(here) if axis not in dropped)
        batch = iter(range(len(self.batch)))
        rank = len(self.batch) + len(window_places)
        order = [next(kept if place in window_places else batch) for place in range(rank)]
        return [*order, *(here[axis] for axis in dropped)]


def _gather(a: Given) -> Symbol:
    numbers, x = a.dimension_numbers, a.x
    batching = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    windows = _Windows(a, a.slice_sizes, numbers.start_index_map, dict(batching))
    whole = [axis for axis in range(x.ndim) if axis not in windows.axes]
    x = transposed(sliced(x, {axis: slice(a.slice_sizes[axis]) for axis in whole}), windows.order)
    is_lookup = windows.axes == [0] and x.ndim == 2 and a.slice_sizes[0] == 1
    if is_lookup and x.dtype in FLOATS:
        y = viewed(apply("embedding", windows.starts[0], x), windows.shape)
    else:
        y = indexed(x, windows.indices())
    if windows.valid and a.mode.name != "CLIP":
        if a.mode.name != "FILL_OR_DROP" and a.arrays:
            raise NotSpelled  # a broken promise has no specified result
        y = chosen(windows.spread(windows.valid, x.ndim), y, a.get("fill_value", 0), x.dtype)
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    return viewed(transposed(y, windows.arrangement(numbers.offset_dims, dropped)), a.y.shape)


def _scatter(reduce: str | None, a: Given) -> Symbol:
    numbers, (x, _, updates) = a.dimension_numbers, a.xs
    if reduce is None and a.get("update_jaxpr"):  # it applies a function
        raise NotSpelled
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    extents = iter(updates.shape[place] for place in numbers.update_window_dims)
    sizes = [1 if axis in dropped else next(extents) for axis in range(x.ndim)]
    batching = zip(
        numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True
    )
    windows = _Windows(a, sizes, numbers.scatter_dims_to_operand_dims, dict(batching))
    if any(sizes[n] != x.shape[n] for n in range(x.ndim) if n not in windows.axes):
        raise NotSpelled
    back = np.argsort(windows.arrangement(numbers.update_window_dims, dropped)).tolist()
    updates = transposed(viewed(updates, (*updates.shape, *[1] * len(dropped))), back)
    updates, reduce = (apply("neg", updates), "add") if reduce == "sub" else (updates, reduce)
    x, (first, *others) = transposed(x, windows.order), windows.indices()
    rows = x.shape[0]
    if windows.valid and a.mode.name != "CLIP":  # what is dropped lands in a further row
        first = chosen(windows.spread(windows.valid, len(windows.axes)), first, rows, "int64")
        x = padded(x, [(0, 1), *[(0, 0)] * (x.ndim - 1)])
    y = sliced(assigned(x, [first, *others], updates, reduce), {0: slice(rows)})
    return transposed(y, np.argsort(windows.order).tolist())


def _spans(x: Symbol, starts: Sequence[Symbol], sizes: Sequence[int]) -> dict[int, Symbol]:
    """The positions of a window on each axis that it does not fill. It is moved to fit."""
    return {
        axis: arithmetic(
            "add",
            "int64",
            apply("clip", cast(start, "int64"), 0, whole - size),
            constant(np.arange(size)),
        )
        for axis, (start, size, whole) in enumerate(zip(starts, sizes, x.shape, strict=True))
        if size != whole
    }


def _dynamic_slice(a: Given) -> Any:
    y = a.x
    for axis, span in _spans(a.x, a.xs[1:], a.slice_sizes).items():
        y = apply("take", y, span, axis=axis)
    return y


def _dynamic_update_slice(a: Given) -> Any:
    x, update, *starts = a.xs
    if not (spans := _spans(x, starts, update.shape)):
        return update
    order = [*spans, *(axis for axis in range(x.ndim) if axis not in spans)]
    grid = [viewed(y, (-1, *[1] * (len(spans) - n - 1))) for n, y in enumerate(spans.values())]
    y = assigned(transposed(x, order), grid, transposed(update, order))
    return transposed(y, np.argsort(order).tolist())


RULES: dict[str, Rule] = {
    "gather": _gather,
    "scatter": partial(_scatter, None),
    **{
        f"scatter{joint}{name}": partial(_scatter, name)
        for name in ("add", "sub", "mul", "max", "min")
        for joint in "-_"
    },
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
}
