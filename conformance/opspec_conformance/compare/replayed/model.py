"""One side's graph, with its values in float64."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from opspec.graph.behaviour import ADDITIONS, PRODUCTS, is_float_cast
from opspec.graph.replay import Operands, forward, op_of
from opspec.graph.symbols import Symbol, in_order
from opspec.spec.dtypes import FLOATS, HALVES, Array, round_to, widen
from opspec.spec.op import Op
from opspec.spec.sharing import sharing
from opspec.trace.calls import CONSTANT, INPUT, KINDS, OPAQUE, PARAMETER, RANDOM, Link, Node
from opspec.trace.program import Program
from opspec_conformance.compare.replayed.closeness import sample
from opspec_conformance.compare.replayed.elements import contents
from opspec_conformance.compare.replayed.store import Store
from opspec_conformance.compare.side import Side

_VIEWS = ("view", "reshape", "transpose", "detach")
# What a step adds to the length of a stretch.
PRODUCT_STEP, _VIEW_STEP = 10.0, 0.01
_ABSORBS = -1e8


class NoValue(Exception):
    """A call cannot run on what it was handed in place of its own inputs."""


class Model:
    def __init__(self, side: Side, tick: Callable[[], None] = lambda: None) -> None:
        self.side, self.label, self._tick = side, side.label, tick
        self.program = Program(side.trace.nodes, side.load)
        self.order = list(self.program.links)
        self.position = {symbol: number for number, symbol in enumerate(self.order)}
        self.consumers: dict[Symbol, list[Symbol]] = {symbol: [] for symbol in self.order}
        # What depends on an input, a draw or an opaque function, and not just on weights.
        self.varying: set[Symbol] = set()
        for symbol, link in self.program.links.items():
            self._prepare(symbol, link)
        # The narrower type to which a leaf is rounded, as the other side holds it in that.
        self.rounded_to: dict[Symbol, str] = {}
        # The weights, of both sides, that one holds whole and the other in pieces.
        self.fused: set[Symbol] | None = None
        # Values that are taken from the other side.
        self.pinned: dict[Symbol, Callable[[], Array]] = {}
        self._halves = sorted({x.dtype for x in self.varying}.intersection(HALVES))
        self._store = Store()
        self._contents: dict[Symbol, tuple[int, int]] = {}
        self._weights: dict[int, list[Symbol]] = defaultdict(list)
        for leaf in filter(self.is_weight, self.order):
            self._weights[size(leaf)].append(leaf)
        self._leaf = lru_cache(maxsize=8)(self._read_leaf)

    def _prepare(self, symbol: Symbol, link: Link) -> None:
        if link.node.op not in KINDS and link.output != "y":
            call = self.program.symbols[Link(link.node)]
            symbol.op = _updating(op_of(call), link.output)
            symbol.inputs, symbol.attrs = call.inputs, call.attrs
        symbol.attrs = {name: _single(value) for name, value in symbol.attrs.items()}
        for x in operands(symbol):
            self.consumers[x].append(symbol)
        if link.node.op in (INPUT, RANDOM, OPAQUE) or not self.varying.isdisjoint(symbol.inputs):
            self.varying.add(symbol)

    def node(self, symbol: Symbol) -> Node:
        return self.program.node(symbol)

    def kind(self, symbol: Symbol) -> str:
        """The name of its op, or one of the trace's `KINDS`."""
        return self.node(symbol).op

    def is_weight(self, symbol: Symbol) -> bool:
        """A parameter or a constant."""
        return self.kind(symbol) in (PARAMETER, CONSTANT)

    def is_statistic(self, symbol: Symbol) -> bool:
        """A running statistic as a norm has updated it."""
        return symbol.op is not None and self.program.links[symbol].output != "y"

    def stored(self, leaf: Symbol) -> Array:
        array = self.program.recorded(leaf)
        assert array is not None
        return array

    def held(self, leaf: Symbol) -> Array:
        """A leaf in the type in which both sides have it."""
        array = self.stored(leaf)
        return round_to(array, self.rounded_to[leaf]) if leaf in self.rounded_to else array

    def precision(self, leaf: Symbol) -> str:
        """The type that a leaf was rounded to. An exporter may widen it again before storing it."""
        dtype = self.rounded_to.get(leaf, leaf.dtype)
        if dtype in HALVES or not self._halves:
            return dtype
        values = sample(self.value(leaf))
        is_short = np.array_equal(np.frexp(values)[0] * 16 % 1, np.zeros(values.shape))
        fitting = (x for x in self._halves if np.array_equal(widen(round_to(values, x)), values))
        return dtype if is_short else next(fitting, dtype)

    def contents(self, leaf: Symbol) -> tuple[int, int]:
        if leaf not in self._contents:
            self._contents[leaf] = contents(self.value(leaf))
        return self._contents[leaf]

    def weights_with(self, elements: tuple[int, int]) -> list[Symbol]:
        """The parameters and constants that have these `contents`."""
        return [x for x in self._weights[elements[0]] if self.contents(x) == elements]

    def _read_leaf(self, leaf: Symbol) -> Array:
        array = np.asarray(widen(self.held(leaf)))
        if leaf.dtype == "float64" and array.size == 1:
            return np.full(array.shape, _single(array.item()))
        return array

    def value(self, symbol: Symbol) -> Array:
        """Raises `NoValue`."""
        for missing in () if self._has(symbol) else in_order([symbol], self._has):
            if not self._has(missing) and not is_view(missing):
                self._store[missing] = run(missing, [x and self._known(x) for x in missing.inputs])
                self._tick()
        return self._known(symbol)

    def _has(self, symbol: Symbol) -> bool:
        return symbol.op is None or symbol in self.pinned or symbol in self._store

    def _known(self, symbol: Symbol) -> Array:
        views = []
        while not self._has(symbol):
            views.append(symbol)
            symbol = operands(symbol)[0]
        if symbol in self.pinned:
            array = self.pinned[symbol]()
        else:
            array = self._store[symbol] if symbol.op else self._leaf(symbol)
        for view in reversed(views):
            array = run(view, [array])
        return array

    def pin(self, symbol: Symbol, value: Callable[[], Array]) -> None:
        self.pinned[symbol] = value
        self._store.discard(symbol)
        self._contents.pop(symbol, None)

    def forget_after(self, symbol: Symbol) -> set[Symbol]:
        """Drop the values that were computed from this one, and return their symbols."""
        stale, pending = set(), [symbol]
        while pending:
            for consumer in self.consumers[pending.pop()]:
                if consumer not in stale and consumer not in self.pinned:
                    # Nothing was made of a value that was never computed.
                    pending += [consumer] * (consumer in self._store or is_view(consumer))
                    self._store.discard(consumer)
                    stale.add(consumer)
        return stale

    def in_order(self, symbols: Iterable[Symbol]) -> list[Symbol]:
        return sorted(symbols, key=self.position.__getitem__)

    def user(self, symbol: Symbol) -> Symbol:
        """The first call that computes with a value, or the value if none does."""
        found = symbol
        while self.consumers[found] and (found is symbol or is_view(found)):
            found = self.consumers[found][0]
        return found

    def owner(self, symbol: Symbol) -> Symbol:
        """The recorded call that a value is part of, such as the end of a spelled-out function."""
        found = symbol
        while not self.node(found).is_call and self.consumers[found]:
            following = self.consumers[found][0]
            if self.node(following).function != self.node(symbol).function:
                break
            found = following
        return found if self.node(found).is_call else symbol

    def name(self, symbol: Symbol) -> str:
        node = self.node(self.owner(symbol) if symbol.op else symbol)
        if node.is_call or node.op == INPUT:
            return self.side.name(node)
        return node.name or node.layer or node.function or node.op


