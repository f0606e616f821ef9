"""A private copy of a user's model, and the names of what it computes."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple, Self, TypeVar

from opspec.adapter_kit.arguments import as_number, differ
from opspec.runtime.frameworks import framework_of
from opspec.spec.dtypes import Array
from opspec.trace import Trace
from opspec.trace.containers import leaves_of

T = TypeVar("T")


class Kind(Enum):
    TAPPED = ""
    OUTPUT = "the model's output"
    BUFFER = "the buffer"
    WRITTEN = "the overwritten input"
    LOSS = "the loss"
    INCOMING = "the loss's gradient for the output"
    TAPPED_GRADIENT = "the gradient at"
    GRADIENT = "the gradient of"
    UPDATED = "the updated"


class Label(NamedTuple):
    kind: Kind
    name: str = ""

    def __str__(self) -> str:
        return f"{self.kind.value} {self.name}".strip()


Arrays = dict[Label, Array]
INPUT_OF, OUTPUT_OF = "the input of layer ", "the output of layer "


class Pass(NamedTuple):
    when: str
    inputs: Any
    target: Any
    seed: int
    training: bool


class Replica(ABC):
    """In one mode. `probes` are what `new_probes` gave, if its layers are tapped."""

    # Why the compiler left parts of the model to eager mode.
    graph_breaks: Sequence[str] = ()
    # The Python numbers, strings and NumPy arrays among the last outputs, by their paths.
    numbers: Mapping[str, Any] = {}

    @abstractmethod
    def forward(self, step: Pass, probes: Any = None, cuts: Arrays | None = None) -> Arrays:
        """What the taps saw, the outputs, the buffers and the inputs that it overwrote.

        With `cuts`, each tap hands on its array there, and not what it saw.
        """

    @abstractmethod
    def loss(self, step: Pass) -> Arrays:
        """The loss of the last outputs and, in training, its gradient for each of them."""

    @abstractmethod
    def backward(self, incoming: Arrays) -> Arrays:
        """The gradients at the taps and of the parameters, the last first.

        After a pass with cuts, `incoming` has the gradient that each tap sends back, too.
        """

    @abstractmethod
    def update(self) -> Arrays:
        """Step the optimiser, and return the parameters."""

    @abstractmethod
    def load(self, other: Self) -> None:
        """Take another replica's parameters and buffers."""

    @abstractmethod
    def eager_copy(self, *, tapped: bool = False, in_float64: bool = False) -> Self:
        """Of an eager replica's model as it is now, with no optimiser."""

    @abstractmethod
    def new_probes(self, step: Pass) -> Any:
        """Run a tapped replica, and return zeros like each tensor that passes a tap, by name."""

    @abstractmethod
    def record(
        self, step: Pass, probes: Any, spells_gradients: bool, written: Sequence[str]
    ) -> Trace:
        """A forward pass of `model.<layer>`. The probes are its inputs "1.0", "1.1" and so on,
        and its outputs are the model's, the buffers, and then the `written` inputs."""

    @abstractmethod
    def layers(self) -> Iterable[tuple[str, object]]: ...


class Taps:
    """Copies each floating tensor that enters or leaves a layer, and adds a probe of zeros to it.

    A probe's gradient is the gradient at that place, which a compiled graph shows in no other way.
    """

    def __init__(self, is_floating: Callable[[Any], bool]) -> None:
        self._is_floating = is_floating
        self.probes: dict[str, Any] = {}
        self.seen: dict[str, Any] = {}
        # Whether a probe takes the tensor's place.
        self.cuts = False

    def through(self, place: str, value: Any) -> Any:
        """Other containers than tuples stay untapped, as the model may change them in place."""
        if type(value) is tuple:
            return tuple([self.through(place, item) for item in value])
        if not self._is_floating(value):
            return value
        name, count = place, 1
        while name in self.seen:
            count += 1
            name = f"{place} (tensor {count})"
        self.seen[name] = value.clone()
        if name not in self.probes:
            return value
        return self.probes[name].clone() if self.cuts else value + self.probes[name]

    def entering(self, layer: str, args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]]:
        place = INPUT_OF + layer
        return self.through(place, args), {k: self.through(place, x) for k, x in kwargs.items()}

    def around(self, model: Any, inputs: Any, probes: Mapping[str, Any]) -> tuple[Any, Any]:
        """The model's outputs, and what the taps saw."""
        self.seen.clear()
        self.probes.update(probes)
        args, kwargs = split_inputs(inputs)
        outputs = model(*args, **kwargs)
        seen = dict(self.seen)
        self.seen.clear()
        self.probes.clear()
        return outputs, seen


def split_inputs(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A batch's inputs as the model's positional and keyword arguments."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return (tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,)), {}


def labelled(kind: Kind, named: Iterable[tuple[str, T]]) -> dict[Label, T]:
    return {Label(kind, name): value for name, value in named}


def tensors_in(tree: Any) -> dict[str, Any]:
    """By their paths, in any container or object."""
    return {
        x.name: x.value for x in leaves_of(tree) if framework_of(x.value) not in (None, "numpy")
    }


def numbers_in(tree: Any) -> dict[str, Any]:
    """By their paths. Those that an object keeps are its settings, and no results."""
    plain = (x for x in leaves_of(tree, by_key=True) if not x.in_object)
    return {x.name: number for x in plain if (number := as_number(x.value)) is not None}


def overwritten(inputs: Any, before: Any) -> dict[Label, Any]:
    """The tensors of `inputs` that are not those of a copy from `before` the model ran."""
    old, new = tensors_in(before), tensors_in(inputs).items()
    return labelled(Kind.WRITTEN, [(k, x) for k, x in new if k not in old or differ(x, old[k])])


def with_tensors(tree: Any, change: Callable[[Any], Any]) -> Any:
    """A copy in which each tensor is changed once, however often it occurs."""
    tensors = {id(x): x for x in tensors_in(tree).values()}
    return copy.deepcopy(tree, {key: change(x) for key, x in tensors.items()})
