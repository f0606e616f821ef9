"""Whether the recorded gradients flowed as the graph says. A hook or a custom backward may not."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from opspec.expected import gradient_name
from opspec.graph.behaviour import EXTREMES, TIED
from opspec.graph.replay import backward
from opspec.graph.symbols import Symbol, in_order
from opspec.spec.dtypes import Array, widen
from opspec.spec.sharing import sharing
from opspec.trace.calls import OUTPUT, Link, Stored
from opspec_conformance.compare.replayed.model import Model, is_floating, is_view, run
from opspec_conformance.compare.values import roundoff

# The roundings that a sum of recorded terms may be off, and one whose terms the reference made.
_OF_A_SUM, _OF_A_FORMULA = 4, 16
# A correct formula in float32 may lose this much to cancellation.
_CANCELLATION = 1e-4
# How many standard errors make a term's factor differ from 1.
_SIGNIFICANT = 6
_MOST_TERMS = 4


class Surprise(NamedTuple):
    symbol: Symbol
    expected: Array
    recorded: Array
    # The error, relative to the terms.
    size: float


@dataclass
class _Sum:
    total: Array
    # Of the terms, and of the gradients that the reference made them from.
    norm: float = 0.0
    terms: list[Array] = field(default_factory=list)
    is_recorded: bool = True
    # Whether a term has passed a tie, where the framework may choose another slope.
    is_free: bool = False

    def add(self, term: Array, source: "_Sum | None" = None) -> None:
        """`source` is what the reference made the term from."""
        floor = 0.0 if source is None else max(source.norm, float(np.linalg.norm(source.total)))
        self.total = self.total + term
        self.norm += max(float(np.linalg.norm(term)), floor)
        self.terms += [term] * (len(self.terms) < _MOST_TERMS)
        self.is_recorded &= source is None or source.is_recorded
        self.is_free |= source is not None and source.is_free

    def error(self, grad: Array, u: float) -> float | None:
        """Its relative size, if rounding does not explain it."""
        error = grad - self.total
        size = float(np.linalg.norm(error))
        if self.is_free or not self.norm or not size > _CANCELLATION * self.norm:
            return None
        limit = (_OF_A_SUM if self.is_recorded else _OF_A_FORMULA) * u * self.norm
        for term in self.terms:
            # Rounding scatters, and a wrong factor on one term does not.
            norm = float(np.linalg.norm(term))
            along = abs(float(np.vdot(error, term))) / (norm or 1.0)
            if along > _OF_A_SUM * u * norm + _SIGNIFICANT * size / math.sqrt(grad.size):
                return size / self.norm
        return size / self.norm if size > limit else None


def surprises(model: Model) -> Iterator[Surprise]:
    """The values whose recorded gradient is not the sum of what their users passed back."""
    symbols, load = model.program.symbols, model.side.load
    u = roundoff(*{x.dtype for x in model.varying})[0]
    arriving: dict[Symbol, list[Stored]] = defaultdict(list)
    for node in model.side.trace.nodes:
        if node.op == OUTPUT and node.grad:
            arriving[symbols[Link(node)]].append(node.grad)
    sums: dict[Symbol, _Sum] = defaultdict(lambda: _Sum(np.zeros(())))
    used_later: set[Symbol] = set()
    ended = _ends_of_passes(model)
    for symbol in reversed(model.order):
        node = model.node(symbol)
        if not node.followed or model.program.links[symbol].output != "y":
            continue
        for stored in () if symbol in used_later else arriving.get(symbol, ()):
            sums[symbol].add(widen(load(stored)))
        found = sums.pop(symbol, None)
        if node.grad and node.grad.shape == symbol.shape:
            grad = widen(load(node.grad))
            if found and (size := found.error(grad, u)):
                yield Surprise(symbol, found.total, grad, size)
            found = _Sum(grad)
        if found is None or symbol.op is None:
            continue
        for x, term, is_recorded in _terms(model, symbol, found.total):
            name = symbol.op.name
            source = replace(
                found,
                is_recorded=found.is_recorded and is_view(symbol),
                is_free=found.is_free or name in TIED | EXTREMES,
            )
            sums[x].add(term, None if is_recorded else source)
            if model.side.position(node) > ended.get(x, math.inf):
                used_later.add(x)


def _ends_of_passes(model: Model) -> dict[Symbol, int]:
    """Where each output leaves the model. What later calls pass back is what arrives there."""
    nodes = (node for node in model.side.trace.nodes if node.op == OUTPUT)
    return {model.program.symbols[Link(node)]: model.side.position(node) for node in nodes}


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
