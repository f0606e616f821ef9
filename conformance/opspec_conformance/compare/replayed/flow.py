"""Whether the recorded gradients flowed as the graph says. A hook or a custom backward may not."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from opspec.expected import gradient_name
from opspec.graph.replay import backward
from opspec.graph.symbols import Symbol, in_order
from opspec.spec.dtypes import Array, widen
from opspec.spec.sharing import sharing
from opspec.trace.calls import OUTPUT, Link
from opspec_conformance.compare.replayed.model import Model, is_floating, run
from opspec_conformance.compare.values import roundoff

# A gradient is a sum of terms that were each rounded a few times.
_ROUNDINGS = 16


class Surprise(NamedTuple):
    symbol: Symbol
    expected: Array
    recorded: Array
    # The error relative to the terms, and as a multiple of what rounding explains.
    size: float
    share: float


class _Sum(NamedTuple):
    total: Array
    # Of the terms, and of the gradients that the reference made them from.
    norm: float


def surprises(model: Model) -> Iterator[Surprise]:
    """The values whose recorded gradient is not the sum of what their users passed back."""
    symbols, load = model.program.symbols, model.side.load
    u = roundoff(*{x.dtype for x in model.order if x in model.varying})[0]
    arriving: dict[Symbol, list[Array]] = defaultdict(list)
    for node in model.side.trace.nodes:
        if node.op == OUTPUT and node.grad:
            arriving[symbols[Link(node)]].append(widen(load(node.grad)))
    sums: dict[Symbol, _Sum] = {}
    from_outside: set[Symbol] = set()

    def add(x: Symbol, term: Array, floor: float = 0.0) -> None:
        total, norm = sums.get(x, (0.0, 0.0))
        sums[x] = _Sum(total + term, norm + max(float(np.linalg.norm(term)), floor))

    for symbol in reversed(model.order):
        node = model.node(symbol)
        if not node.followed or model.program.links[symbol].output != "y":
            continue
        for term in () if symbol in from_outside else arriving.get(symbol, ()):
            add(symbol, term)
        found = sums.pop(symbol, None)
        if node.grad and node.grad.shape == symbol.shape:
            grad = widen(load(node.grad))
            if found and found.norm:
                size = float(np.linalg.norm(grad - found.total)) / found.norm
                if size > _ROUNDINGS * u:
                    yield Surprise(symbol, found.total, grad, size, size / (_ROUNDINGS * u))
            found = _Sum(grad, 0.0)
        if found is None or symbol.op is None:
            continue
        for x, term, is_recorded in _terms(model, symbol, found.total):
            add(
                x, term, 0.0 if is_recorded else max(found.norm, float(np.linalg.norm(found.total)))
            )
            if node.layer is None:
                from_outside.add(x)


def _terms(model: Model, symbol: Symbol, grad: Array) -> Iterator[tuple[Symbol, Array, bool]]:
    """What a call passed back to each input: as recorded, or else by the reference."""
    node, symbols = model.node(symbol), model.program.symbols
    named = {name: symbols[link] for name, link in (node.arguments or node.feeds).items()}
    named = {name: x for name, x in named.items() if model.node(x).followed and is_floating(x)}
    recorded = {name: node.outputs.get(gradient_name(name)) for name in named}
    if node.grad and all(recorded.values()):
        for name, stored in recorded.items():
            assert stored is not None
            yield named[name], widen(model.side.load(stored)), True
        return
    with np.errstate(all="ignore"), sharing():
        terms = backward(symbol, grad, [x and _recorded(model, x) for x in symbol.inputs])
    for x, term in zip(symbol.inputs, terms, strict=True):
        if x is not None and term is not None and model.node(x).followed:
            yield x, np.asarray(term), False


def _recorded(model: Model, symbol: Symbol) -> Array:
    """The value as the framework had it, so that each kink is taken as it was."""
    links, values = model.program.links, dict[Symbol, Array]()
    for x in in_order([symbol], lambda x: links[x].stored.id is not None):
        if links[x].stored.id is None:
            values[x] = run(x, [y and values[y] for y in x.inputs])
        else:
            values[x] = widen(model.stored(x))
    return values[symbol]
