"""Give a backend's tensor other values: in place, or as a new tensor where the old one was."""

import contextlib
import copy
from typing import Any

import numpy as np

from opspec import Backend, Unsupported
from opspec.runtime.frameworks import framework_of
from opspec.spec.dtypes import Array

_CANDIDATES = 256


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
        self._backend = backend
        self._fill(values)

    def _fill(self, values: Array) -> None:
        self._source = np.array(values, order="C")
        self.tensor = self._backend.from_numpy(self._source)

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

    @staticmethod
    def replacing(old: "list[Kept]", values: Array) -> "Kept":
        """Free the `old` tensors, and find a new one with the address and the `id` of one."""
        addresses, ids = zip(*[kept._place() for kept in old], strict=True)
        # Made first, or these objects would take the places that the tensors leave.
        candidates = [copy.copy(old[0]) for _ in range(_CANDIDATES)]
        for kept in (*candidates, *old):
            del kept.tensor, kept._source
        scores = []
        for kept in candidates:
            kept._fill(values)
            address, identity = kept._place()
            scores.append((address in addresses, identity in ids))
            if all(scores[-1]):
                break
        return candidates[scores.index(max(scores))]

    def _place(self) -> tuple[Any, int]:
        tensor = self.tensor
        if framework_of(tensor) in ("torch", "paddle") and self._backend.device == "cpu":
            return tensor.data_ptr(), id(tensor)
        return (tensor if isinstance(tensor, np.ndarray) else self._source).ctypes.data, id(tensor)
