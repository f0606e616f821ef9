"""The graph's value for each tensor that a call takes, checked against the tensor's elements."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from opspec.graph.spelling import viewed
from opspec.graph.symbols import Symbol, apply, in_order
from opspec.runtime.frameworks import is_followed
from opspec.spec.dtypes import FLOATS, Array
from opspec.trace.aliases import Aliases, Write
from opspec.trace.builder import Builder, Origin
from opspec.trace.calls import CONSTANT, OPAQUE, PARAMETER, Stored, Summary
from opspec.trace.totals import Totals
from opspec.trace.writer import Spool

UNSEEN_CODE = "code that the recorder did not see"
UNSEEN_WRITE = "a write that the recorder could not follow"


class Weight(NamedTuple):
    """A parameter or buffer of the model."""

    tensor: Any  # keeps its id from being used again
    name: str


class Values:
    def __init__(
        self,
        graph: Builder,
        summary: Summary,
        to_array: Callable[[Any], Array | None],
        layers: Sequence[str],
        totals: Totals,
    ) -> None:
        self._graph, self._summary, self._to_array, self._layers = graph, summary, to_array, layers
        self.totals = totals
        self.weights: dict[int, Weight] = {}
        self._aliases = Aliases(self._merged)
        # Anything may change between two passes through the model, as an optimiser does.
        self._of_this_pass: WeakKeyDictionary[Symbol, None] = WeakKeyDictionary()
        self._parameters: dict[tuple[str, Stored, bool], Symbol] = {}
        self._by_elements: dict[str | None, Symbol] = {}

    def begin_pass(self) -> None:
        self._of_this_pass.clear()

    def assign(self, tensor: Any, symbol: Symbol, *, written: bool = False) -> None:
        if written:
            is_silent = not (is_followed(tensor) or self._graph.is_followed(symbol))
            old = self._aliases.find(tensor) if is_silent else None
            self._aliases.write(tensor, symbol, is_silent=is_silent)
            symbol = self._in_place_of(old, symbol) if old else symbol
        self._aliases.assign(tensor, symbol)
        self._of_this_pass[symbol] = None
        if stored := self._graph.held(symbol):
            self._by_elements[stored.id] = symbol

    def of(self, tensor: Any) -> Symbol | None:
        """A symbol whose elements the trace holds. None for what cannot be read."""
        if (array := self._to_array(tensor)) is None:
            return None
        known, weight = self._aliases.find(tensor), self.weights.get(id(tensor))
        current = known is not None and known in self._of_this_pass
        if known and (current or not weight) and self._graph.confirm(known, array):
            self._of_this_pass[known] = None
            return known
        if known and current and (self._layers or not weight):
            symbol = self._unexplained(known, tensor, array)
        elif weight:
            symbol = self._parameter(weight, array)
        else:
            symbol = self._twin(tensor, array) or self._constant(tensor, array)
        self._aliases.assign(tensor, symbol)
        self._of_this_pass[symbol] = None
        return symbol

    def passed(self, tensor: Any) -> Symbol | None:
        """`of`, for a call that autodiff follows, and so passes a gradient to what wants one."""
        return (symbol := self.of(tensor)) and self._as_followed(tensor, symbol)

    def unread(self, tensor: Any) -> Symbol | None:
        """For a view, which reads no element: checking each of a loop's would take its square."""
        known = self._aliases.find(tensor)
        current = known and known in self._of_this_pass and known.shape == tuple(tensor.shape)
        symbol = known if current else self.of(tensor)
        return self._as_followed(tensor, symbol) if symbol and is_followed(tensor) else symbol

    def varies(self, tensor: Any) -> bool:
        """Whether it was computed from an input of the model."""
        known = self._aliases.find(tensor)
        return known is not None and self._graph.varies(known)

    def is_result(self, tensor: Any) -> bool:
        return id(tensor) not in self.weights and self._aliases.find(tensor) is not None

    def count_outside(self, function: str) -> None:
        if (outside := self._summary.outside) is not None:
            outside[function] = outside.get(function, 0) + 1

    def _merged(self, old: Symbol, new: Symbol, write: Write) -> Symbol:
        graph = self._graph
        followed = not write.is_silent and any(map(graph.is_followed, (old, write.symbol)))
        graph.announce([new], replace(graph.origin(write.symbol), followed=followed))
        new = self._in_place_of(old, new) if write.is_silent else new
        self._of_this_pass[new] = None
        return new

    def _in_place_of(self, old: Symbol, new: Symbol) -> Symbol:
        """After a write that autodiff is unaware of, the gradient still goes to the old value."""
        graph = self._graph
        if not graph.is_followed(old) or old.info != new.info:
            return new
        if (array := graph.moved(new)) is None:
            return new
        finite = apply("where", apply("less", apply("abs", old), math.inf), old, 0.0)
        symbol = apply("add", new, apply("sub", finite, apply("detach", finite)))
        graph.announce([symbol], replace(graph.origin(new), followed=True))
        graph.hold(symbol, array, derived=True)
        return symbol

    def _as_followed(self, tensor: Any, symbol: Symbol) -> Symbol:
        """A tensor may start or stop wanting a gradient with no call that says so."""
        graph, autodiff = self._graph, self.totals.autodiff
        if self._summary.outside is None or symbol.dtype not in FLOATS:
            return symbol
        if graph.is_followed(symbol) and not autodiff.is_trained(tensor):
            symbol = apply("detach", symbol)
            graph.announce([symbol], Origin(self._layer, function="detach"))
            if (array := self._to_array(tensor)) is not None:
                graph.hold(symbol, array, derived=True)
            self.assign(tensor, symbol)
        elif not graph.is_followed(symbol) and (step := autodiff.made_by(tensor)):
            # Autodiff is off inside a function that brings its own backward.
            graph.follow(symbol)
            name = f"the gradient that {step} computes"
            autodiff.on_total(tensor, lambda _: self._summary.add_unseen(name))
        return symbol

    def _leaf(self, kind: str, array: Array, followed: bool, name: str = "") -> Symbol:
        node = self._graph.add(kind, Origin(self._layer, followed=followed), {})
        node.name = name
        return self._graph.output(node, "y", array)

    def _constant(self, tensor: Any, array: Array) -> Symbol:
        if array.dtype.name in FLOATS and self.totals.autodiff.has_history(tensor):
            self.count_outside(UNSEEN_CODE)
            origin = Origin(self._layer, function=UNSEEN_CODE, followed=True)
            return self._graph.output(self._graph.add(OPAQUE, origin, {}), "y", array)
        symbol = self._leaf(CONSTANT, array, is_followed(tensor))
        self.totals.of_value(tensor, self._graph.place(symbol).node)
        return symbol

    def _parameter(self, weight: Weight, array: Array) -> Symbol:
        is_trained = self.totals.autodiff.is_trained(weight.tensor)
        key = weight.name, Spool.identify(array), is_trained
        if key not in self._parameters:
            self._parameters[key] = self._leaf(PARAMETER, array, is_trained, weight.name)
        self.totals.of_parameter(weight.tensor, self._graph.place(self._parameters[key]).node)
        return self._parameters[key]

    def _twin(self, tensor: Any, array: Array) -> Symbol | None:
        """An earlier result that came back as another object, as through `.data` or NumPy."""
        twin = self._by_elements.get(Spool.identify(array).id)
        sees_all = self._summary.outside is not None
        # A tensor of one value may be equal to a result by chance.
        if twin is None or (sees_all and (array.size < 2 or (array == array.flat[0]).all())):
            return None
        symbol = viewed(twin, array.shape)
        symbol = apply("detach", symbol) if sees_all and not is_followed(tensor) else symbol
        self._graph.announce([symbol], Origin(self._layer, followed=is_followed(tensor)))
        return symbol if self._graph.confirm(symbol, array) else None

    def _unexplained(self, known: Symbol, tensor: Any, array: Array) -> Symbol:
        """Code that the recorder cannot see has changed it, or it is a kernel's working data."""
        graph = self._graph
        parts = in_order([known], lambda symbol: graph.held(symbol) is not None)
        unspoken = [x for x in parts if x.op is None and x.array is None and not graph.held(x)]
        function = graph.origin(unspoken[0]).function if unspoken else UNSEEN_WRITE
        self.count_outside(function)
        origin = Origin(self._layer, graph.origin(known).source, function, is_followed(tensor))
        return graph.output(graph.add(OPAQUE, origin, {}), "y", array)

    @property
    def _layer(self) -> str | None:
        return self._layers[-1] if self._layers else None
