"""How a framework runs, differentiates and records a plain function of its tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

from opspec.runtime import trees
from opspec.spec.dtypes import Array

if TYPE_CHECKING:
    from opspec.trace import Trace

# Takes tensors by position, and returns a list of them.
Flat = Callable[..., list[Any]]
# The incoming gradient for an output, given its position and its elements. None sends nothing.
Seeds = Callable[[int, Array], Array | None]


class Run(NamedTuple):
    outputs: list[Array]
    # Whether autodiff follows each output.
    followed: list[bool]
    # By position, for each input that needs one. None for the whole if there is no derivative.
    gradients: dict[int, Array] | None
    # What the backward pass left in each input, and in each output's incoming gradient, that it
    # overwrote. Both are by position.
    written_inputs: Mapping[int, Array] = {}
    written_seeds: Mapping[int, Array] = {}


class Functions(ABC):
    """Each method works on copies of the inputs."""

    # Whether an incoming gradient reaches a kernel with the strides of its array.
    keeps_strides = False

    @abstractmethod
    def run(self, function: Flat, inputs: Sequence[Any], seeds: Seeds) -> Run: ...

    @abstractmethod
    def record(
        self, function: Flat, inputs: Sequence[Any], spells_gradients: bool = False
    ) -> "Trace":
        """The forward pass. Its `input` and `output` nodes are in the order of the tensors.

        With `spells_gradients`, hand-written gradients become calls that have the same ones.
        """

    @abstractmethod
    def widened(self, inputs: Sequence[Any]) -> AbstractContextManager[Sequence[Any]]:
        """The floating inputs in float64, and a scope in which the framework computes on them."""

    def leaves(self, tree: Any) -> list[Any]:
        return trees.leaves(tree)

    def with_leaves(self, tree: Any, leaves: Sequence[Any]) -> Any:
        return trees.with_leaves(tree, leaves)


def readable(arrays: Sequence[Array | None]) -> list[Array]:
    found = [array for array in arrays if array is not None]
    if len(found) < len(arrays):
        raise TypeError("a result is no dense tensor of real numbers, so it cannot be judged")
    return found
