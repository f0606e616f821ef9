"""Find the shortest stretch that holds a difference, and go on behind it.

A pair of values ends such a stretch if B, given A's value there, matches A again further on.
"""

import itertools
import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from opspec.graph.symbols import Symbol, in_order
from opspec.spec.dtypes import Array
from opspec_conformance.compare.replayed import layouts
from opspec_conformance.compare.replayed.closeness import are_equal, is_uniform
from opspec_conformance.compare.replayed.describing import described
from opspec_conformance.compare.replayed.findings import Finding
from opspec_conformance.compare.replayed.formulas import other_rotation
from opspec_conformance.compare.replayed.goals import Goal, agreement, is_usual
from opspec_conformance.compare.replayed.layouts import Layout
from opspec_conformance.compare.replayed.matching import Match, Matcher
from opspec_conformance.compare.replayed.model import (
    PRODUCT_STEP,
    Model,
    NoValue,
    is_floating,
    is_view,
    operands,
    root,
    run,
    size,
    step,
)
from opspec_conformance.compare.replayed.naming import causes_of
from opspec_conformance.compare.replayed.stretch import Part, Stretch

# How far from the last matches a difference is looked for, and how far a trial follows B.
_REACHES = (2.5 * PRODUCT_STEP, 6 * PRODUCT_STEP, 15 * PRODUCT_STEP)
_TRIAL_REACH = 4 * PRODUCT_STEP
_AFTER_WEIGHTS, _MOST_TRIALS = 8, 400
_CORRELATED, _PLAINLY_CORRELATED = 0.5, 0.95

Candidate = tuple[Symbol, Symbol, Layout]


