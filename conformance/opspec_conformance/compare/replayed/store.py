"""A replay's values, on disk once they outgrow a share of memory."""

import os
import tempfile
import weakref

import numpy as np

from opspec.graph.symbols import Symbol
from opspec.spec.dtypes import Array

_IN_MEMORY = 256 << 20
_SMALL = 64 << 10


class Store:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="opspec-replay-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._arrays: dict[Symbol, Array] = {}
        self._places: dict[Symbol, tuple[int, np.dtype, tuple[int, ...]]] = {}
        self._bytes = 0

    def __contains__(self, symbol: Symbol) -> bool:
        return symbol in self._arrays or symbol in self._places

    def __setitem__(self, symbol: Symbol, array: Array) -> None:
        self.discard(symbol)
        if array.nbytes <= _SMALL or self._bytes + array.nbytes <= _IN_MEMORY:
            self._arrays[symbol] = array
            self._bytes += array.nbytes
        else:
            self._places[symbol] = self._file.seek(0, os.SEEK_END), array.dtype, array.shape
            self._file.write(np.ascontiguousarray(array).data)
            self._file.flush()

    def __getitem__(self, symbol: Symbol) -> Array:
        if symbol in self._arrays:
            return self._arrays[symbol]
        start, dtype, shape = self._places[symbol]
        return np.asarray(np.memmap(self._file, dtype, "r", start, shape))

    def discard(self, symbol: Symbol) -> None:
        self._places.pop(symbol, None)
        if symbol in self._arrays:
            self._bytes -= self._arrays.pop(symbol).nbytes
