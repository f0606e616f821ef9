"""The part of recording that is the same for every framework."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

from opspec.errors import SpecError
from opspec.graph.symbols import Symbol, apply
from opspec.runtime.frameworks import FRAMEWORKS, is_followed
from opspec.spec.dtypes import FLOATS, Array
from opspec.spec.op import Attrs, TensorInfo
from opspec.trace.aliases import memory_of
from opspec.trace.builder import Builder, Origin
from opspec.trace.calls import OPAQUE, RANDOM, Summary
from opspec.trace.results import Gradients, Lowering
from opspec.trace.sightings import Sighting
from opspec.trace.totals import Autodiff, Totals
from opspec.trace.values import Values
from opspec.trace.writer import Trace

__all__ = ["Gradients", "Recording", "Seen", "Sighting", "replaced"]


class Seen:
    """One call of a framework's function, with its tensors as they were before it ran.

    Afterwards, one of the methods says what it computed. `arguments` lacks the tensors that
    cannot be read, such as complex ones. `targets` are written and not read, as an `out` is.
    """

    def __init__(
        self,
        recording: "Recording",
        function: str,
        tensors: Mapping[str, Any],
        targets: Sequence[Any] = (),
    ) -> None:
        self._recording, self._tensors, self._targets = recording, tensors, targets
        self.origin = recording.origin(function, tensors.values())
        value_of = recording.values.passed if self.origin.followed else recording.values.of
        symbols = {name: value_of(tensor) for name, tensor in tensors.items()}
        self.arguments = {name: symbol for name, symbol in symbols.items() if symbol}
        self.is_readable = len(self.arguments) == len(tensors)

    def computed(self, results: Sequence[tuple[Any, Symbol | None]]) -> list[Gradients | None]:
        """Each result with its symbol, or with None if it is only a kernel's working data.

        Raises `SpecError` if the call breaks a rule on its values.
        """
        recording, graph = self._recording, self._recording.graph
        symbols = [symbol for _, symbol in results if symbol]
        lowering = Lowering(graph, self.arguments, symbols, self.origin)
        spelled = iter(lowering.results)
        pairs = [(tensor, symbol and next(spelled)) for tensor, symbol in results]
        gradients: list[Gradients | None] = [None] * len(pairs)
        # Indices first, as the values that they pick are judged by them.
        for number in sorted(range(len(pairs)), key=lambda n: _is_floating(pairs[n][1])):
            tensor, symbol = pairs[number]
            array = recording.to_array(tensor)
            if symbol and array is not None:
                gradients[number] = lowering.attach(symbol, array, recording.read_gradient)
                self._assign(tensor, symbol)
            elif array is not None:
                self._assign(tensor, Symbol(TensorInfo(array.shape, array.dtype.name)))
        return gradients

    def update_state(self, gradients: Gradients, updated: Mapping[str, Any] | None = None) -> None:
        """Record running statistics: the `updated` tensors, or else those that were passed in."""
        graph, node = self._recording.graph, gradients.node
        by_link = {graph.place(x): self._tensors[name] for name, x in self.arguments.items()}
        for name in () if node.arguments or not node.is_call else node.spec.state:
            if name not in node.feeds:
                continue
            tensor = updated[name] if updated else by_link.get(node.feeds[name])
            if (array := self._recording.to_array(tensor)) is not None:
                self._assign(tensor, graph.output(node, name, array))

    def opaque(
        self, results: Iterable[Any], attrs: Attrs | None = None, kind: str = OPAQUE
    ) -> None:
        """Record a function that the spec cannot express, or with `RANDOM` a draw."""
        recording = self._recording
        node = recording.graph.add(kind, self.origin, self.arguments, attrs)
        if kind != RANDOM:
            recording.values.count_outside(self.origin.function)
        for tensor in results:
            if (array := recording.to_array(tensor)) is not None:
                name = f"y{len(node.outputs) or ''}"
                self._assign(tensor, recording.graph.output(node, name, array))

    def _assign(self, tensor: Any, symbol: Symbol) -> None:
        """A result in an argument's memory was written there, unless it is only a view."""
        memory, others = (
            memory_of(tensor),
            map(memory_of, (*self._tensors.values(), *self._targets)),
        )
        shares = memory is not None and any(x and x.block == memory.block for x in others)
        graph = self._recording.graph
        graph.announce([symbol], self.origin)
        is_view = symbol.op is not None and symbol.op.name == "reshape"
        self._recording.values.assign(tensor, symbol, written=shares and not is_view)


