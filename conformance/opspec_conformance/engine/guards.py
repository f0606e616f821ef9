"""Inputs with poison around them: a stray read spoils the result, and a stray write shows."""

import zlib

import numpy as np

from opspec.spec.dtypes import FLOATS, Array, name_of
from opspec_conformance.cases.views import lay_out

_MARGIN = 4096  # bytes on either side, which keeps the allocator's alignment


def poison_for(array: Array) -> float:
    """NaN shows a read that is then multiplied by 0, but a sum or a maximum may leave it as it is.

    So the values choose between NaN and a number, and a saved case gets the same one again.
    """
    odd = zlib.crc32(array.flat[:16].tobytes()) % 2
    return np.nan if odd and name_of(array.dtype) in FLOATS else 99


class Guarded:
    """A copy of `values`, laid out as the named view.

    The `base` of a dense `array` is no larger than it, so nothing takes it for part of more.
    """

    def __init__(self, values: Array, view: str | None) -> None:
        laid = values if view is None else lay_out(values, view)
        strided = view is not None and isinstance(laid.base, np.ndarray)
        storage = laid.base.ravel("K") if strided and laid.base is not None else laid
        margin = _MARGIN // values.itemsize
        self._poison = np.full(margin, poison_for(values), values.dtype).tobytes()
        self._bytes = np.empty(storage.nbytes + 2 * _MARGIN, np.uint8)
        self._bytes[:_MARGIN] = self._bytes[-_MARGIN:] = np.frombuffer(self._poison, np.uint8)
        self._inner = np.frombuffer(self._bytes[_MARGIN:-_MARGIN].data, values.dtype)
        self._gaps: Array | None = None
        if view is None:
            self.array = self._inner.reshape(values.shape)
            self.array[...] = values
            return
        self._inner[...] = storage.ravel("K")
        start = laid.ctypes.data - storage.ctypes.data
        self.array = np.ndarray(laid.shape, laid.dtype, self._inner, start, laid.strides)
        self.array.flags.writeable = laid.flags.writeable
        if storage.size > values.size:
            self._gaps = np.ones(storage.size, bool)
            steps = [stride // values.itemsize for stride in laid.strides]
            np.ndarray(laid.shape, bool, self._gaps, start // values.itemsize, steps)[...] = False
            self._in_gaps = self._inner[self._gaps].tobytes()

    def damage(self) -> str | None:
        """Where memory that is not the array's was written."""
        if self._bytes[-_MARGIN:].tobytes() != self._poison:
            return "past the end of"
        if self._bytes[:_MARGIN].tobytes() != self._poison:
            return "before the start of"
        if self._gaps is not None and self._inner[self._gaps].tobytes() != self._in_gaps:
            return "between or beside the elements of"
        return None
