"""Run steps on JAX, write them into the trace, and take them backwards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from opspec.errors import SpecError, one_line
from opspec.graph.replay import replay
from opspec.graph.spelling import NotSpelled, cast
from opspec.graph.symbols import Symbol, constant, in_order
from opspec.runtime.frameworks import READABLE
from opspec.spec.dtypes import FLOATS, Array, round_to
from opspec.spec.op import Attrs
from opspec.trace.builder import Origin
from opspec.trace.calls import CONSTANT, OPAQUE, PARAMETER, RANDOM
from opspec.trace.results import Gradients
from opspec.trace.transcript import Transcript
from opspec_jax.recorder.kernels import Kernel
from opspec_jax.recorder.places import Place

# From the symbols of a step's inputs, and their elements, to the symbols of its results.
Spelling = Callable[[list[Symbol], list[Any]], Sequence[Symbol]]


class NoDerivative(ValueError):
    """JAX cannot differentiate a step that a gradient reaches."""


@dataclass(eq=False)
class Value:
    """The trace holds the elements of a `symbol`. Any other value keeps its `array`.

    These are the literals, and what a trace cannot hold, such as complex numbers and keys.
    """

    shape: tuple[int, ...]
    dtype: str
    symbol: Symbol | None = None
    array: Any = None
    followed: bool = False
    # The Python number that a literal is the rounding of.
    number: float | None = None
    # For what a trace cannot hold: the last values on the way to it that it does hold.
    sources: tuple[Symbol, ...] = ()
    # The layer of the parameters that it is made of, if it is made of nothing else.
    owner: str | None = None

    @staticmethod
    def literal(given: Any, dtype: Any) -> "Value":
        array = np.asarray(given, dtype) if str(dtype) in READABLE else given
        number = float(given) if isinstance(given, float) else None
        return Value(np.shape(array), str(dtype), None, array, number=number)

    def spelled(self) -> Symbol | None:
        if self.symbol or self.dtype not in READABLE:
            return self.symbol
        if self.number is not None and round_to(self.number, self.dtype) == self.array:
            return cast(constant(self.number, "float64"), self.dtype)
        return constant(self.array)


class _Step(NamedTuple):
    function: str
    kernel: Kernel | None  # None for a move
    inputs: Sequence[Value]
    results: Sequence[Value]
    listeners: Sequence[Gradients]


class Tape:
    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._steps: list[_Step] = []

    def leaf(self, kind: str, given: Any, name: str = "", is_trained: bool = False) -> Value:
        array = jnp.asarray(given)  # which narrows 64 bits, as the function's call would
        followed = is_trained and _is_inexact(array)
        if str(array.dtype) not in READABLE:
            return Value(array.shape, str(array.dtype), None, array, followed)
        layer = name.rpartition(".")[0] if kind == PARAMETER else None
        origin = Origin(layer or "", followed=followed)
        symbol = self._transcript.leaf(kind, np.asarray(array), origin, name)
        return Value(symbol.shape, symbol.dtype, symbol, None, followed, owner=layer)

    def constant(self, given: Any) -> Value:
        return self.leaf(CONSTANT, given)

    def read(self, value: Value) -> Any:
        return self._transcript.load(value.symbol) if value.symbol else value.array

    def move(
        self, function: str, place: Place, inputs: Sequence[Value], spelling: Spelling
    ) -> list[Value]:
        """A step that only puts elements elsewhere. Compiling it would take most of the time."""
        symbols = [symbol for x in inputs if (symbol := x.spelled())]
        origin, results = _origin(function, place, inputs), spelling(symbols, [])
        self._transcript.moved(origin, results)
        passes = origin.followed and function != "stop_gradient"
        values = [
            Value(y.shape, y.dtype, y, None, passes and y.dtype in FLOATS, owner=_owner(inputs))
            for y in results
        ]
        if any(y.followed for y in values):
            self._steps.append(_Step(function, None, inputs, values, ()))
        return values

    def step(
        self,
        function: str,
        place: Place,
        kernel: Kernel,
        inputs: Sequence[Value],
        spelling: Spelling | None,
        attrs: Attrs | None = None,
        kind: str = OPAQUE,
        states: Sequence[str] = (),
    ) -> list[Value]:
        """What has no spelling becomes a node of this `kind`, with these `attrs`.

        The last results may be an op's running statistics, whose names are `states`.
        """
        given = [self.read(x) for x in inputs]
        arrays = kernel.forward(given)
        origin = _origin(function, place, inputs)
        held = {n: np.asarray(y) for n, y in enumerate(arrays) if str(y.dtype) in READABLE}
        sources = tuple(s for x in inputs for s in ([x.symbol] if x.symbol else x.sources))
        spelled, count = None, len(arrays) - len(states)
        if spelling and len(held) == len(arrays):
            spelled = self._spelled(origin, inputs, given, spelling, list(held.values())[:count])
        symbols = [symbol for symbol, _ in spelled or ()]
        for number, name in enumerate(states if spelled else (), count):
            node = self._transcript.graph.place(symbols[0]).node
            symbols.append(self._transcript.graph.output(node, name, held[number]))
        if spelled is None and held:
            feeds = {f"x{n}": x for n, x in enumerate(sources if kind != RANDOM else ())}
            numbers = {f"argument{n}": str(x.array) for n, x in enumerate(inputs) if _is_scalar(x)}
            shown = (attrs or {}) | numbers
            symbols = self._transcript.opaque(origin, feeds, list(held.values()), shown, kind)
        by_number = dict(zip(held, symbols, strict=True))
        passes = origin.followed and function != "stop_gradient" and kind != RANDOM
        results = []
        for number, y in enumerate(arrays):
            value = Value(y.shape, str(y.dtype), by_number.get(number))
            value.followed = passes and number < count and _is_inexact(y)
            value.owner = _owner(inputs)
            results.append(value if value.symbol else replace(value, array=y, sources=sources))
        if any(y.followed for y in results):
            listeners = [gradients for _, gradients in spelled or ()]
            self._steps.append(_Step(function, kernel, inputs, results, listeners))
        return results

    def _spelled(
        self,
        origin: Origin,
        inputs: Sequence[Value],
        given: list[Any],
        spelling: Spelling,
        arrays: list[Array],
    ) -> list[tuple[Symbol, Gradients]] | None:
        symbols = [symbol for x in inputs if (symbol := x.spelled())]
        arguments = {f"x{n}": x.symbol for n, x in enumerate(inputs) if x.symbol}
        if len(symbols) < len(inputs):
            return None
        try:
            return self._transcript.computed(origin, arguments, spelling(symbols, given), arrays)
        except (NotSpelled, SpecError):
            return None

    def backward(self, seeds: Sequence[tuple[Value, Array]], leaves: Sequence[Value]) -> None:
        """Give each step its own gradients, and each of `leaves` its total."""
        sums: dict[Value, Array] = {}

        def add(value: Value, term: Any) -> None:
            with np.errstate(all="ignore"):
                sums[value] = np.asarray(sums[value] + term if value in sums else term)

        for value, seed in seeds:
            add(value, seed)
        while self._steps:
            step = self._steps.pop()
            grads = {n: sums.pop(y) for n, y in enumerate(step.results) if y in sums}
            for number, term in self._pull_back(step, grads).items() if grads else ():
                add(step.inputs[number], term)
        graph = self._transcript.graph
        for leaf in leaves:
            if leaf.symbol and leaf.followed and leaf in sums:
                graph.place(leaf.symbol).node.grad = graph.spool.add(sums.pop(leaf))

    def _pull_back(self, step: _Step, grads: dict[int, Array]) -> dict[int, Array]:
        if step.kernel is None:
            return self._move_back(step, grads)
        wanted = tuple(number for number, x in enumerate(step.inputs) if x.followed)
        try:
            found = step.kernel.backward([self.read(x) for x in step.inputs], wanted, grads)
        except (ValueError, NotImplementedError, TypeError) as error:
            message = f"JAX cannot differentiate {step.function}: {one_line(error)}"
            raise NoDerivative(message) from error
        terms = {number: np.asarray(term) for number, term in zip(wanted, found, strict=True)}
        if step.listeners and len(grads) == 1:
            ((result, grad),) = grads.items()
            step.listeners[result].incoming(grad)
            for number, term in terms.items():
                step.listeners[result].outgoing(f"x{number}", term)
        return terms

    def _move_back(self, step: _Step, grads: dict[int, Array]) -> dict[int, Array]:
        given = {x.symbol: self.read(x) for x in step.inputs if x.symbol}
        wanted = {x.symbol: n for n, x in enumerate(step.inputs) if x.symbol and x.followed}
        results = [y for number in grads if (y := step.results[number].symbol)]
        for symbol in in_order(results, given.__contains__):
            if symbol.op is None and symbol not in given:
                given[symbol] = self._transcript.load(symbol)
        found = replay(results, given, list(grads.values()), wanted).gradients
        return {number: round_to(found[x], x.dtype) for x, number in wanted.items()}


def _origin(function: str, place: Place, inputs: Sequence[Value]) -> Origin:
    """Where nothing else names the layer, the parameters that a step takes do."""
    layer = place.layer
    if place.module is None and not layer:
        layer = next((x.owner for x in inputs if x.owner), "")
    return Origin(layer, place.source, function, any(x.followed for x in inputs))


def _owner(inputs: Sequence[Value]) -> str | None:
    owners = {x.owner for x in inputs if x.symbol}
    return owners.pop() if len(owners) == 1 else None


def _is_inexact(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def _is_scalar(value: Value) -> bool:
    return value.symbol is None and not value.shape and value.dtype in READABLE
