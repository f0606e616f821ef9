"""Whether a model computes the same eagerly and as a graph. Each framework supplies a `Replica`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from opspec.spec.distances import allowance, distance, norm, same_bits
from opspec.spec.dtypes import FLOATS, FORMATS, Array

T = TypeVar("T")


class Kind(Enum):
    LAYER = "the output of layer"
    OUTPUT = "the model's output"
    BUFFER = "the buffer"
    LOSS = "the loss"
    GRADIENT = "the gradient of"
    UPDATED = "the updated"


class Label(NamedTuple):
    kind: Kind
    name: str = ""

    def __str__(self) -> str:
        return f"{self.kind.value} {self.name}".rstrip()


Arrays = dict[Label, Array]
# Watched layers' outputs, by the layer's name and the number of its call.
Seen = dict[tuple[str, int], list[T]]

# Rounding only the scalars to float32 moves a result about as far as rounding everything, or less.
_SCALAR_MARGIN = 8
_FIRST_RUN = "the first run"
_FROZEN_STATE = (
    " A common cause is Python state, such as a counter, a flag or a random number, that was "
    "frozen into the graph."
)


@dataclass(frozen=True)
class Agreement:
    """How the modes agreed: `check` is "bit for bit" or "float64", over so many `tensors`."""

    check: str
    steps: int
    tensors: int


class Replica(ABC):
    """A private copy of a user's model, in one mode and one dtype."""

    # Whether the graph mode may hold a Python scalar in float32, even beside float64 tensors.
    narrows_scalars = False

    @abstractmethod
    def forward(self, batch: Any, seed: int, training: bool) -> Arrays:
        """The outputs of watched layers and of the model, the loss and the buffers."""

    @abstractmethod
    def backward(self) -> Arrays:
        """Each parameter's gradient, the last parameter first."""

    @abstractmethod
    def update(self) -> Arrays:
        """Step the optimiser, and return the parameters."""

    @abstractmethod
    def load(self, other: Self) -> None:
        """Take another replica's parameters and buffers."""


class _Parting(NamedTuple):
    """The first pass whose bits differ. Both modes began it from the same state."""

    when: str
    name: Label
    eager: Arrays
    graph: Arrays


class _Fault(NamedTuple):
    where: Label
    text: str


# (in graph mode, a dtype or None for the model's own, with layers watched) -> a new replica
MakeReplica = Callable[[bool, str | None, bool], Replica]


