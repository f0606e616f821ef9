"""The report's rows: each call, with the other side's that has the same value."""

from collections.abc import Mapping, Sequence

from opspec.graph.symbols import Symbol
from opspec.trace.calls import OUTPUT, Link, Node, Stored
from opspec_conformance.compare.audit import share_of
from opspec_conformance.compare.replayed import layouts
from opspec_conformance.compare.replayed.closeness import sample
from opspec_conformance.compare.replayed.goals import Goal
from opspec_conformance.compare.replayed.layouts import Layout
from opspec_conformance.compare.replayed.matching import Matcher
from opspec_conformance.compare.results import Row
from opspec_conformance.compare.values import distance
from opspec_conformance.engine.outcome import Outcome

# A plotted distance needs no more elements than this.
_SAMPLE = 1 << 16


class Table:
    def __init__(
        self,
        matcher: Matcher,
        outcomes: Sequence[Mapping[Node, Outcome]],
        outputs: Sequence[tuple[Goal, Layout | None]],
    ) -> None:
        self._matcher, self._outcomes = matcher, outcomes
        self.rows: list[Row] = []
        self.numbers: dict[Node, int] = {}
        a, b = matcher.a, matcher.b
        partners: dict[Node, tuple[Node, Layout]] = {}
        for symbol, match in matcher.matches.items():
            ours, theirs = a.program.links[match.a], b.program.links[symbol]
            if ours.node.is_call and theirs.node.is_call and ours.output == theirs.output == "y":
                partners.setdefault(ours.node, (theirs.node, match.layout))
        taken, waiting, lone = {x for x, _ in partners.values()}, dict[Node, list[Node]](), []
        for node in b.side.judged:
            lone.append(node)
            if node in taken:
                waiting[node], lone = lone[:-1], []
        for node in a.side.judged:
            partner, layout = partners.get(node, (None, None))
            for other in waiting[partner] if partner else ():
                self._add(None, other, None)
            self._add(node, partner, layout)
        for other in lone:
            self._add(None, other, None)
        for goal, layout in outputs:
            layout = layout or layouts.fitting(goal.a.symbol.shape, goal.b.symbol.shape)[0]
            self._add(goal.a.node, goal.b.node, layout)
            self.rows[-1].layers = [goal.a.title, goal.b.title]

    def _add(self, first: Node | None, second: Node | None, layout: Layout | None) -> None:
        row = Row(next(node.title for node in (first, second) if node), [], [])
        models = self._matcher.a, self._matcher.b
        for model, node, outcomes in zip(models, (first, second), self._outcomes, strict=True):
            row.layers.append(model.side.name(node) if node else None)
            row.shares.append(share_of(outcomes.get(node)) if node else None)
            if node:
                self.numbers[node] = len(self.rows)
        if first and second and layout:
            count = None if first.op == OUTPUT else _SAMPLE
            row.difference = self._apart(first.outputs["y"], second.outputs["y"], layout, count)
            if first.grad and second.grad:
                row.gradient_difference = self._apart(first.grad, second.grad, layout, count)
        self.rows.append(row)

    def _apart(self, first: Stored, second: Stored, layout: Layout, count: int | None) -> float:
        if first == second and layout.keeps_order:
            return 0.0
        a, b = self._matcher.a.side, self._matcher.b.side
        if count and layout.keeps_order and first.id in a.samples and second.id in b.samples:
            return distance(a.samples[first.id], b.samples[second.id])
        ours, theirs = a.load(first), b.load(second)
        if ours.size != theirs.size or layout.shape != theirs.shape:
            return float("inf")
        count = count or ours.size
        return distance(sample(layout(ours), count), sample(theirs, count))

    def of_symbol(self, side: int, symbol: Symbol) -> int:
        """The row of the first call that makes or takes a value."""
        model = (self._matcher.a, self._matcher.b)[side]
        nodes = model.side.trace.nodes[model.side.position(model.node(symbol)) :]
        calls = (
            node for node in nodes if node in self.numbers and Link(node) in model.program.symbols
        )
        return self.numbers.get(next(calls, nodes[0]), len(self.rows) - 1)
