"""The pairs of values that may end a stretch with a difference, the nearest first."""

import itertools
from collections.abc import Container, Iterator

from opspec.graph.symbols import Symbol, in_order
from opspec_conformance.compare.replayed import layouts
from opspec_conformance.compare.replayed.closeness import are_equal
from opspec_conformance.compare.replayed.formulas import other_rotation
from opspec_conformance.compare.replayed.goals import Goal
from opspec_conformance.compare.replayed.layouts import Layout, Shape
from opspec_conformance.compare.replayed.matching import Match, Matcher
from opspec_conformance.compare.replayed.model import (
    Model,
    NoValue,
    is_floating,
    is_view,
    operands,
    root,
    size,
    step,
)
from opspec_conformance.compare.replayed.trial import TRIAL_REACH

_CORRELATED, _PLAINLY_CORRELATED = 0.5, 0.95

Candidate = tuple[Symbol, Symbol, Layout]


class Windows:
    """On each side, the values that lead to a goal and are within reach of shared ones."""

    def __init__(self, matcher: Matcher, goal: Goal, reach: float) -> None:
        self._matcher, self._goal = matcher, goal
        self.ours = _window(matcher.a, goal.a.symbol, matcher.of_a, reach)
        self.theirs = _window(matcher.b, goal.b.symbol, matcher.matches, reach)

    def __contains__(self, pair: tuple[Symbol, Symbol]) -> bool:
        return pair[0] in self.ours and pair[1] in self.theirs

    def pattern(self, a: Symbol, b: Symbol) -> object:
        """Equal for one mistake as it recurs, in each layer or time step."""
        nodes = self._matcher.a.node(a), self._matcher.b.node(b)
        return round(self.ours.get(a, 0) + self.theirs.get(b, 0)), *(
            (x.op, x.source) for x in nodes
        )

    def are_alike(self, a: Symbol, b: Symbol) -> bool:
        same_kind = self._matcher.a.kind(a) == self._matcher.b.kind(b) and not is_view(a)
        return same_kind and a.ndim == b.ndim and a.attrs.get("layout") == b.attrs.get("layout")

    def candidates(
        self, failed: Container[tuple[Symbol, Symbol]], usual: Container[object]
    ) -> Iterator[Candidate]:
        """`usual` has the patterns of earlier differences."""
        yield from self._rotated()
        pairs = [(a, b) for b in self.theirs for a in self.ours if self._may_pair(a, b)]

        def rank(pair: tuple[Symbol, Symbol]) -> tuple[bool, float, bool]:
            a, b = pair
            is_other_op = self._matcher.a.kind(a) != self._matcher.b.kind(b)
            return self.pattern(a, b) not in usual, self.ours[a] + self.theirs[b], is_other_op

        for a, b in sorted((pair for pair in pairs if pair not in failed), key=rank):
            try:
                found = list(self._layouts(a, b))
            except NoValue:
                continue
            yield from ((a, b, layout) for layout in found)

    def _may_pair(self, a: Symbol, b: Symbol) -> bool:
        # A mask may be given as numbers to one model, and as booleans to the other.
        is_same_kind = is_floating(a) == is_floating(b) or not (root(a).op or root(b).op)
        return is_same_kind and (size(a) == size(b) or self.are_alike(a, b))

    def _rotated(self) -> Iterator[Candidate]:
        """The attention behind another rotary convention, each of whose steps differs by itself."""
        matcher = self._matcher
        wide = Windows(matcher, self._goal, TRIAL_REACH)
        ours, theirs = (
            [x for x in window if window[x] and model.kind(x) in ("attention", "matmul")][:4]
            for model, window in ((matcher.a, wide.ours), (matcher.b, wide.theirs))
        )
        for a, b in itertools.product(ours, theirs):
            for layout in layouts.fitting(a.shape, b.shape)[:2] if size(a) == size(b) else ():
                stretch = matcher.stretch(a, b, layout)
                if any(matcher.slack.explains(stretch, x.edits) for x in other_rotation(stretch)):
                    yield a, b, layout

    def _layouts(self, a: Symbol, b: Symbol) -> Iterator[Layout]:
        ours, theirs = self._matcher.a.value(a), self._matcher.b.value(b)
        if ours.size != theirs.size:
            yield Layout.plain(ours.shape)
            return
        closest, alike = layouts.closest(ours, theirs)
        options = [closest] * (alike > _CORRELATED)
        is_same = are_equal(closest(ours), theirs)
        if sorted(a.shape) == sorted(b.shape) if is_same else alike < _PLAINLY_CORRELATED:
            # The steps that follow may not mind a wrong order, so the usual ones come first.
            options[:0] = usual_layouts(ours.shape, theirs.shape)
        for layout in {(x.split, x.axes): x for x in options}.values():
            if not are_equal(layout(ours), theirs):
                yield layout


def usual_layouts(a: Shape, b: Shape) -> list[Layout]:
    fitting = layouts.fitting(a, b)[:3]
    return [x for x in fitting if x.keeps_order or x.moves_channels(a)] or fitting


def _window(
    model: Model, end: Symbol, shared: dict[Symbol, Symbol] | dict[Symbol, Match], reach: float
) -> dict[Symbol, float]:
    """Each value with its distance."""
    depth: dict[Symbol, float] = {}
    for x in model.in_order(in_order([end], shared.__contains__)):
        if x in model.varying:
            before = max((depth.get(y, 0.0) for y in operands(x)), default=0.0)
            depth[x] = 0.0 if x in shared else before + step(x)
    used = {y for x in depth if not is_view(x) for y in x.inputs} | {end}
    return {x: d for x, d in depth.items() if d <= reach and (x in used or not is_view(x))}
