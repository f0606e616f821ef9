"""Attach a framework call's results, and later its gradients, to the nodes that spell it out."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opspec.expected import gradient_name
from opspec.graph.symbols import Symbol, apply, in_order
from opspec.spec.dtypes import FLOATS, FORMATS, Array, round_to
from opspec.trace.builder import Builder, Origin, is_exact
from opspec.trace.calls import Node

# What only puts the same elements in other places, and so can be undone.
_PERMUTING = ("view", "transpose")
# An argument's name in the node, and the steps that lead from it to that input.
_Route = tuple[str, list[Symbol]]


class Gradients:
    """Takes one call's gradients from the first backward pass through it.

    `read` gives None for a tensor that comes too late.
    """

    def __init__(
        self,
        graph: Builder,
        read: Callable[[Any], Array | None],
        node: Node,
        result: tuple[Symbol, list[Symbol]],
        routes: Mapping[str, tuple[Symbol, _Route]],
    ) -> None:
        self.node, self._spool, self._read = node, graph.spool, read
        self._result, self._routes = result, routes
        self._passes = 0

    def incoming(self, tensor: Any) -> None:
        """None says that the call's gradients come from more than this one."""
        self._passes += 1
        result, steps = self._result
        if (grad := self._array(tensor)) is not None and grad.size == np.prod(result.shape):
            self.node.grad = self._spool.add(_undone(steps, grad.reshape(result.shape)))

    def outgoing(self, argument: str, tensor: Any) -> None:
        if argument not in self._routes:
            return
        symbol, (name, steps) = self._routes[argument]
        key, dtype = gradient_name(name), (steps[-1] if steps else symbol).dtype
        if key in self.node.outputs or (grad := self._array(tensor)) is None:
            return
        # Mixed precision has rounded this gradient again, so it no longer shows the kernel.
        if FORMATS[grad.dtype.name].u > FORMATS[dtype].u or grad.size != np.prod(symbol.shape):
            return
        grad = grad.reshape(symbol.shape)
        for step in steps:
            grad = grad.transpose(step.attrs["axes"]) if _is(step, "transpose") else grad
            grad = np.flip(grad, tuple(_flipped_axes(step))).reshape(step.shape)
        self.node.outputs[key] = self._spool.add(round_to(grad, dtype))

    def _array(self, tensor: Any) -> Array | None:
        return self._read(tensor) if self._passes <= 1 and tensor is not None else None


