"""What the three framework adapters share that needs no framework."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opspec.errors import Unsupported
from opspec.ops import OPS
from opspec.runtime.backend import Backend
from opspec.runtime.frameworks import framework_of
from opspec.runtime.trees import leaves, tree_map, with_leaves
from opspec.spec.dtypes import Array
from opspec.spec.windows import Axis

B = TypeVar("B", bound=Backend)


def refusing(*errors: type[Exception]) -> Callable[[type[B]], type[B]]:
    """Class decorator for a raw backend: a stock op's refusal becomes `Unsupported`."""

    def guard(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            try:
                return method(*args, **kwargs)
            except errors as error:
                raise Unsupported(" ".join(str(error).split())[:300]) from error

        return guarded

    def decorate(backend: type[B]) -> type[B]:
        for name in (*OPS.own, "vjp"):
            if hasattr(backend, name):
                setattr(backend, name, guard(getattr(backend, name)))
        return backend

    return decorate


def copy_storage(array: Array) -> tuple[Array, tuple[int, ...] | None, int]:
    """A copy of the memory under a view, with the view's strides and offset in elements.

    The strides are None, and the copy has the array's shape, where no framework could have them.
    """
    size = array.itemsize
    is_view = isinstance(array.base, np.ndarray) and array.base.size != array.size
    expressible = array.size > 0 and all(s >= 0 and s % size == 0 for s in array.strides)
    if not expressible or array.ndim == 0 or (array.flags.c_contiguous and not is_view):
        return np.array(array, order="C"), None, 0
    strides = tuple(stride // size for stride in array.strides)
    span = 1 + sum((n - 1) * stride for n, stride in zip(array.shape, strides, strict=True))
    offset = int(is_view)
    storage = np.zeros(offset + span, array.dtype)
    storage[offset:] = as_strided(array.view(f"u{size}"), (span,), (size,)).view(array.dtype)
    return storage, strides, offset


def in_layout(function: Callable[[Any], Any], x: Any, layout: str) -> Any:
    """Apply a channels-first `function` to a torch or Paddle tensor in either layout."""
    if layout == "NCHW":
        return function(x)
    rank = len(x.shape)
    return function(x.permute(0, rank - 1, *range(1, rank - 1))).permute(0, *range(2, rank), 1)


def is_symmetric(padding: Sequence[Sequence[int]]) -> bool:
    return all(before == after for before, after in padding)


def last_axis_first(pairs: Sequence[Sequence[int]]) -> list[int]:
    """(before, after) pairs in the flat order of torch's `pad`."""
    return [amount for pair in reversed(pairs) for amount in pair]


def taps_inside(window: Any, axis: Axis) -> tuple[Any, Any]:
    """The first and last input positions that each window covers, for integer tensors."""
    start = window * axis.stride - axis.before
    first = start + ((-start).clip(0) + axis.dilation - 1) // axis.dilation * axis.dilation
    last = first + (axis.size - 1 - first) // axis.dilation * axis.dilation
    return first, last


class FlatCall:
    """A call with nested arguments, seen as a function of a flat list of tensors."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.function = function
        arguments = (args, kwargs)
        self.tensors = [leaf for leaf in leaves(arguments) if framework_of(leaf) is not None]
        self._arguments = tree_map(_without_tensor, arguments)
        self._result: Any = None

    def key(self) -> str:
        """All of the call but its tensors: a graph serves calls that agree on this."""
        return repr(self._arguments)

    def __call__(self, *tensors: Any) -> list[Any]:
        args, kwargs = _with_tensors(self._arguments, tensors)
        result = self.function(*args, **kwargs)
        self._result = tree_map(_without_tensor, result)
        return [leaf for leaf in leaves(result) if framework_of(leaf) is not None]

    def result(self, tensors: Sequence[Any]) -> Any:
        """The last traced result, holding these tensors."""
        return _with_tensors(self._result, tensors)


def _without_tensor(leaf: Any) -> Any:
    return leaf if framework_of(leaf) is None else ...


def _with_tensors(tree: Any, tensors: Sequence[Any]) -> Any:
    remaining = iter(tensors)
    return with_leaves(tree, [next(remaining) if leaf is ... else leaf for leaf in leaves(tree)])
