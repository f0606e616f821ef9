"""Find the shortest stretch that holds a difference, and go on behind it.

A pair of values ends such a stretch if B, given A's value there, matches A again further on.
"""

import itertools
import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace

from opspec.graph.symbols import Symbol, in_order
from opspec_conformance.compare.replayed import layouts
from opspec_conformance.compare.replayed.candidates import Windows, usual_layouts
from opspec_conformance.compare.replayed.describing import described
from opspec_conformance.compare.replayed.findings import UNDECIDED, Finding
from opspec_conformance.compare.replayed.goals import Goal, agreement
from opspec_conformance.compare.replayed.layouts import Layout
from opspec_conformance.compare.replayed.matching import Match, Matcher
from opspec_conformance.compare.replayed.model import (
    PRODUCT_STEP,
    Model,
    NoValue,
    is_view,
    operands,
    root,
    size,
)
from opspec_conformance.compare.replayed.naming import attributes_of, causes_of
from opspec_conformance.compare.replayed.stretch import Part, Stretch
from opspec_conformance.compare.replayed.trial import trial

# How far from the last matches a difference is looked for.
_REACHES = (2.5 * PRODUCT_STEP, 6 * PRODUCT_STEP, 15 * PRODUCT_STEP)
_MOST_TRIALS, _MOST_INNER = 400, 24


