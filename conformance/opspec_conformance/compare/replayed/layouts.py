"""The ways in which one side may hold the other's value in another order."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from opspec.spec.dtypes import Array
from opspec_conformance.compare.replayed.closeness import are_equal, places, squashed, typical

Shape = tuple[int, ...]
_MOST_AXES = 6
_SAMPLE = 256


@dataclass(frozen=True, eq=False)
class Layout:
    """From A's form of a value to B's: as `split`, transposed by `axes`, then as `shape`."""

    split: Shape
    axes: Shape
    shape: Shape
    # Where each of B's elements is in A, if no transposition says it.
    order: Array | None = None

    @classmethod
    def plain(cls, shape: Shape) -> "Layout":
        return cls((-1,) if math.prod(shape) else (0,), (0,), shape)

    @property
    def keeps_order(self) -> bool:
        return self.order is None and self.axes == tuple(range(len(self.axes)))

    def __call__(self, array: Array) -> Array:
        if self.order is not None:
            return np.asarray(array.ravel()[self.order].reshape(self.shape))
        return array.reshape(self.split).transpose(self.axes).reshape(self.shape)

    def undo(self, array: Array, shape: Shape) -> Array:
        """B's form as A's, which has this shape."""
        if self.order is not None:
            return np.asarray(array.ravel()[np.argsort(self.order)].reshape(shape))
        if self.keeps_order:
            return array.reshape(shape)
        moved = array.reshape([self.split[axis] for axis in self.axes])
        return moved.transpose(np.argsort(self.axes)).reshape(shape)

    def transposes(self, source: Shape) -> bool:
        """Whether it merges and splits no axis of a value with this shape."""
        moved = tuple(self.split[axis] for axis in self.axes)
        return self.order is None and (self.split, moved) == (
            _squeezed(source),
            _squeezed(self.shape),
        )

    def moves_channels(self, source: Shape) -> bool:
        """Whether it only takes one axis to the end, or from there, past a block of others."""
        lead = next((n for n, axis in enumerate(self.axes) if axis != n), 0)
        rest, last = self.axes[lead:], len(self.axes) - 1
        turns = (*range(lead + 1, last + 1), lead), (last, *range(lead, last))
        return self.transposes(source) and lead <= 1 and len(rest) > 2 and rest in turns


def fitting(a: Shape, b: Shape) -> list[Layout]:
    """The transpositions that turn one shape into the other, or else a reshape."""
    first, second = _squeezed(a), _squeezed(b)
    orders = _orders(len(first)) if sorted(first) == sorted(second) else []
    found = [Layout(first, o, b) for o in orders if tuple(first[n] for n in o) == second]
    found.sort(key=lambda layout: (not layout.keeps_order, not layout.moves_channels(a)))
    return found or [Layout.plain(b)]


def possible(a: Shape, b: Shape) -> Iterator[Layout]:
    """With those that also merge or split axes, the likeliest first."""
    yield from fitting(a, b)
    first, second = _squeezed(a), _squeezed(b)
    if first == second and len(first) < 2:
        return
    yield from (Layout(first, order, b) for order in _orders(len(first)))
    for order in _orders(len(second))[1:]:
        yield Layout(tuple(second[n] for n in order), tuple(map(int, np.argsort(order))), b)


def exact(a: Array, b: Array) -> Layout | None:
    """A layout in which the two are one value."""
    if a.size != b.size:
        return None
    where = places(b.size, 32)
    wanted, slack = b.flat[where].astype(np.float64), typical(b)
    for layout in possible(a.shape, b.shape):
        found = _picked(a, layout, where)
        is_close = np.allclose(found, wanted, 1e-8, 1e-8 * slack, equal_nan=True)
        if is_close and are_equal(layout(a), b):
            return layout
    # Masks and labels hold the same few values by chance. With the same axes, the order is wrong.
    same_axes = sorted(_squeezed(a.shape)) == sorted(_squeezed(b.shape))
    if same_axes or a.dtype.kind != "f" or b.dtype.kind != "f":
        return None
    first, second = np.argsort(a, axis=None), np.argsort(b, axis=None)
    order = np.empty_like(first)
    order[second] = first
    layout = Layout((-1,), (0,), b.shape, order)
    return layout if are_equal(layout(a), b) else None


def closest(a: Array, b: Array) -> tuple[Layout, float]:
    """The layout in which the two are most alike, and their correlation in it."""
    where, scales = places(b.size, _SAMPLE), [typical(x) or 1.0 for x in (a, b)]
    wanted = _standardised(b.flat[where], scales[1])
    best = Layout.plain(b.shape), -2.0
    for layout in possible(a.shape, b.shape):
        alike = float(_standardised(_picked(a, layout, where), scales[0]) @ wanted)
        if alike > best[1] + 1e-9:
            best = layout, alike
    return best


def _standardised(values: Array, scale: float) -> Array:
    with np.errstate(all="ignore"):
        values = squashed(values / scale)
    values = values - values.mean() if values.size else values
    return np.asarray(values / (np.linalg.norm(values) or 1.0))


def _picked(a: Array, layout: Layout, where: Array) -> Array:
    """Some elements of `layout(a)`, without making it."""
    if not layout.keeps_order:
        moved = np.unravel_index(where, [layout.split[axis] for axis in layout.axes])
        where = np.asarray(
            np.ravel_multi_index([moved[n] for n in np.argsort(layout.axes)], layout.split)
        )
    return np.asarray(a.flat[where], np.float64)


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _orders(rank: int) -> list[Shape]:
    if rank > _MOST_AXES:
        return [tuple(range(rank))]
    return list(itertools.permutations(range(rank)))
