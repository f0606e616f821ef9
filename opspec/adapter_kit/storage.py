"""Carry a NumPy view's strides over to a framework."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opspec.spec.dtypes import Array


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
