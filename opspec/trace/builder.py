"""Turn symbols into a trace's nodes, and give those their elements."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np

from opspec.graph.symbols import Symbol, in_order
from opspec.spec.dtypes import FLOATS, Array, round_to
from opspec.spec.op import Attrs
from opspec.trace.calls import CONSTANT, INPUT, Link, Node, Stored
from opspec.trace.writer import Spool


@dataclass(frozen=True)
class Origin:
    """The fields of a `Node` that say where it comes from."""

    layer: str | None
    source: str = ""
    function: str = ""
    followed: bool = False


class Builder:
    """A symbol is announced when it is made, and becomes a node only once something needs it."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.spool = Spool()
        self._origins: WeakKeyDictionary[Symbol, Origin] = WeakKeyDictionary()
        self._links: WeakKeyDictionary[Symbol, Link] = WeakKeyDictionary()
        self._varying: set[Node] = set()

    def announce(self, symbols: Iterable[Symbol], origin: Origin) -> list[Symbol]:
        """The new symbols that these are made of, each after its inputs."""
        known = self.is_announced
        fresh = [symbol for symbol in in_order(symbols, known) if not known(symbol)]
        unfollowed = replace(origin, followed=False) if origin.followed else origin
        self._origins.update({x: origin if _may_be_followed(x) else unfollowed for x in fresh})
        return fresh

    def origin(self, symbol: Symbol) -> Origin:
        return self._origins[symbol]

    def is_announced(self, symbol: Symbol) -> bool:
        return symbol in self._origins

    def is_followed(self, symbol: Symbol) -> bool:
        return symbol in self._origins and self._origins[symbol].followed

    def follow(self, result: Symbol) -> None:
        """Let gradients pass back from `result` to all that is followed."""
        for symbol in in_order([result], self.is_followed):
            if _may_be_followed(symbol) and any(x and self.is_followed(x) for x in symbol.inputs):
                self._origins[symbol] = replace(self._origins[symbol], followed=True)
                if link := self._links.get(symbol):
                    link.node.followed = True

    def place(self, result: Symbol) -> Link:
        for symbol in in_order([result], self._links.__contains__):
            if symbol in self._links:
                continue
            op, origin = symbol.op, self._origins[symbol]
            named = zip(op.inputs if op else (), symbol.inputs, strict=True)
            feeds = {name: x for name, x in named if x is not None}
            node = self.add(op.name if op else CONSTANT, origin, feeds, symbol.attrs)
            node.outputs["y"] = Stored(None, symbol.dtype, symbol.shape)
            self._links[symbol] = Link(node)
            if symbol.array is not None:
                node.outputs["y"], node.followed = self.spool.add(symbol.array), False
                symbol.array = None  # it waits on disk now
        return self._links[result]

    def add(
        self, op: str, origin: Origin, feeds: Mapping[str, Symbol], attrs: Attrs | None = None
    ) -> Node:
        links = {name: self.place(symbol) for name, symbol in feeds.items()}
        node = Node(op, attrs=attrs or {}, feeds=links, **vars(origin))
        if op == INPUT or any(link.node in self._varying for link in links.values()):
            self._varying.add(node)
        self.nodes.append(node)
        return node

    def output(self, node: Node, name: str, array: Array) -> Symbol:
        """A further output of a node, which is a leaf to the symbols that are made of it."""
        stored = node.outputs[name] = self.spool.add(array)
        symbol = Symbol(stored.info)
        self._links[symbol] = Link(node, name)
        self._origins[symbol] = Origin(node.layer, node.source, node.function, node.followed)
        return symbol

    def hold(self, symbol: Symbol, array: Array, *, derived: bool) -> Node:
        node = self.place(symbol).node
        node.outputs["y"], node.derived = self.spool.add(array), derived
        return node

    def held(self, symbol: Symbol) -> Stored | None:
        link = self._links.get(symbol)
        return link.stored if link and link.stored.id else None

    def confirm(self, symbol: Symbol, array: Array) -> bool:
        """Whether these are the symbol's elements. If so, the trace now holds them."""
        if stored := self.held(symbol):
            return stored == Spool.identify(array)
        moved = self.moved(symbol)
        if moved is None or Spool.identify(moved) != Spool.identify(array):
            return False
        self.hold(symbol, array, derived=symbol.op is not None)
        return True

    def moved(self, result: Symbol) -> Array | None:
        """The elements, if they follow from those in the trace by steps that cannot vary."""
        order = in_order([result], lambda symbol: self.held(symbol) is not None)
        last_use = {x: symbol for symbol in order for x in symbol.inputs}
        arrays: dict[Symbol | None, Array | None] = {None: None}
        for symbol in order:
            if stored := self.held(symbol):
                arrays[symbol] = self.spool.load(stored)
            elif symbol.op and is_exact(symbol):
                with np.errstate(all="ignore"):
                    y = symbol.op.forward(*(arrays[x] for x in symbol.inputs), **symbol.attrs)
                same_type = np.asarray(y).dtype.name == symbol.dtype
                arrays[symbol] = np.asarray(y) if same_type else round_to(y, symbol.dtype)
                for x in set(symbol.inputs) - {None}:
                    if last_use[x] is symbol:
                        del arrays[x]
            elif symbol.array is not None:
                arrays[symbol] = symbol.array
            else:
                return None
        return arrays[result]

    def varies(self, symbol: Symbol) -> bool:
        """Whether it depends on an input of the model."""
        links = map(self._links.get, in_order([symbol], self._links.__contains__))
        return any(link.node in self._varying for link in links if link)


def _may_be_followed(symbol: Symbol) -> bool:
    stops = symbol.op.name == "detach" if symbol.op else symbol.array is not None
    return symbol.dtype in FLOATS and not stops


def is_exact(symbol: Symbol) -> bool:
    """Whether every kernel gives the same bits: it moves data, or has nothing that could round."""
    if symbol.op is None:
        return symbol.array is not None
    if symbol.op.name in ("take", "gather", "put", "scatter", "where"):
        return symbol.attrs.get("reduce") is None
    dtypes = [symbol.dtype, *(x.dtype for x in symbol.inputs if x is not None)]
    return symbol.op.moves_data or not any("float" in dtype for dtype in dtypes)
