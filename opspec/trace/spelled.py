"""The nodes that spell one function out, as an op that can be judged."""

from collections.abc import Callable

from opspec.graph.composite import Composite
from opspec.graph.symbols import Symbol, constant
from opspec.spec.dtypes import Array
from opspec.trace.calls import KINDS, Link, Node, Stored


def composite_of(result: Node, load: Callable[[Stored], Array]) -> Composite:
    inputs = {name: Symbol(link.stored.info) for name, link in result.arguments.items()}
    symbols = {link: inputs[name] for name, link in result.arguments.items()}
    pending = [Link(result)]
    while pending:  # no recursion, as a recurrent layer is thousands of nodes deep
        link = pending[-1]
        node = link.node
        if link in symbols:
            pending.pop()
        elif node.op in KINDS or link.output != "y":
            symbols[link] = constant(load(link.stored))
        elif missing := [feed for feed in node.feeds.values() if feed not in symbols]:
            pending += missing
        else:
            feeds = map(node.feeds.get, node.spec.inputs)
            given = tuple(symbols[feed] if feed else None for feed in feeds)
            symbols[link] = Symbol(link.stored.info, node.spec, given, node.attrs)
    return Composite(result.function, symbols[Link(result)], inputs)
