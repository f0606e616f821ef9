"""Run a graph on the reference, in float64, forward and backward."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opspec.errors import SpecError
from opspec.graph.symbols import Symbol, in_order
from opspec.spec.dtypes import FLOATS, Array, widen
from opspec.spec.op import Op
from opspec.spec.sharing import sharing

# A call's inputs by position, with None for one that is absent or has no gradient.
Operands = Sequence[Any]


class Replayed(NamedTuple):
    results: list[Array]
    gradients: dict[Symbol, Array]


class Graph:
    """What a replay must do, worked out once for any number of them.

    `arrays` holds the inputs, and may give any other value too, which then is one. `grads` has
    an incoming gradient, or None, for each result. With any, each of `wanted` gets its gradient:
    by default, each floating input. An `inexact` input stands for any value that rounds to it,
    and so does the incoming gradient of an `inexact` result.
    """

    def __init__(
        self,
        results: Sequence[Symbol],
        arrays: Mapping[Symbol, Array],
        grads: Sequence[Array | None] = (),
        wanted: Collection[Symbol] | None = None,
        inexact: Collection[Symbol] = (),
    ) -> None:
        self.results, self.given, self.inexact = tuple(results), arrays, frozenset(inexact)
        order = in_order(results, arrays.__contains__)
        self.calls = [node for node in order if node.op and node not in arrays]
        self.leaves = {x: self._array_of(x) for x in order if x in arrays or not x.op}
        self.seeds = _seeds(self.results, grads)
        floating = [x for x in (arrays if wanted is None else wanted) if x.dtype in FLOATS]
        self.wanted = tuple(floating) if self.seeds else ()
        self.consumers: dict[Symbol, list[Symbol]] = {symbol: [] for symbol in order}
        for node in self.calls:
            for x in filter(None, node.inputs):
                self.consumers[x].append(node)
        self.routes = self._routes()
        # How many terms each gradient is the sum of.
        self.terms = Counter(x for x, _ in self.seeds)
        self.terms.update(x for route in self.routes.values() for x in route if x)
        self.spent = self._spent()
        self.largest = max((math.prod(symbol.shape) for symbol in order), default=0)

    def _array_of(self, leaf: Symbol) -> Array:
        array = self.given.get(leaf, leaf.array)
        if array is None:
            raise SpecError(f"replay: the input {leaf} has no array")
        if np.shape(array) != leaf.shape:
            raise SpecError(f"replay: {leaf} got an array of shape {list(np.shape(array))}")
        return np.asarray(widen(np.asarray(array)))

    def _routes(self) -> dict[Symbol, tuple[Symbol | None, ...]]:
        """For each call that a gradient passes, the last first: the inputs that it goes on to."""
        varying = set(self.wanted)
        for node in self.calls if varying else ():
            if node.dtype in FLOATS and not varying.isdisjoint(_differentiable(node)):
                varying.add(node)
        reached, routes = {x for x, _ in self.seeds}, {}
        for node in reversed(self.calls):
            if node in reached and node in varying:
                routes[node] = tuple(x if x in varying else None for x in _differentiable(node))
                reached.update(filter(None, routes[node]))
        return routes

    def _spent(self) -> dict[Symbol, list[Symbol]]:
        """For each call, the values that nothing needs after it."""
        kept = {*self.results, *(x for node in self.routes for x in node.inputs)}
        spent: dict[Symbol, list[Symbol]] = {}
        for symbol, consumers in self.consumers.items():
            if symbol not in kept:
                spent.setdefault(consumers[-1], []).append(symbol)
        return spent


class Replay:
    """One pass over a graph. A subclass watches or changes the values by the public methods."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def run(self) -> Replayed:
        graph = self.graph
        with np.errstate(all="ignore"):
            values = {leaf: self.leaf(leaf, array) for leaf, array in graph.leaves.items()}
            for node in graph.calls:
                with sharing():  # for this call alone, as it keeps all that it sees
                    values[node] = self.forward(node, [x and values[x] for x in node.inputs])
                for symbol in graph.spent.get(node, ()):
                    del values[symbol]
                    self.forget(symbol)
            results = [values[result] for result in graph.results]
            return Replayed(results, self._gradients(values))

    def _gradients(self, values: dict[Symbol, Array]) -> dict[Symbol, Array]:
        sums: dict[Symbol, Array] = {}

        def add(symbol: Symbol, term: Array) -> None:
            sums[symbol] = sums[symbol] + term if symbol in sums else term

        def total(symbol: Symbol) -> Array:
            found = sums.pop(symbol, None)
            return np.zeros(symbol.shape) if found is None else self.gradient(symbol, found)

        for symbol, grad in self.graph.seeds:
            add(symbol, self.seed(symbol, grad))
        found, wanted = {}, set(self.graph.wanted)
        for node, route in self.graph.routes.items():
            grad = total(node)
            if node in wanted:
                found[node] = grad
            values.pop(node, None)
            with sharing():
                terms = self.backward(node, grad, [x and values[x] for x in node.inputs])
            for x, term in zip(route, terms, strict=True):
                if x is not None:
                    add(x, term)
            self.forget(node)
        return {x: found[x] if x in found else total(x) for x in self.graph.wanted}

    def leaf(self, symbol: Symbol, array: Array) -> Array:
        return array

    def forward(self, node: Symbol, operands: Operands) -> Array:
        return forward(node, operands)

    def seed(self, symbol: Symbol, grad: Array) -> Array:
        return grad

    def backward(self, node: Symbol, grad: Array, operands: Operands) -> Operands:
        return backward(node, grad, operands)

    def gradient(self, symbol: Symbol, total: Array) -> Array:
        """The sum of all that flows back to `symbol`."""
        return np.asarray(total)

    def forget(self, symbol: Symbol) -> None:
        """No later call has this value as an input."""


