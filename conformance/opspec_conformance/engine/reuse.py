"""Give a backend's tensor other values: in place, or as a new tensor where the old one was."""

import contextlib

import numpy as np

from opspec import Backend, Unsupported
from opspec.spec.dtypes import Array

# So many new tensors are tried for an old address and `id` together, and more for the `id` alone.
_TRIES_FOR_BOTH, _TRIES = 256, 4096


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
                if not hasattr(tensor, "data_ptr"):
                    tensor[...] = new
                elif values.ndim:
                    tensor.detach()[...] = new
                else:  # Paddle assigns to no tensor of rank 0
                    tensor.detach().fill_(values.item())
            if same_values(np.asarray(self._backend.to_numpy(self.tensor)), values):
                return
        raise Inapplicable("its tensors cannot be updated in place")

    @staticmethod
    def replacing(old: "list[Kept]", values: Array) -> "Kept":
        """Free the `old` tensors, and find a new one with the address and the `id` of one."""
        addresses, ids = zip(*[kept._place() for kept in old], strict=True)
        # An opaque tensor may hold a copy, and then its source's address says nothing.
        address_worth = 3 if old[0]._has_address else 1
        # Made first, or these objects would take the places that the tensors leave.
        candidates = [object.__new__(Kept) for _ in range(_TRIES)]
        backend = old[0]._backend
        for kept in old:
            del kept.tensor, kept._source
        best, highest = candidates[0], 0
        for tries, kept in enumerate(candidates, 1):
            Kept.__init__(kept, backend, values)
            address, identity = kept._place()
            if (score := address_worth * (address in addresses) + 2 * (identity in ids)) > highest:
                best, highest = kept, score
            if highest == address_worth + 2 or (highest >= 2 and tries >= _TRIES_FOR_BOTH):
                break
        return best

    @property
    def _has_address(self) -> bool:
        return isinstance(self.tensor, np.ndarray) or (
            hasattr(self.tensor, "data_ptr") and self._backend.device == "cpu"
        )

    def _place(self) -> tuple[int, int]:
        holder = self.tensor if self._has_address else self._source
        address = holder.ctypes.data if isinstance(holder, np.ndarray) else holder.data_ptr()
        return address, id(self.tensor)