@dataclass
class Repairs:
    matcher: Matcher
    findings: list[Finding] = field(default_factory=list)
    # The goals behind which nothing could be compared, each with the last place that was.
    given_up: list[tuple[Goal, Symbol]] = field(default_factory=list)
    _known: dict[tuple[Symbol, Symbol], Layout] = field(default_factory=dict)
    _usual: set[object] = field(default_factory=set)

    def settle(self, goal: Goal) -> None:
        """Collect every difference that leads to a goal on which the sides disagree."""
        matcher, failed = self.matcher, set[tuple[Symbol, Symbol]]()
        reaches = list(_REACHES)
        while reaches:
            matcher.advance(reaches[0])
            lost = self._behind_other_selections()
            if goal.b.symbol in lost and self._has_a_shared_mask(set(lost.values())):
                break
            windows = Windows(matcher, goal, reaches[0])
            if goal.b.symbol in windows.theirs and agreement(matcher, goal):
                return
            known = ((*pair, x) for pair, x in list(self._known.items()) if pair in windows)
            pairs = itertools.chain(known, windows.candidates(failed, self._usual))
            candidates = (x for x in pairs if x[1] not in lost)
            for a, b, layout in itertools.islice(candidates, _MOST_TRIALS):
                later, ends = trial(matcher, a, b, layout, goal)
                # Another expert's mask may happen to have the count that was recorded.
                later = {x: match for x, match in later.items() if x not in lost}
                if later or ends:
                    self._usual.add(windows.pattern(a, b))
                    if self._go_on(a, b, layout, later) and ends:
                        return
                    reaches, failed = list(_REACHES), set()
                    break
                failed.add((a, b))
            else:
                del reaches[0]
        matcher.advance()
        if agreement(matcher, goal):
            return
        if selection := self._behind_other_selections().get(goal.b.symbol):
            message = (
                "without the differences before it, B would select another number of elements "
                "here, so the search ends: mend those and record B again"
            )
            if all(found.message != message for found in self.findings):
                self.findings.append(Finding(UNDECIDED, message, (None, selection)))
        else:
            self._give_up(goal)

    def _has_a_shared_mask(self, filters: set[Symbol]) -> bool:
        """Then nothing before that filter is left to find, and any pair would fit only by luck."""
        self.matcher.advance()
        return any(root(operands(x)[0]) in self.matcher.matches for x in filters)

    def _behind_other_selections(self) -> dict[Symbol, Symbol]:
        """The values of B that follow a filter whose count changed as B went on from A's values.

        Their shapes are the recorded ones, so they cannot be replayed. Each is given its filter.
        """
        model, lost = self.matcher.b, dict[Symbol, Symbol]()
        for x in model.order if self.findings else ():
            if x in model.pinned:
                continue
            if before := [lost[y] for y in operands(x) if y in lost]:
                lost[x] = before[0]
            elif model.kind(x) == "nonzero":
                try:
                    model.value(x)
                except NoValue:
                    lost[x] = x
        return lost

    def explain(self, goal: Goal) -> None:
        """For a goal that nothing else depends on, and that is one step from shared values."""
        stretch = self._whole(goal)
        self.findings += causes_of(stretch, self.matcher.slack) or [self._described(stretch)]

    def _go_on(self, a: Symbol, b: Symbol, layout: Layout, later: dict[Symbol, Match]) -> bool:
        """False if it went on from a nearer place instead."""
        matcher = self.matcher
        if (a, b) not in self._known:
            stretch = matcher.stretch(a, b, layout)
            ends = [match.a for match in later.values()], list(later)
            stretch.users = (
                _user(matcher.a, a, ends[0], matcher.of_a),
                _user(matcher.b, b, ends[1], matcher.matches),
            )
            found = causes_of(stretch, matcher.slack) or self._causes_further_back(stretch)
            if not found and self._go_on_inside(stretch):
                return False
            self._known[a, b] = layout
            self.findings += found or [self._described(stretch)]
        # A value that is shared has other users, which may be right to take it as it is.
        if root(b) not in matcher.matches and not is_view(b):
            matcher.accept(b, Match(a, layout, forced=True))
        for symbol, match in later.items():
            matcher.accept(symbol, replace(match, forced=b not in matcher.matches))
            matcher.drop_lucky_masks(symbol)
        return True

    def _go_on_inside(self, stretch: Stretch) -> bool:
        """Of two mistakes in a row, the first leads to no match. Its attributes may still show."""
        matcher = self.matcher
        pairs = itertools.product(*(enumerate(part.calls[:-1]) for part in stretch.parts))
        nearest = sorted(
            ((m + n, a, b) for (m, a), (n, b) in pairs if size(a) == size(b)), key=lambda x: x[0]
        )
        for _, a, b in nearest[:_MOST_INNER]:
            for layout in usual_layouts(a.shape, b.shape):
                if found := attributes_of(matcher.stretch(a, b, layout), matcher.slack):
                    self.findings += found
                    matcher.accept(b, Match(a, layout, forced=True))
                    return True
        return False

    def _give_up(self, goal: Goal) -> None:
        """No value makes B match again. The first calls that are alike may still show a cause."""
        matcher = self.matcher
        windows = Windows(matcher, goal, math.inf)
        ours, theirs = windows.ours, windows.theirs
        fresh = ([x for x in w if w[x] and not is_view(x)][:8] for w in (ours, theirs))
        for a, b in itertools.product(*fresh):
            if windows.are_alike(a, b) and abs(ours[a] - theirs[b]) < 1:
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
        if lost := self._selection(stretch):
            self.findings.append(lost)
            return
        found = causes_of(stretch, matcher.slack)
        self.findings += found or [self._described(stretch)]
        if not found and stretch.a.length > _REACHES[0]:
            self.given_up.append((goal, stretch.a.calls[0]))

    def _selection(self, stretch: Stretch) -> Finding | None:
        """A filter whose count is not the replay's, as an element lies within rounding of it."""
        for part in stretch.parts:
            try:
                part.result()
            except NoValue as error:
                message = (
                    f"rounding decides how many elements {part.model.label} selects here, so what "
                    "follows cannot be replayed: record both models in float32, or on other inputs"
                )
                place = error.args[0]
                return Finding(
                    UNDECIDED, message, (place, None) if part is stretch.a else (None, place)
                )
        return None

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


def _user(model: Model, value: Symbol, ends: Sequence[Symbol], shared: Container[Symbol]) -> Symbol:
    """The first call that takes a value on its way to one of `ends`, and does not agree already."""

    def is_behind(x: Symbol) -> bool:
        return model.position[x] <= model.position[value] or (x in shared and x not in ends)

    way = {x for x in in_order(ends, is_behind) if not is_behind(x)}
    while following := [x for x in model.consumers[value] if x in way]:
        value = following[0]
        if not is_view(value):
            break
    return value