def replay(
    results: Sequence[Symbol],
    arrays: Mapping[Symbol, Array],
    grads: Sequence[Array | None] = (),
    wanted: Collection[Symbol] | None = None,
) -> Replayed:
    """The results and gradients, with nothing rounded. `Graph` describes the arguments."""
    return Replay(Graph(results, arrays, grads, wanted)).run()


def op_of(node: Symbol) -> Op:
    assert node.op is not None
    return node.op


def forward(node: Symbol, operands: Operands) -> Array:
    op = op_of(node)
    y = op.forward(*operands, **node.attrs)
    y = y[0] if op.state else y
    return np.asarray(y, np.float64 if node.dtype in FLOATS else node.dtype)


def backward(node: Symbol, grad: Array, operands: Operands) -> Operands:
    return by_input(node, op_of(node).backward(grad, *operands, **node.attrs))


def by_input(node: Symbol, of_differentiable: Sequence[Any]) -> Operands:
    op = op_of(node)
    if len(op.differentiable) == len(op.inputs):
        return of_differentiable
    named = dict(zip(op.differentiable, of_differentiable, strict=True))
    return [named.get(name) for name in op.inputs]


def _differentiable(node: Symbol) -> list[Symbol | None]:
    op = op_of(node)
    names = () if op.name == "detach" else op.differentiable
    return [x if name in names else None for name, x in zip(op.inputs, node.inputs, strict=True)]


def _seeds(results: Sequence[Symbol], grads: Sequence[Array | None]) -> list[tuple[Symbol, Array]]:
    if len(grads) not in (0, len(results)):
        raise SpecError(f"replay: {len(results)} results got {len(grads)} incoming gradients")
    pairs = [(x, np.asarray(g)) for x, g in zip(results, grads, strict=False) if g is not None]
    for result, grad in pairs:
        if result.dtype not in FLOATS or grad.shape != result.shape:
            raise SpecError(f"replay: {result} takes no gradient of shape {list(grad.shape)}")
    return [(result, np.asarray(grad, np.float64)) for result, grad in pairs]
