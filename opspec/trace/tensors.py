"""Read tensors and watch their gradients, on the tape or in any framework."""

from collections.abc import Callable
from typing import Any

from opspec.runtime.frameworks import owner_of
from opspec.runtime.tape import Tracked, untracked
from opspec.spec.dtypes import Array


def to_array(value: object) -> Array | None:
    """A tensor's elements. None for a tensor inside a graph being built, or for anything else."""
    owner = owner_of(untracked(value))
    return owner.read(untracked(value)) if owner else None


def alias(tensor: Any, *, copy: bool) -> Any:
    owner = owner_of(tensor)
    return owner.alias(tensor, copy) if owner else tensor


def tapped(tensor: Any, listener: Callable[[Any], None]) -> Any:
    if isinstance(tensor, Tracked):

        def pull_back(grad: Array) -> tuple[Array]:
            listener(grad)
            return (grad,)

        return Tracked(tensor.backend, tensor.value, (tensor,), pull_back)
    owner = owner_of(tensor)
    return owner.tapped(tensor, listener) if owner else tensor
