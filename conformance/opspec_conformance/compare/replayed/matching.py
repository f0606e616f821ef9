"""Pair the values of two graphs, however each fuses, splits or orders its work.

B goes on from A's value wherever the two match, so that no difference in rounding grows.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Container
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from opspec.graph.behaviour import is_float_cast
from opspec.graph.symbols import Symbol, in_order
from opspec.spec.dtypes import Array
from opspec.trace.calls import INPUT, OPAQUE
from opspec.trace.writer import Spool
from opspec_conformance.compare.replayed import layouts
from opspec_conformance.compare.replayed.closeness import (
    fingerprint,
    fingerprint_distances,
    gaps,
    is_uniform,
    rms,
    sample,
)
from opspec_conformance.compare.replayed.layouts import Layout
from opspec_conformance.compare.replayed.model import (
    PRODUCT_STEP,
    Model,
    NoValue,
    is_floating,
    is_view,
    operands,
    size,
    step,
    users,
)
from opspec_conformance.compare.replayed.slack import Slack, rounded_tensors
from opspec_conformance.compare.replayed.stretch import Part, Stretch

# Fingerprints this close are worth a look: as the same value, and as one with rounded constants.
_SAME, _NEAR = 1e-8, 0.05
_MOST_SAME, _MOST_NEAR = 8, 6
# Over a longer stretch, the noise of rounded weights would hide a mistake.
LONGEST_WITH_SLACK = 10 * PRODUCT_STEP
_AFFINE = ("batch_norm", "mul", "div", "add", "broadcast_add", "sub")


@dataclass(frozen=True)
class Match:
    """The value of A that one of B is."""

    a: Symbol
    layout: Layout
    # What stored roundings left between them.
    gap: float = 0.0
    # Whether they differ, and B goes on from A's so that later mistakes show.
    forced: bool = False
    # Other values of A that are the same.
    twins: tuple[Symbol, ...] = ()


class Matcher:
    def __init__(self, a: Model, b: Model, ends: tuple[list[Symbol], list[Symbol]]) -> None:
        """Only what leads to `ends` is matched."""
        self.a, self.b, self.slack = a, b, Slack()
        self.matches: dict[Symbol, Match] = {}
        self.of_a: dict[Symbol, Symbol] = {}
        self._order = b.in_order(in_order(ends[1]))
        # How often a value was near one of A, and no rounding explained it.
        self.misses = 0
        self._tried: set[Symbol] = set()
        self._by_size: dict[int, list[Symbol]] = defaultdict(list)
        self._fingerprints: dict[int, Array] = {}
        # Calls of one op on the same values get one number, and need no replay.
        self._numbers: dict[Any, int] = {}
        self._number: dict[Symbol | None, int] = {None: -1}
        self._numbered: dict[int, list[Symbol]] = defaultdict(list)
        # Values of B that are near one of A with nothing that could have been rounded.
        self._doubts: dict[Symbol, Symbol] = {}
        for symbol in a.in_order(in_order(ends[0])):
            number = self._numbering(a, symbol)
            if symbol in a.varying and not is_view(symbol):
                self._numbered[number].append(symbol)
                self._by_size[size(symbol)].append(symbol)

    def _numbering(self, model: Model, symbol: Symbol) -> int:
        if symbol.op and (is_float_cast(symbol) or symbol.op.name == "detach"):
            self._number[symbol] = self._number[operands(symbol)[0]]
            return self._number[symbol]
        key: Any = model.program.links[symbol].stored.id
        if symbol.op:
            numbers = [self._number[x] for x in symbol.inputs]
            name = symbol.op.name, model.program.links[symbol].output, is_floating(symbol)
            attrs = repr(sorted(symbol.attrs.items()))
            key = name, attrs, tuple(sorted(numbers) if symbol.op.commutes else numbers)
        elif size(symbol) == 1:
            key = repr(model.value(symbol).item())
        elif symbol in model.rounded_to:
            key = Spool.identify(model.held(symbol)).id
        self._number[symbol] = self._numbers.setdefault((key, symbol.shape), len(self._numbers))
        return self._number[symbol]

    def are_the_same(self, a: Symbol, b: Symbol) -> bool:
        """Whether both are the same steps on the same values."""
        return self._number.get(a, -2) == self._number.get(b)

    def advance(self, reach: float = math.inf, until: float = math.inf) -> None:
        """Match B's values in order: those within `reach` of a match, up to a position."""
        depth: dict[Symbol, float] = {}
        for symbol in self._order:
            if self.b.position[symbol] > until:
                return
            if symbol in self.b.pinned:
                continue
            self._numbering(self.b, symbol)
            if symbol not in self.b.varying:
                continue
            depth[symbol] = step(symbol) + max(
                (depth.get(x, 0) for x in operands(symbol)), default=0
            )
            if depth[symbol] <= reach and symbol not in self._tried and not is_view(symbol):
                self._tried.add(symbol)
                if match := self._match(symbol):
                    self.accept(symbol, match)
                    del depth[symbol]

    def _match(self, b: Symbol) -> Match | None:
        if same := self._numbered.get(self._number[b]):
            fresh = next((a for a in same if a not in self.of_a), same[0])
            return Match(fresh, Layout.plain(b.shape), twins=(fresh, *same[:_MOST_SAME]))
        try:
            return self.find(b, self.b.value(b), self.b.value)
        except NoValue:
            return None

    def accept(self, b: Symbol, match: Match) -> None:
        self.retry_after(b)
        self.matches[b] = match
        for a in (match.a, *match.twins):
            self.of_a.setdefault(a, b)
        self.take(b, match.a, match.layout)

    def take(self, b: Symbol, a: Symbol, layout: Layout) -> None:
        """Give a value of B that of A."""
        dtype = np.float64 if is_floating(b) else b.dtype
        self.b.pin(b, lambda: np.asarray(layout(self.a.value(a)), dtype))
        is_alike = layout.keeps_order and a.shape == layout.shape and a in self._number
        is_alike = is_alike and is_floating(a) == is_floating(b)
        unique = self._numbers.setdefault((a, b), len(self._numbers))
        self._number[b] = self._number[a] if is_alike else unique

    def retry_after(self, b: Symbol) -> None:
        for stale in self.b.forget_after(b):
            self._tried.discard(stale)
            self._doubts.pop(stale, None)

    def drop_lucky_masks(self, start: Symbol) -> None:
        """Behind a difference, a mask or an index of one value may have matched any such of A."""
        seen, pending = set[Symbol](), [start]
        while pending:
            for b in [x for x in self.b.consumers[pending.pop()] if x not in seen]:
                seen.add(b)
                if match := self.matches.get(b):
                    if match.forced or is_floating(b) or not is_uniform(self.b.value(b)):
                        continue
                    self.retry_after(b)
                    del self.matches[b], self.b.pinned[b]
                    self._tried.discard(b)
                    for a in (match.a, *match.twins):
                        if self.of_a.get(a) is b:
                            del self.of_a[a]
                pending.append(b)

    def stretch(
        self,
        a: Symbol,
        b: Symbol,
        layout: Layout,
        value: Callable[[Symbol], Array] | None = None,
        given: Container[Symbol] = (),
    ) -> Stretch:
        """`given` are taken as shared too."""
        return Stretch(
            Part(self.a, a, lambda x: x in self.of_a or x in given),
            Part(self.b, b, lambda x: x in self.matches or x in given, value),
            layout,
        )

    def behind(self, b: Symbol) -> Stretch:
        """The stretch that ends in a match."""
        match = self.matches[b]
        return Stretch(
            Part(self.a, match.a, lambda x: x in self.of_a and x is not match.a),
            Part(self.b, b, lambda x: x in self.matches and x is not b),
            match.layout,
        )

    def find(
        self,
        b: Symbol,
        array: Array,
        value: Callable[[Symbol], Array],
        given: Container[Symbol] = (),
        among: Collection[Symbol] | None = None,
        exactly: bool = False,
    ) -> Match | None:
        """The value of A that is `array`. `value` has those that B made it from."""
        candidates = self._by_size.get(array.size)
        if not candidates or (among is not None and all(size(a) != array.size for a in among)):
            return None
        distances = fingerprint_distances(self._known(array.size), fingerprint(array))
        close = np.flatnonzero(distances < _NEAR)
        ranked = [(candidates[n], distances[n]) for n in close[np.argsort(distances[close])]]
        ranked = ranked if among is None else [one for one in ranked if one[0] in among]
        same = self.a.in_order(a for a, distance in ranked if distance < _SAME)
        same.sort(key=self.of_a.__contains__)
        found = [(a, x) for a in same[:_MOST_SAME] if (x := self._exactly(a, b, array))]
        if found:
            found.sort(key=lambda one: (one[0] in self.of_a, self.a.kind(one[0]) != self.b.kind(b)))
            return Match(*found[0], twins=tuple(a for a, _ in found))
        if exactly or not is_floating(b):
            return None
        fresh = (a for a, _ in ranked if is_floating(a) and a not in self.of_a and a not in given)
        for a, layout, gap in self._near(list(islice(fresh, _MOST_NEAR)), array):
            if not self._allows(a, b, layout):
                continue
            if self._is_rounding(self.stretch(a, b, layout, value, given), not given):
                return self._with_fold(Match(a, layout, gap), b, value, given)
            self.misses += 1
            if OPAQUE in (self.a.kind(a), self.b.kind(b)):
                return Match(a, layout, gap, forced=True)
        return None

    def _known(self, count: int) -> Array:
        if count not in self._fingerprints:
            prints = [self._fingerprint(a) for a in self._by_size[count]]
            self._fingerprints[count] = np.array(prints)
        return self._fingerprints[count]

    def _fingerprint(self, a: Symbol) -> tuple[float, float]:
        try:
            return fingerprint(self.a.value(a))
        except NoValue:
            return math.nan, math.nan

    def _exactly(self, a: Symbol, b: Symbol, array: Array) -> Layout | None:
        layout = layouts.exact(self.a.value(a), array)
        return layout if layout and self._allows(a, b, layout) else None

    def _allows(self, a: Symbol, b: Symbol, layout: Layout) -> bool:
        """An input with its elements in another order is another input."""
        is_input = self.b.kind(b) == INPUT and a.shape == b.shape
        return not is_input or layout.keeps_order or layout.moves_channels(a.shape)

    def _near(self, symbols: list[Symbol], array: Array) -> list[tuple[Symbol, Layout, float]]:
        found = []
        for a in symbols:
            ours = self.a.value(a)
            layout, alike = layouts.closest(ours, array)
            if alike > 0.9 or alike == 0 or array.size < 8:
                found.append((a, layout, rms(gaps(sample(layout(ours)), sample(array)))))
        return sorted((one for one in found if one[2] < _NEAR), key=lambda one: one[2])[:2]

    def is_in_doubt(self, stretch: Stretch) -> bool:
        """Whether the two sides are already apart inside it, before anything stored is used."""
        inner = set(stretch.a.nodes) - {stretch.a.end}
        return any(self._doubts.get(x) in inner for x in stretch.b.nodes if x is not stretch.b.end)

    def _is_rounding(self, stretch: Stretch, remembers: bool) -> bool:
        if max(part.length for part in stretch.parts) > LONGEST_WITH_SLACK:
            return False
        has_noise = bool(rounded_tensors(stretch))
        if not (has_noise and self.is_in_doubt(stretch)) and self.slack.explains(stretch):
            return True
        if remembers and not has_noise and all(part.calls for part in stretch.parts):
            self._doubts[stretch.b.end] = stretch.a.end
        return False

    def _with_fold(
        self, match: Match, b: Symbol, value: Callable[[Symbol], Array], given: Container[Symbol]
    ) -> Match:
        """A folded norm that does almost nothing is within the noise, and must not be left over."""
        theirs = {self.b.kind(x) for x in users(self.b, b)}
        while len(following := list(users(self.a, match.a))) == 1:
            (user,) = following
            data = [x for x in operands(user) if x in self.a.varying]
            kind = self.a.kind(user)
            if (
                kind not in _AFFINE
                or kind in theirs
                or len(data) > 1
                or user.shape != match.a.shape
            ):
                break
            stretch = self.stretch(user, b, match.layout, value, given)
            if not rounded_tensors(stretch) or not self.slack.explains(stretch):
                break
            match = Match(user, match.layout, match.gap)
        return match