@dataclass
class Repairs:
    matcher: Matcher
    findings: list[Finding] = field(default_factory=list)
    # The goals behind which nothing could be compared, each with the last place that was.
    given_up: list[tuple[Goal, Symbol]] = field(default_factory=list)
    # The calls that have ended a stretch, as a mistake recurs in each layer or time step.
    _usual: set[object] = field(default_factory=set)
    _known: dict[tuple[Symbol, Symbol], Layout] = field(default_factory=dict)

    def settle(self, goal: Goal) -> None:
        """Collect every difference that leads to a goal on which the sides disagree."""
        matcher, failed = self.matcher, set[tuple[Symbol, Symbol]]()
        reaches = list(_REACHES)
        while reaches:
            matcher.advance(reaches[0])
            windows = self._windows(goal, reaches[0])
            if goal.b.symbol in windows[1] and agreement(matcher, goal):
                return
            candidates = itertools.chain(self._rotated(goal), self._candidates(*windows, failed))
            for a, b, layout in itertools.islice(candidates, _MOST_TRIALS):
                later, ends = self._trial(a, b, layout, goal)
                if later or ends:
                    self._usual.add(
                        self._pattern(a, b, windows[0].get(a, 0) + windows[1].get(b, 0))
                    )
                    self._go_on(a, b, layout, later)
                    if ends:
                        return
                    reaches, failed = list(_REACHES), set()
                    break
                failed.add((a, b))
            else:
                del reaches[0]
        matcher.advance()
        if not agreement(matcher, goal):
            self._give_up(goal)

    def explain(self, goal: Goal) -> None:
        """For a goal that nothing else depends on, and that is one step from shared values."""
        stretch = self._whole(goal)
        self.findings += causes_of(stretch, self.matcher.slack) or [self._described(stretch)]

    def _windows(self, goal: Goal, reach: float) -> tuple[dict[Symbol, float], dict[Symbol, float]]:
        matcher = self.matcher
        return (
            _window(matcher.a, goal.a.symbol, matcher.of_a, reach),
            _window(matcher.b, goal.b.symbol, matcher.matches, reach),
        )

    def _rotated(self, goal: Goal) -> Iterator[Candidate]:
        """The attention behind another rotary convention, each of whose steps differs by itself."""
        matcher = self.matcher
        ours, theirs = (
            [x for x in window if window[x] and model.kind(x) in ("attention", "matmul")][:4]
            for model, window in zip(
                (matcher.a, matcher.b), self._windows(goal, _TRIAL_REACH), strict=True
            )
        )
        for a, b in itertools.product(ours, theirs):
            for layout in layouts.fitting(a.shape, b.shape)[:2] if size(a) == size(b) else ():
                stretch = matcher.stretch(a, b, layout)
                if any(matcher.slack.explains(stretch, x.edits) for x in other_rotation(stretch)):
                    yield a, b, layout

    def _candidates(
        self,
        ours: dict[Symbol, float],
        theirs: dict[Symbol, float],
        failed: set[tuple[Symbol, Symbol]],
    ) -> Iterator[Candidate]:
        matcher = self.matcher
        for (a, b), layout in self._known.items():
            if a in ours and b in theirs:
                yield a, b, layout
        pairs = [
            (a, b)
            for b in theirs
            for a in ours
            if (size(a) == size(b) or self._are_alike(a, b)) and (a, b) not in failed
        ]

        def rank(pair: tuple[Symbol, Symbol]) -> tuple[bool, float, bool]:
            a, b = pair
            is_unusual = self._pattern(a, b, ours[a] + theirs[b]) not in self._usual
            return is_unusual, ours[a] + theirs[b], matcher.a.kind(a) != matcher.b.kind(b)

        for a, b in sorted(pairs, key=rank):
            try:
                found = list(self._layouts(a, b))
            except NoValue:
                continue
            yield from ((a, b, layout) for layout in found)

    def _pattern(self, a: Symbol, b: Symbol, depth: float) -> object:
        nodes = self.matcher.a.node(a), self.matcher.b.node(b)
        return round(depth), *((node.op, node.source) for node in nodes)

    def _are_alike(self, a: Symbol, b: Symbol) -> bool:
        same_kind = self.matcher.a.kind(a) == self.matcher.b.kind(b) and not is_view(a)
        return same_kind and a.ndim == b.ndim and a.attrs.get("layout") == b.attrs.get("layout")

    def _layouts(self, a: Symbol, b: Symbol) -> Iterator[Layout]:
        ours, theirs = self.matcher.a.value(a), self.matcher.b.value(b)
        if ours.size != theirs.size:
            yield Layout.plain(ours.shape)
            return
        closest, alike = layouts.closest(ours, theirs)
        options = [closest] * (alike > _CORRELATED)
        is_same = are_equal(closest(ours), theirs)
        if is_same or alike < _PLAINLY_CORRELATED:
            # The steps that follow may not mind a wrong order, so the usual ones come first.
            usual = layouts.fitting(ours.shape, theirs.shape)[:3]
            usual = [x for x in usual if x.keeps_order or x.moves_channels(a.shape)] or usual
            options = usual * (not is_same or sorted(a.shape) == sorted(b.shape)) + options
        for layout in {(x.split, x.axes): x for x in options}.values():
            if not are_equal(layout(ours), theirs):
                yield layout

    def _trial(
        self, a: Symbol, b: Symbol, layout: Layout, goal: Goal
    ) -> tuple[dict[Symbol, Match], bool]:
        """The next matches if `b` were `a`, and whether the goal is then met without any."""
        matcher, model = self.matcher, self.matcher.b
        given = np.asarray(layout(matcher.a.value(a)), np.float64 if is_floating(b) else b.dtype)
        values, depth, later = {b: given}, {b: 0.0}, dict[Symbol, Match]()
        stopped: set[Symbol] = set()
        after_a = set(_following(matcher.a, a, matcher.of_a, 2 * _TRIAL_REACH))

        def value(symbol: Symbol) -> Array:
            return values[symbol] if symbol in values else model.value(symbol)

        for x in _following(model, b, matcher.matches, _TRIAL_REACH):
            reached = [depth[y] for y in operands(x) if y in depth]
            if not reached or not stopped.isdisjoint(x.inputs):
                stopped.add(x)
                continue
            depth[x] = max(reached) + step(x)
            try:
                values[x] = run(x, [y and value(y) for y in x.inputs])
                match = None if is_view(x) else matcher.find(x, values[x], value, (a, b), after_a)
            except NoValue:
                stopped.add(x)
                continue
            # Not A's value at `a` once more, nor one that would match whatever went in.
            is_news = match and not (values[x].size > 1 and is_uniform(values[x]))
            if (
                match
                and is_news
                and not (values[x].size == given.size and layouts.exact(given, values[x]))
            ):
                later[x] = match
                stopped.add(x)
        end = goal.b.symbol
        return later, not later and end in values and self._meets(goal, values[end])

    def _meets(self, goal: Goal, array: Array) -> bool:
        try:
            layout = layouts.exact(self.matcher.a.value(goal.a.symbol), array)
        except NoValue:
            return False
        return layout is not None and is_usual(self.matcher, layout, goal)

    def _go_on(self, a: Symbol, b: Symbol, layout: Layout, later: dict[Symbol, Match]) -> None:
        matcher = self.matcher
        if (a, b) not in self._known:
            self._known[a, b] = layout
            stretch = matcher.stretch(a, b, layout)
            ends = [match.a for match in later.values()], list(later)
            stretch.users = _user(matcher.a, a, ends[0]), _user(matcher.b, b, ends[1])
            found = causes_of(stretch, matcher.slack) or self._causes_further_back(stretch)
            self.findings += found or [self._described(stretch)]
        # A value that is shared has other users, which may be right to take it as it is.
        if root(b) not in matcher.matches and not is_view(b):
            matcher.retry_after(b)
            matcher.accept(b, Match(a, layout, forced=True))
        for symbol, match in later.items():
            matcher.retry_after(symbol)
            matcher.accept(symbol, replace(match, forced=b not in matcher.matches))

    def _give_up(self, goal: Goal) -> None:
        """No value makes B match again. The first calls that are alike may still show a cause."""
        matcher = self.matcher
        ours, theirs = self._windows(goal, math.inf)
        fresh = ([x for x in w if w[x] and not is_view(x)][:8] for w in (ours, theirs))
        for a, b in itertools.product(*fresh):
            if self._are_alike(a, b) and abs(ours[a] - theirs[b]) < 1:
                stretch = matcher.stretch(a, b, Layout.plain(b.shape))
                if size(a) != size(b) and (found := causes_of(stretch, matcher.slack)):
                    self.findings += found
                    self.given_up.append((goal, a))
                    return
        stretch = self._whole(goal)
        starts = [matcher.matches[x] for x in stretch.b.starts]
        if any(x.layout.shape != y.shape for x, y in zip(starts, stretch.b.starts, strict=True)):
            # A difference changed a shape, which B's later steps do not expect.
            self.given_up.append((goal, stretch.a.starts[-1]))
            return
        found = causes_of(stretch, matcher.slack)
        self.findings += found or [self._described(stretch)]
        if not found and stretch.a.length > _REACHES[0]:
            self.given_up.append((goal, stretch.a.calls[0]))

    def _causes_further_back(self, stretch: Stretch) -> list[Finding]:
        """One side may pass through the other's result, and then go on to another convention."""
        matcher, starts = self.matcher, stretch.b.starts
        if all(part.calls for part in stretch.parts) or len(starts) != 1 or not starts[0].op:
            return []
        match = matcher.matches[starts[0]]
        if match.forced or match.a not in stretch.a.starts:
            return []
        a, b = matcher.a, matcher.b
        wider = Stretch(
            Part(a, stretch.a.end, lambda x: x in matcher.of_a and x is not match.a),
            Part(b, stretch.b.end, lambda x: x in matcher.matches and x is not starts[0]),
            stretch.layout,
        )
        return causes_of(wider, matcher.slack)

    def _described(self, stretch: Stretch) -> Finding:
        return described(stretch, [self.matcher.matches[x].a for x in stretch.b.starts])

    def _whole(self, goal: Goal) -> Stretch:
        a, b = goal.a.symbol, goal.b.symbol
        return self.matcher.stretch(a, b, layouts.fitting(a.shape, b.shape)[0])