class Recording:
    """One `record` block. `to_array` gives None for what is no tensor, or has no data yet."""

    def __init__(
        self,
        summary: Summary,
        to_array: Callable[[Any], Array | None],
        autodiff: Autodiff | None = None,
    ) -> None:
        self.summary, self.to_array, self.graph = summary, to_array, Builder()
        self.trace = Trace(summary, self.graph.nodes, self.graph.spool)
        self.layers: list[str] = []
        totals = Totals(autodiff or Autodiff(), self.graph.spool, self.read_gradient)
        self.values = Values(self.graph, summary, to_array, self.layers, totals)
        # The dtypes of what the model has read into Python in this pass.
        self.escapes: set[str] = set()
        self.layers_by_weight: dict[str | None, str] = {}
        self.open = True
        self._thread = threading.get_ident()
        self._local = threading.local()

    @property
    def listening(self) -> bool:
        """False on other threads, and inside a call that is already being recorded."""
        mine = self.open and threading.get_ident() == self._thread
        return mine and not getattr(self._local, "depth", 0)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._local.depth = getattr(self._local, "depth", 0) + 1
        try:
            yield
        finally:
            self._local.depth -= 1

    def declare(self, *accuracies: str) -> None:
        """Say that the device may use less accurate methods, which have bounds of their own."""
        self.summary.accuracy += [x for x in accuracies if x not in self.summary.accuracy]

    def origin(self, function: str, tensors: Iterable[Any] = ()) -> Origin:
        layer = self.layers[-1] if self.layers else None
        return Origin(layer, _source(), function, any(map(is_followed, tensors)))

    def concerns(self, tensors: Iterable[Any]) -> bool:
        """Outside the model, only what goes on from its results or its gradients is recorded."""
        return bool(self.layers) or any(is_followed(x) or self.values.is_result(x) for x in tensors)

    def read_gradient(self, tensor: Any) -> Array | None:
        with self.paused():
            return self.to_array(tensor) if self.open else None

    def begin_pass(self) -> None:
        self.escapes.clear()
        self.values.begin_pass()

    def moved(
        self,
        function: str,
        source: Any,
        results: Iterable[tuple[Any, Symbol]],
        written: bool = False,
    ) -> None:
        """Record views of `source`, or constants. They are checked when a call takes them."""
        origin = self.origin(function, [source])
        for tensor, symbol in results:
            if self.graph.is_followed(symbol) and not origin.followed and tensor is not source:
                symbol = apply("view", symbol, shape=symbol.shape)  # for the gradient to end at
            self.graph.announce([symbol], origin)
            self.values.assign(tensor, symbol, written=written)

    def escaped(self, function: str, tensor: Any) -> None:
        """The model reads a tensor into Python, where nothing can follow its rounding."""
        if self.layers and self.values.varies(tensor):
            seen = Seen(self, function, {"x": tensor})
            self.escapes.update(symbol.dtype for symbol in seen.arguments.values())
            if _is_floating(seen.arguments.get("x")):
                seen.opaque(())

    def see(self, sighting: Sighting, function: str) -> Seen | None:
        """Take a call's tensors before it runs. None if the op does not cover it after all."""
        with self.paused():
            seen = Seen(self, function, sighting.named)
            return seen if seen.is_readable and sighting.fits(seen.arguments) else None

    def observe(self, sighting: Sighting, seen: Seen, result: Any) -> Gradients | None:
        """Running statistics come from the result if it has them, else from the updated inputs."""
        op = sighting.spec
        values = list(result) if isinstance(result, (tuple, list)) else [result]
        with self.paused():
            if (y := self.to_array(values[0])) is None:
                return None
            try:
                symbol = sighting.result(seen.arguments, TensorInfo(y.shape, y.dtype.name))
                (gradients,) = seen.computed([(values[0], symbol)])
            except SpecError:
                seen.opaque(values)
                return None
            assert gradients is not None
            returned = len(values) == len(op.outputs) > 1
            seen.update_state(gradients, op.name_outputs(values) if returned else None)
        node = gradients.node
        for name in set(op.parameters[:1]) & node.feeds.keys():
            node.layer = self.layers_by_weight.get(node.feeds[name].stored.id, node.layer)
        return gradients


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _is_floating(symbol: Symbol | None) -> bool:
    return symbol is not None and symbol.dtype in FLOATS


def _source() -> str:
    """The file and line of the model's code that made the current call."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0].removeprefix("opspec_")
        if package not in ("opspec", "contextlib", *FRAMEWORKS) or ".models." in module:
            return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        frame = frame.f_back
    return ""