def users(model: Model, symbol: Symbol) -> Iterator[Symbol]:
    """The calls that compute with a value, or with a view of it."""
    for consumer in model.consumers[symbol]:
        if is_view(consumer):
            yield from users(model, consumer)
        elif model.program.links[consumer].output == "y":
            yield consumer


def operands(symbol: Symbol) -> list[Symbol]:
    return [x for x in symbol.inputs if x is not None]


def is_view(symbol: Symbol) -> bool:
    """Whether it has just its input's elements, once casts between floating types are ignored."""
    return symbol.op is not None and (symbol.op.name in _VIEWS or is_float_cast(symbol))


def root(symbol: Symbol) -> Symbol:
    """The value that this is a view of."""
    while is_view(symbol):
        symbol = operands(symbol)[0]
    return symbol


def size(symbol: Symbol) -> int:
    return math.prod(symbol.shape)


def is_floating(symbol: Symbol) -> bool:
    return symbol.dtype in FLOATS


def step(symbol: Symbol) -> float:
    if symbol.op is None or is_view(symbol):
        return _VIEW_STEP
    if symbol.op.name == "attention":
        return 2 * PRODUCT_STEP
    return PRODUCT_STEP if symbol.op.name in PRODUCTS - {"mul"} else 1.0


def run(symbol: Symbol, arrays: Operands) -> Array:
    if is_float_cast(symbol):
        return np.asarray(arrays[0])
    try:
        with np.errstate(all="ignore"), sharing():
            return (
                _absorbing(symbol, arrays) if symbol.dtype != "float64" else forward(symbol, arrays)
            )
    except (ValueError, IndexError, TypeError, ZeroDivisionError) as error:
        raise NoValue(symbol) from error


def _absorbing(symbol: Symbol, arrays: Operands) -> Array:
    """A mask of -1e9 absorbs a score in float32, which decides a row that is masked throughout."""
    name = op_of(symbol).name
    if name == "attention" and (bias := arrays[4]) is not None:
        arrays = [*arrays[:4], np.where((bias < _ABSORBS) & (bias > -1e30), bias * 2.0**40, bias)]
    y = forward(symbol, arrays)
    if name in ADDITIONS and is_floating(symbol) and not y.min(initial=0) > _ABSORBS:
        return np.where((y < _ABSORBS) & (y > -1e30), y.astype(np.float32), y)
    return y


def _single(value: Any) -> Any:
    """Frameworks keep a Python number as a float32 or as it is, so both sides take the former."""
    is_in_range = isinstance(value, float) and 1e-37 < abs(value) < 3e38
    return float(np.float32(value)) if is_in_range else value


def _updating(op: Op, state: str) -> Op:
    """An op whose result is one of the running statistics."""
    updating, number = copy.copy(op), op.outputs.index(state)
    updating.state = ()
    updating.forward = lambda *arrays, **attrs: op.forward(*arrays, **attrs)[number]
    return updating
