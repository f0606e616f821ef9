"""A trace's nodes as symbols, which can be replayed."""

from collections.abc import Callable, Sequence

from opspec.graph.symbols import Symbol
from opspec.spec.dtypes import Array
from opspec.trace.calls import INPUT, KINDS, OUTPUT, Link, Node, Stored
from opspec.trace.writer import Trace


class Program:
    """A leaf stands for each value that only the trace knows.

    These are inputs, parameters, constants, draws, opaque results and updated statistics.
    An `output` node, and an `input` that an earlier pass made, is the symbol that feeds it.
    """

    def __init__(self, nodes: Sequence[Node], load: Callable[[Stored], Array]) -> None:
        self.nodes, self._load = nodes, load
        self.symbols: dict[Link, Symbol] = {}
        self.links: dict[Symbol, Link] = {}
        for node in nodes:
            for name, stored in node.outputs.items():
                link = Link(node, name)
                if node.op in (INPUT, OUTPUT) and node.feeds:
                    self.symbols[link] = self.symbols[node.feeds["x"]]
                elif node.op not in KINDS and name == "y":
                    feeds = map(node.feeds.get, node.spec.inputs)
                    inputs = tuple(self.symbols[feed] if feed else None for feed in feeds)
                    self._add(link, Symbol(stored.info, node.spec, inputs, node.attrs))
                elif not name.startswith("grad_"):
                    self._add(link, Symbol(stored.info))

    @classmethod
    def of(cls, trace: Trace) -> "Program":
        return cls(trace._nodes, trace._spool.load)

    def _add(self, link: Link, symbol: Symbol) -> None:
        self.symbols[link], self.links[symbol] = symbol, link

    def of_kind(self, kind: str) -> dict[Node, Symbol]:
        """The nodes of a kind that has one output, such as `PARAMETER`."""
        return {node: self.symbols[Link(node)] for node in self.nodes if node.op == kind}

    def node(self, symbol: Symbol) -> Node:
        return self.links[symbol].node

    def recorded(self, symbol: Symbol) -> Array | None:
        """What the framework computed. A leaf always has it, and a fused call's inside never."""
        stored = self.links[symbol].stored
        return None if stored.id is None else self._load(stored)

    def load(self, stored: Stored) -> Array:
        return self._load(stored)
