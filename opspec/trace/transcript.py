"""Write down a graph that is run one step at a time, and whose values never change."""

from collections.abc import Mapping, Sequence

import numpy as np

from opspec.graph.spelling import NotSpelled, cast
from opspec.graph.symbols import Symbol, constant, in_order
from opspec.spec.dtypes import INTEGERS, Array
from opspec.spec.op import Attrs
from opspec.trace.builder import Builder, Origin, is_exact
from opspec.trace.calls import OPAQUE, OUTPUT, Node, Summary
from opspec.trace.results import Gradients, Lowering
from opspec.trace.writer import Trace


class Transcript:
    """The trace holds the elements of each symbol that a method returns."""

    def __init__(self, producer: str) -> None:
        self.graph, self.summary = Builder(), Summary(producer, outside={})
        self.trace = Trace(self.summary, self.graph.nodes, self.graph.spool)

    def leaf(self, kind: str, array: Array, origin: Origin, name: str = "") -> Symbol:
        node = self.graph.add(kind, origin, {})
        node.name = name
        return self.graph.output(node, "y", array)

    def output(self, symbol: Symbol, name: str, followed: bool = False) -> Node:
        origin = Origin("", followed=followed)
        self.graph.announce([symbol], origin)
        array = self.load(symbol)
        node = self.graph.add(OUTPUT, origin, {"x": symbol})
        node.name = name
        self.graph.output(node, "y", array)
        return node

    def load(self, symbol: Symbol) -> Array:
        stored = self.graph.held(symbol)
        array = self.graph.spool.load(stored) if stored else symbol.array
        assert array is not None
        return array

    def computed(
        self,
        origin: Origin,
        arguments: Mapping[str, Symbol],
        results: Sequence[Symbol],
        arrays: Sequence[Array],
    ) -> list[tuple[Symbol, Gradients]]:
        """A step whose `results` are spelled out from `arguments`, and what it gave.

        Raises `NotSpelled` or `SpecError` if the spelling does not fit.
        """
        if [x.shape for x in results] != [array.shape for array in arrays]:
            raise NotSpelled
        spelled = [
            _fitted(symbol, array, set(arguments.values()))
            for symbol, array in zip(results, arrays, strict=True)
        ]
        lowering = Lowering(self.graph, arguments, spelled, origin)
        found = {}
        # Indices first, as the values that they pick are judged by them.
        for number in sorted(range(len(arrays)), key=lambda n: spelled[n].dtype not in INTEGERS):
            symbol, array = lowering.results[number], arrays[number]
            gradients = lowering.attach(symbol, array.astype(symbol.dtype, copy=False), np.asarray)
            if symbol.dtype != array.dtype.name:
                (symbol,) = self.graph.announce([cast(symbol, array.dtype.name)], origin)
                self.graph.hold(symbol, array, derived=True)
            found[number] = symbol, gradients
        return [found[number] for number in range(len(arrays))]

    def moved(self, origin: Origin, results: Sequence[Symbol]) -> None:
        """A step that only moves elements, which the reference does in the framework's place."""
        self.graph.announce(results, origin)
        for symbol in results:
            if not self.graph.held(symbol) and (array := self.graph.moved(symbol)) is not None:
                self.graph.hold(symbol, array, derived=symbol.op is not None)

    def opaque(
        self,
        origin: Origin,
        arguments: Mapping[str, Symbol],
        arrays: Sequence[Array],
        attrs: Attrs | None = None,
        kind: str = OPAQUE,
    ) -> list[Symbol]:
        """A step that the spec cannot express, or with `RANDOM` a draw."""
        self.graph.announce(arguments.values(), origin)
        node = self.graph.add(kind, origin, arguments, attrs)
        if kind == OPAQUE and (outside := self.summary.outside) is not None:
            outside[origin.function] = outside.get(origin.function, 0) + 1
        return [self.graph.output(node, f"y{n or ''}", array) for n, array in enumerate(arrays)]


def _fitted(result: Symbol, array: Array, arguments: set[Symbol]) -> Symbol:
    """In the type that the step gave. Positions stay 64 bits wide until they are judged."""
    *inner, _ = in_order([result], arguments.__contains__)
    if result not in arguments and arguments.isdisjoint(inner) and not all(map(is_exact, inner)):
        return constant(array)  # several roundings of nothing but numbers
    is_position = result.op is not None and result.op.name in ("argmax", "argmin", "top_indices")
    return result if is_position and result not in arguments else cast(result, array.dtype.name)
