"""Give a backend's tensor other values: in place, or as a new tensor where the old one was."""

import contextlib
from typing import Any

import numpy as np

from opspec import Backend, Unsupported
from opspec.runtime.frameworks import framework_of
from opspec.spec.dtypes import Array

_CANDIDATES = 32


class Inapplicable(Unsupported):
    """The case needs something that no backend has to offer."""


def same_values(first: Array, second: Array) -> bool:
    if first.shape != second.shape:
        return False
    # A backend may hold integer labels in another width.
    return first.tobytes() == second.tobytes() or np.array_equal(
        first.astype(np.float64), second.astype(np.float64), equal_nan=True
    )


class Kept:
    """One tensor that serves several calls."""

    def __init__(self, backend: Backend, values: Array) -> None:
        self._backend, self._source = backend, np.array(values, order="C")
        self.tensor = backend.from_numpy(self._source)

    @staticmethod
    def updatable(backend: Backend, values: Array, later: Array) -> "Kept":
        """A tensor of `values` that can be written, or `Inapplicable` before any op has run."""
        probe = Kept(backend, later)
        probe.write(values)
        # A type with no write of its own may keep what it derived from its first values.
        return Kept(backend, values) if hasattr(probe.tensor, "__setitem__") else probe

    def write(self, values: Array) -> None:
        """By the tensor's own write, which tells any version counter, or else through the array
        that it shares."""
        tensor, values = self.tensor, np.array(values, order="C")
        if not hasattr(tensor, "__setitem__"):
            tensor, offered = self._source, [values]
        else:
            offered = [self._backend.from_numpy(values), values]
        for new in offered:
            # Each library refuses in its own way, and what counts is what the tensor then holds.
            with contextlib.suppress(Exception):
                if framework_of(tensor) in ("torch", "paddle"):
                    tensor.detach()[...] = new
                else:
                    tensor[...] = new
            if same_values(np.asarray(self._backend.to_numpy(self.tensor)), values):
                return
        raise Inapplicable("its tensors cannot be updated in place")

    def recycle(self, values: Array) -> None:
        """Free the tensor, and take the new one that shares most of its address and its `id`."""
        place, candidates = self._place(), []
        del self.tensor, self._source
        for _ in range(_CANDIDATES):
            self._source = np.array(values, order="C")
            self.tensor = self._backend.from_numpy(self._source)
            now = self._place()
            score = 2 * (now[0] == place[0]) + (now[1] == place[1])
            candidates.append((score, self._source, self.tensor))
            if now == place:
                return
        _, self._source, self.tensor = max(candidates, key=lambda candidate: candidate[0])

    def _place(self) -> tuple[Any, int]:
        tensor = self.tensor
        if framework_of(tensor) in ("torch", "paddle") and self._backend.device == "cpu":
            return tensor.data_ptr(), id(tensor)
        return (tensor if isinstance(tensor, np.ndarray) else self._source).ctypes.data, id(tensor)
