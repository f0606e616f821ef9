"""Weights that an optimiser changed between passes. It is not recorded, so steps go by value."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from opspec.graph.symbols import Symbol
from opspec.trace.calls import PARAMETER
from opspec_conformance.compare.replayed import layouts
from opspec_conformance.compare.replayed.findings import UNDECIDED, Finding
from opspec_conformance.compare.replayed.layouts import Layout
from opspec_conformance.compare.replayed.matching import Matcher
from opspec_conformance.compare.replayed.model import Model
from opspec_conformance.compare.replayed.parameters import Use, pair_parameters
from opspec_conformance.compare.steps import other_step
from opspec_conformance.compare.values import distance, roundoff


class Updates:
    def __init__(self, matcher: Matcher) -> None:
        self._matcher = matcher
        self._next = [_successors(model) for model in (matcher.a, matcher.b)]
        self.compared = 0

    @property
    def first_position(self) -> int | None:
        """In B, of the first weight that has changed."""
        return min(map(self._matcher.b.position.__getitem__, self._next[1].values()), default=None)

    def carry_over(self) -> Iterator[Finding]:
        """Compare each step, and give B the weights that A has after it."""
        matcher, (ours, theirs) = self._matcher, self._next
        for first, second in pair_parameters(matcher).pairs:
            arrays = matcher.a.value(first.leaf), matcher.b.value(second.leaf)
            if second.leaf in theirs and (layout := layouts.exact(*arrays)):
                yield from self._steps(first, second, layout)
        for leaf in theirs.values():
            if leaf not in matcher.b.pinned and not self._is_held_by_a(leaf, ours):
                message = "an optimiser changed it, and A holds it in another form: record one pass"
                yield Finding(UNDECIDED, message, (None, leaf))

    def _is_held_by_a(self, leaf: Symbol, ours: dict[Symbol, Symbol]) -> bool:
        a, b = self._matcher.a.program.links, self._matcher.b.program.links
        return any(a[x].stored == b[leaf].stored for x in ours.values())

    def _steps(self, first: Use, second: Use, layout: Layout) -> Iterator[Finding]:
        matcher, (ours, theirs) = self._matcher, self._next
        a, b, apart = first.leaf, second.leaf, roundoff(first.leaf.dtype, second.leaf.dtype)[0]
        while b in theirs:
            grads = [model.node(x).grad for model, x in ((matcher.a, a), (matcher.b, b))]
            if grads[0] and grads[1]:
                loaded = matcher.a.side.load(grads[0]), matcher.b.side.load(grads[1])
                apart = max(apart, distance(layout(loaded[0]), loaded[1]))
            before = layout(matcher.a.stored(a)), matcher.b.stored(b)
            a, b = ours.get(a, a), theirs[b]
            now = layout(matcher.a.stored(a)), matcher.b.stored(b)
            steps = [
                x.astype(np.float64) - y.astype(np.float64)
                for x, y in zip(now, before, strict=True)
            ]
            self.compared += 1
            matcher.take(b, a, layout)
            if how := other_step(now, steps, apart):
                yield Finding("weights", f"{first.role} {how}", (first.call, second.call))


def _successors(model: Model) -> dict[Symbol, Symbol]:
    versions: dict[str, list[Symbol]] = {}
    for symbol in model.order:
        if model.kind(symbol) == PARAMETER and model.node(symbol).name:
            versions.setdefault(model.node(symbol).name, []).append(symbol)
    pairs = (pair for symbols in versions.values() for pair in pairwise(symbols))
    return {old: new for old, new in pairs if old.info == new.info}