def _window(
    model: Model, end: Symbol, shared: dict[Symbol, Symbol] | dict[Symbol, Match], reach: float
) -> dict[Symbol, float]:
    """The values that lead to `end` and are within reach of shared ones, with that distance."""
    depth: dict[Symbol, float] = {}
    for x in model.in_order(in_order([end], shared.__contains__)):
        if x in model.varying:
            before = max((depth.get(y, 0.0) for y in operands(x)), default=0.0)
            depth[x] = 0.0 if x in shared else before + step(x)
    used = {y for x in depth if not is_view(x) for y in x.inputs} | {end}
    return {x: d for x, d in depth.items() if d <= reach and (x in used or not is_view(x))}


def _following(
    model: Model, start: Symbol, shared: Container[Symbol], reach: float
) -> list[Symbol]:
    """What is computed from a value within reach on every path, in order."""
    depth, found = {start: 0.0}, []
    last = max(map(model.position.__getitem__, model.consumers[start]), default=0)
    for position in range(model.position[start] + 1, len(model.order)):
        if position > last:
            break
        x = model.order[position]
        before = [depth[y] for y in operands(x) if y in depth]
        if before and x not in shared:
            depth[x] = max(before) + step(x)
            if step(x) >= PRODUCT_STEP and not model.varying.issuperset(operands(x)[:2]):
                # A product with weights has its like on the other side, if a few steps on.
                depth[x] = max(depth[x], reach - _AFTER_WEIGHTS * reach / _TRIAL_REACH)
            if depth[x] <= reach:
                found.append(x)
                last = max([last, *map(model.position.__getitem__, model.consumers[x])])
    return found


def _user(model: Model, value: Symbol, ends: Sequence[Symbol]) -> Symbol:
    """The first call that takes a value on its way to one of `ends`."""
    start = model.position[value]
    way = set(in_order(ends, lambda x: model.position[x] <= start))
    while following := [x for x in model.consumers[value] if x in way]:
        value = following[0]
        if not is_view(value):
            break
    return value