class Lowering:
    """One call of a framework's function, as symbols between its `arguments` and `results`.

    Where one op does the work, and the rest only moves data, that op gets its own tensors and is
    judged by its own bound. Otherwise a result is judged together with all that leads to it.
    """

    def __init__(
        self,
        graph: Builder,
        arguments: Mapping[str, Symbol],
        results: Sequence[Symbol],
        origin: Origin,
    ) -> None:
        self._graph, self._arguments = graph, arguments
        self._fresh = set(graph.announce(results, origin))
        self._uses = Counter(x for symbol in self._fresh for x in symbol.inputs)
        self.results: list[Symbol] = []
        for symbol in results:
            # A kernel may use a result before it rounds it, so the stored one feeds no other.
            used = symbol.dtype in FLOATS and (self._uses[symbol] or results.count(symbol) > 1)
            if used or symbol not in self._fresh:
                self._uses[symbol] += 1
                symbol = apply("view", symbol, shape=symbol.shape)
                self._fresh.update(graph.announce([symbol], origin))
            self.results.append(symbol)

    def attach(
        self, result: Symbol, array: Array, read: Callable[[Any], Array | None]
    ) -> Gradients:
        """Raises `SpecError` if the call breaks a rule on its values."""
        graph, (core, steps) = self._graph, self._core(result)
        inputs = [x for x in core.inputs if x is not None]
        before = in_order(inputs, lambda symbol: graph.held(symbol) is not None)
        if core.op is None or all(graph.held(x) or self._is_movable(x) for x in before):
            node = self._attach_to_one(core, _undone(steps, array))
            routes = self._routes(core)
            if steps:
                graph.hold(result, array, derived=True)
        else:
            node, steps = graph.hold(result, array, derived=False), []
            given = {symbol: name for name, symbol in list(self._arguments.items())[::-1]}
            for number, sibling in enumerate(self.results):
                if sibling is not result and graph.held(sibling):
                    given[sibling] = f"result{number}"
            reached = [x for x in in_order([result], given.__contains__) if x in given]
            node.arguments = {given[symbol]: graph.place(symbol) for symbol in reached}
            node.derived = not reached  # a constant, which no kernel's input can have changed
            once = [x for x in reached if list(self._arguments.values()).count(x) == 1]
            routes = {given[symbol]: (symbol, (given[symbol], [])) for symbol in once}
        return Gradients(graph, read, node, (result, steps), routes)

    def _is_movable(self, symbol: Symbol) -> bool:
        return is_exact(symbol) and symbol not in self.results

    def _core(self, result: Symbol) -> tuple[Symbol, list[Symbol]]:
        """What is left when the result's last rearrangements are taken off, and those steps."""
        core, steps = result, list[Symbol]()
        while _is(core, *_PERMUTING) and (inner := core.inputs[0]) and inner.op:
            if inner not in self._fresh or self._uses[inner] > 1 or inner in self.results:
                break
            core, steps = inner, [core, *steps]
        return core, steps

    def _attach_to_one(self, core: Symbol, array: Array) -> Node:
        graph = self._graph
        arrays = [None if x is None else graph.moved(x) for x in core.inputs]
        if core.op:
            core.op.check_contents(arrays, core.attrs)
        for symbol, moved in zip(core.inputs, arrays, strict=True):
            if symbol is not None and moved is not None and not graph.held(symbol):
                graph.hold(symbol, moved, derived=symbol.op is not None)
        return graph.hold(core, array, derived=False)

    def _routes(self, core: Symbol) -> dict[str, tuple[Symbol, _Route]]:
        """For each argument whose gradient is that of one input, the way to it."""
        found: dict[Symbol, list[_Route]] = {}
        for name, symbol in zip(core.op.inputs if core.op else (), core.inputs, strict=True):
            steps: list[Symbol] = []
            while symbol in self._fresh and (
                _is(symbol, *_PERMUTING, "cast") or _flipped_axes(symbol)
            ):
                steps.insert(0, symbol)
                symbol = symbol.inputs[0]
            floating = symbol and all(x.dtype in FLOATS for x in (symbol, *steps))
            wanted = core.op and name in core.op.differentiable
            if symbol and floating and wanted and all(self._uses[step] == 1 for step in steps):
                found.setdefault(symbol, []).append((name, steps))
        routes: dict[str, tuple[Symbol, _Route]] = {}
        for symbol, ways in found.items():
            names = [name for name, argument in self._arguments.items() if argument is symbol]
            if len(names) == len(ways) == self._uses[symbol]:
                routes |= {name: (symbol, way) for name, way in zip(names, ways, strict=True)}
        return routes


def _is(symbol: Symbol, *names: str) -> bool:
    return symbol.op is not None and symbol.op.name in names


def _flipped_axes(symbol: Symbol) -> list[int]:
    """Those that a slice reverses, if it keeps every element."""
    if not _is(symbol, "slice") or any(x and x.shape != symbol.shape for x in symbol.inputs):
        return []
    return [axis for axis, step in enumerate(symbol.attrs["steps"]) if step < 0]


def _undone(steps: list[Symbol], array: Array) -> Array:
    for step in reversed(steps):
        if _is(step, "transpose"):
            array = array.transpose(np.argsort(step.attrs["axes"]))
        elif step.inputs[0] is not None:
            array = array.reshape(step.inputs[0].shape)
    return array
