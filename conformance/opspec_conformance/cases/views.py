"""The same values under other strides. The gaps hold a value that no correct kernel reads."""

from collections.abc import Callable

import numpy as np

from opspec.spec.dtypes import Array

_POISON = 99


def _window(array: Array, shape: list[int], index: tuple[slice, ...]) -> Array:
    view = np.full(shape, _POISON, array.dtype)[index]
    view[...] = array
    return view


def _stored_as(array: Array, order: list[int]) -> Array:
    return np.array(array.transpose(order), order="C").transpose(np.argsort(order))


def _permuted(array: Array) -> Array:
    """Channels-last memory under a channels-first shape."""
    rank = array.ndim
    return _stored_as(array, [0, *range(2, rank), 1] if rank > 2 else list(range(rank))[::-1])


def _planar(array: Array) -> Array:
    """Channels-first memory under a channels-last shape."""
    rank = array.ndim
    return _stored_as(array, [0, rank - 1, *range(1, rank - 1)] if rank > 1 else [0])


def _transposed(array: Array) -> Array:
    return np.array(array, order="F")


def _stepped(array: Array) -> Array:
    return _window(array, [2 * n for n in array.shape], (slice(None, None, 2),) * array.ndim)


def _sliced(array: Array) -> Array:
    """Rows stay dense, but every axis is cut out of a longer one."""
    return _window(array, [n + 2 for n in array.shape], (slice(1, -1),) * array.ndim)


def _offset(array: Array) -> Array:
    """Dense, but three elements into its storage, and so off every vector alignment."""
    return _window(array.ravel(), [array.size + 3], (slice(3, None),)).reshape(array.shape)


def _reversed(array: Array) -> Array:
    return np.flip(np.array(np.flip(array), order="C"))


def _broadcast(array: Array) -> Array:
    """Stride 0 along each axis on which the values repeat."""
    core = array
    for axis in range(array.ndim):
        first = core.take([0], axis)
        if np.broadcast_to(first, core.shape).tobytes() == core.tobytes():
            core = first
    return np.broadcast_to(np.array(core), array.shape)


VIEWS: dict[str, Callable[[Array], Array]] = {
    "permuted": _permuted,
    "planar": _planar,
    "transposed": _transposed,
    "stepped": _stepped,
    "sliced": _sliced,
    "offset": _offset,
    "reversed": _reversed,
    "broadcast": _broadcast,
}


def lay_out(array: Array, view: str | None) -> Array:
    """A fresh copy of `array` with the strides of the named view."""
    if view is None or array.ndim == 0 or array.size == 0:
        return np.array(array, order="C")
    return VIEWS[view](array)