def split_inputs(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A batch's inputs as the model's positional and keyword arguments."""
    if isinstance(inputs, dict):
        return (), inputs
    return (tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,)), {}


def labelled(kind: Kind, named: Iterable[tuple[str, T]]) -> dict[Label, T]:
    return {Label(kind, name): value for name, value in named}


def note_call(seen: Seen[T], layer: str, outputs: list[T]) -> None:
    """File a watched layer's outputs. A layer may be called more than once."""
    if outputs:
        seen[layer, 1 + [name for name, _ in seen].count(layer)] = outputs


def forward_results(
    seen: Seen[T], outputs: Sequence[T], buffers: Iterable[tuple[str, T]], loss: T
) -> dict[Label, T]:
    groups = [
        (Kind.LAYER, f"{name} (call {n})" if n > 1 else name, xs) for (name, n), xs in seen.items()
    ]
    found = {
        Label(kind, f"{name} [{i}]".lstrip() if len(values) > 1 else name): value
        for kind, name, values in (*groups, (Kind.OUTPUT, "", outputs))
        for i, value in enumerate(values)
    }
    return found | labelled(Kind.BUFFER, buffers) | {Label(Kind.LOSS): loss}


def assert_agreement(make: MakeReplica, given: Iterable[Any], eager: str, graph: str) -> Agreement:
    """Compare bit for bit. If bits differ, float64 tells rounding from a fault."""
    __tracebackhide__ = True
    batches = list(given)
    if not batches or not all(isinstance(b, (tuple, list)) and len(b) == 2 for b in batches):
        raise ValueError("batches holds at least one (inputs, target) pair, and nothing else")
    tensors, parting = _compare_bits(make, batches)
    if parting is None:
        return Agreement("bit for bit", len(batches), tensors)
    try:
        tensors, fault = _compare_widened(make, batches, watched=False, parting=parting)
    except AssertionError:
        raise
    except Exception as error:
        raise AssertionError(
            f"{graph} differs from {eager} {parting.when}, in {parting.name}, and the model does "
            f"not run in float32 and float64, which would tell rounding from a fault: {error}"
        ) from error
    if fault is None:
        return Agreement("float64", len(batches), tensors)
    try:
        fault = _compare_widened(make, batches, watched=True)[1] or fault
    except Exception as error:
        unwatched = f" (its layers could not be watched: {type(error).__name__})"
        fault = fault._replace(text=fault.text + unwatched)
    hint = "" if fault.where.kind is Kind.GRADIENT else _FROZEN_STATE
    raise AssertionError(f"{graph} differs from {eager} {fault.text}. This is not rounding.{hint}")


def _passes(batches: list[Any]) -> Iterator[tuple[str, Any, int, bool]]:
    for step, batch in enumerate(batches, 1):
        yield f"at step {step}", batch, step, True
    yield "in eval mode", batches[0], 0, False


def _run(replica: Replica, when: str, batch: Any, seed: int, training: bool) -> Arrays:
    results = replica.forward(batch, seed, training)
    if training:
        results |= replica.backward() | replica.update()
    for name, value in results.items():
        may_be_mask = name.kind in (Kind.OUTPUT, Kind.BUFFER)
        if np.isnan(value).any() or (np.isinf(value).any() and not may_be_mask):
            raise AssertionError(f"{name} holds NaN or an infinity {when}")
    return results


def _compare_bits(make: MakeReplica, batches: list[Any]) -> tuple[int, _Parting | None]:
    replicas, count = [make(graph, None, False) for graph in (False, True)], 0
    for call in _passes(batches):
        eager, graph = (_run(replica, *call) for replica in replicas)
        for name in eager | graph:
            if name not in eager or name not in graph or not same_bits(eager[name], graph[name]):
                return count, _Parting(call[0], name, eager, graph)
        count += len(eager)
    return count, None


def _compare_widened(
    make: MakeReplica, batches: list[Any], watched: bool, parting: _Parting | None = None
) -> tuple[int, _Fault | None]:
    """Follow the real training, and repeat each step from its state in both modes and two types.

    Starting each step afresh keeps the drift of free-running training out of the verdict.
    """
    leader, count = make(False, None, False), 0
    keys = [(dtype, graph) for dtype in ("float64", "float32") for graph in (False, True)]
    followers = {(dtype, graph): make(graph, dtype, watched) for dtype, graph in keys}
    for when, batch, seed, training in _passes(batches):
        forward, backward = {}, {}
        for key, follower in followers.items():
            follower.load(leader)
            forward[key] = follower.forward(batch, seed, training)
            backward[key] = follower.backward() if training else {}
        margin = _SCALAR_MARGIN * leader.narrows_scalars
        moved = _first_fault(forward, "float64") is not None
        # One flipped ReLU moves a float32 gradient by percents, so those cannot be judged.
        judged = [(forward, "float64"), (forward, "float32"), (backward, "float64")]
        if parting is not None and parting.when == when:
            # The difference that was seen counts too, as a race may not happen a second time.
            for graph, seen in ((False, parting.eager), (True, parting.graph)):
                names = forward["float32", graph]
                forward[_FIRST_RUN, graph] = {name: seen[name] for name in names if name in seen}
            judged.append((forward, _FIRST_RUN))
        for found, dtype in judged:
            if fault := _first_fault(found, dtype, margin, moved):
                return count, fault._replace(text=f"{when}, first in {fault.text}")
            count += len(found[dtype, False])
        _run(leader, when, batch, seed, training)
    return count, None


def _first_fault(
    found: dict[tuple[str, bool], Arrays], dtype: str, margin: int = 0, moved: bool = False
) -> _Fault | None:
    """`margin` allows for scalars that the graph rounded to float32.

    Where they `moved` the forward results, they may flip a ReLU, as float32 itself does.
    """
    eager, graph = found[dtype, False], found[dtype, True]
    for name in eager | graph:
        if name not in eager or name not in graph:
            # A graph may give zeros for a parameter that eager mode never reaches.
            if name.kind is Kind.GRADIENT and not (eager | graph)[name].any():
                continue
            mode = "eager" if name in eager else "graph"
            return _Fault(name, f"{name}, which only {mode} mode computes")
        gap, size, allowed = distance(eager[name], graph[name]), norm(eager[name]), 0.0
        if eager[name].dtype.name in FLOATS:
            narrow, wide = (found[d, False].get(name, eager[name]) for d in ("float32", "float64"))
            noise = noise if (noise := distance(narrow, wide)) < math.inf else 0.0
            allowed = allowance(eager[name].dtype.name, size, noise)
            allowed += margin * max(noise * moved, FORMATS["float32"].u * size)
        if gap > allowed:
            return _Fault(
                name,
                f"{name}: by {gap / (size or 1):.2g} of its norm in {dtype}, where rounding "
                f"explains {allowed / (size or 1):.2g}",
            )
    return None
