"""Walk two aligned traces and find their real differences.

The argument is an induction. If two calls have the same attributes and weights, are each within
their bound, and take inputs that differ only by rounding, then so do their results.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from opspec.expected import is_gradient
from opspec.ops import OPS
from opspec.trace.calls import OUTPUT, Node
from opspec_conformance.compare.aligned.align import align
from opspec_conformance.compare.aligned.attributes import mismatches
from opspec_conformance.compare.aligned.backward import Backward
from opspec_conformance.compare.aligned.drift import TOO_WIDE, Drift
from opspec_conformance.compare.aligned.losses import other_losses
from opspec_conformance.compare.aligned.pair import Pair
from opspec_conformance.compare.aligned.weights import Weights
from opspec_conformance.compare.aligned.wiring import labelled, listed, routes_to, why_inputs_differ
from opspec_conformance.compare.audit import (
    Auditor,
    accepted_calls,
    accuracy_notes,
    coverage,
    kernel_fault,
    share_of,
)
from opspec_conformance.compare.results import CompareReport, Difference, Row
from opspec_conformance.compare.side import Side, is_weighted, keeps_state
from opspec_conformance.compare.values import explain
from opspec_conformance.reporting.text import counted

# How many calls a fused or reordered stretch may span before the two sides must agree again.
_REACH = 4
# A difference that fades is not one that was undone: it must start this far above the limit.
_PLAINLY = 100
# A result this far above the limit shows a difference that its input's norm hid.
_HIDDEN = 1000


def compare_traces(a: Side, b: Side, auditor: Auditor) -> CompareReport:
    return _Comparison(a, b, auditor).report()


class _Comparison:
    def __init__(self, a: Side, b: Side, auditor: Auditor) -> None:
        self.sides, self.auditor = (a, b), auditor
        self.outcomes = [auditor.audit(side) for side in self.sides]
        self.accepted = [
            use
            for one in zip(self.sides, self.outcomes, strict=True)
            for use in accepted_calls(*one)
        ]
        self.partners = align(a, b)
        self.rows: list[Row] = []
        self.pairs: dict[Node, Pair] = {}
        self._pair_at: dict[int, Pair] = {}
        self.faults: dict[int, list[Difference]] = {}
        self.spoiled: set[int] = set()  # rows whose result a kernel got wrong
        for first, second in self._in_order():
            self._add_row(first, second)

        self.drift, self.weights = Drift(), Weights()
        # The results that are known to differ only by rounding, and by how much.
        self.rounded: dict[tuple[str | None, str | None], float] = {}
        self.differences: list[Difference] = []
        self.notes: list[str] = []
        self.plain: list[Pair] = []
        self.apart_from: int | None = None
        self.by_rule = self.too_wide = 0
        for row in range(len(self.rows)):
            self._walk(row)

    def _in_order(self) -> Iterator[tuple[Node | None, Node | None]]:
        """A's calls, with those that only B has placed before B's next paired call."""
        a, b = ([*side.judged, *(c for c in side.steps if c.op == OUTPUT)] for side in self.sides)
        a, b = (sorted(c, key=side.position) for c, side in zip((a, b), self.sides, strict=True))
        waiting: dict[Node | None, list[Node]] = {}
        lone: list[Node] = []
        for call in b:
            if call in self.partners:
                waiting[call], lone = lone, []
            else:
                lone.append(call)
        for call in a:
            partner = self.partners.get(call)
            yield from ((None, other) for other in waiting.get(partner, []))
            yield call, partner
        yield from ((None, other) for other in lone)

    def _add_row(self, first: Node | None, second: Node | None) -> None:
        number = len(self.rows)
        row = Row(next(call.title for call in (first, second) if call), [], [])
        self.faults[number] = []
        for side, call, outcomes in zip(self.sides, (first, second), self.outcomes, strict=True):
            outcome = outcomes.get(call) if call else None
            row.layers.append(side.name(call) if call else None)
            row.shares.append(share_of(outcome))
            if call and outcome and outcome.is_bad:
                where = f"in {side.label} ({side.trace.summary.producer})"
                self.faults[number].append(kernel_fault(side, call, outcome, number, where))
                self.spoiled |= {number} if any(f.tensor == "y" for f in outcome.faults) else set()
        if first and second:
            self.pairs[first] = Pair(self.sides, first, second, number)
            self._pair_at[number] = self.pairs[first]
            row.difference = self.pairs[first].apart
        self.rows.append(row)

    def _walk(self, row: int) -> None:
        pair = self._pair_at.get(row)
        changes_values = pair is not None and self._examine(pair)
        self.differences += self.faults[row]
        if (changes_values or row in self.spoiled) and self.apart_from is None:
            self.apart_from = row

    def _examine(self, pair: Pair) -> bool:
        """Collect the pair's differences, and say whether they change its result."""
        watching = self.apart_from is None
        attributes = list(mismatches(pair))
        weights = dict(self.weights.differences(pair, self.drift.level))
        self.weights.remember(pair)
        same_call = not (attributes or weights or pair.row in self.spoiled)
        strays = self._stray_inputs(pair, same_call) if watching else []

        padding = [item for item in attributes if item.name == "padding"]
        if strays and self._undone(pair, strays, bool(padding or weights)):
            attributes = [item for item in attributes if item not in padding]
            weights, strays, fused = {}, [], True
        else:
            fused = bool(weights) and not strays and self._folded(pair)
            weights = {} if fused else weights
        if fused:
            name = self.sides[0].name(pair.a)
            outcome = "with the same result" if watching else "which could not be checked"
            self.notes.append(f"{name}: fused or arranged differently, {outcome}")

        unpadded = [name for name in strays if not (padding and self._pads_before(pair, name))]
        found = [why_inputs_differ(pair, name, self.partners) for name in unpadded[:1]]
        for item in attributes:
            difference = pair.difference(
                item.kind, item.message + self._pad_context(pair, item.name)
            )
            accepted = [cause for cause in item.causes if cause in self.auditor.accept]
            if item.changes and accepted:
                self.accepted.append((accepted[0], difference.layer))
            elif item.changes:
                found.append(difference)
            else:
                self.notes.append(f"{difference}, which changes nothing in this run")
        self.differences += [*found, *weights.values()]

        only_stored = pair.a.spec.state if pair.a.attrs.get("training") else ()
        changed = bool(strays or set(weights) - set(only_stored))
        changed |= any("y" in item.changes for item in attributes)
        if not watching or changed or fused or pair.row in self.spoiled:
            return changed
        # An accepted cause is no rounding, so it must not widen what rounding is said to explain.
        moved = "y" in self._accepted_tensors(pair) and pair.apart > self._limit(pair)
        return moved or self._accept(pair)

    def _accepted_tensors(self, pair: Pair) -> set[str]:
        ends = (all_.get(call) for all_, call in zip(self.outcomes, (pair.a, pair.b), strict=True))
        return {f.tensor for end in ends if end for f in end.findings if f.accepted}

    def _accept(self, pair: Pair) -> bool:
        """Take the results to differ by rounding, unless that made only one of them infinite."""
        if math.isinf(pair.apart):
            effect = explain(*pair.load(pair.a.outputs["y"], pair.b.outputs["y"]))
            self.differences.append(pair.difference("overflow", f"the result {effect}"))
        else:
            self.rounded[pair.a.outputs["y"].id, pair.b.outputs["y"].id] = pair.apart
            self.drift.add(pair.apart)
            self.plain.append(pair)
        return math.isinf(pair.apart)

    def _limit(self, pair: Pair) -> float:
        return self.drift.limit(*pair.dtypes)

    def _is_inherited(self, pair: Pair, name: str) -> bool:
        first, second = pair.flowing(name)
        # The ids say nothing of layout, so the tensors must still be as close as they were.
        known = self.rounded.get((first.id, second.id), 0.0)
        return pair.inputs_apart[name] <= 2 * known

    def _stray_inputs(self, pair: Pair, same_call: bool) -> list[str]:
        """The inputs that differ by more than rounding explains."""
        limit = self._limit(pair)
        fresh = [name for name in pair.inputs_apart if not self._is_inherited(pair, name)]
        strays = [name for name in fresh if pair.inputs_apart[name] > limit]
        if not strays and same_call and pair.apart > _HIDDEN * limit:
            strays = fresh
        if fresh and not strays:
            self.by_rule += limit <= TOO_WIDE
            self.too_wide += limit > TOO_WIDE
        return strays

    def _undone(self, pair: Pair, strays: list[str], compensated: bool) -> bool:
        """Whether inputs that plainly differ lead to the same values, as a fused pad does."""
        if any(pair.inputs_apart[name] < min(_PLAINLY * self._limit(pair), 0.1) for name in strays):
            return False
        if is_weighted(pair.a) or pair.a.attrs.get("training"):
            # The same weights can give the same result only by ignoring the difference.
            return compensated and pair.apart <= self._limit(pair)
        return pair.apart <= self._limit(pair) or self._rejoins(pair, _REACH)

    def _followers(self, pair: Pair) -> list[Pair]:
        below = self.sides[0].descendants(pair.a, self.partners, _REACH)
        return [self.pairs[call] for _, call in below if call in self.pairs]

    def _rejoins(self, pair: Pair, reach: int) -> bool:
        """Whether the two sides agree again on every path, before any weight is applied."""
        followers = self._followers(pair)
        return bool(followers) and all(
            max(later.inputs_apart.values()) <= self._limit(later)
            or (reach > 1 and not is_weighted(later.a) and self._rejoins(later, reach - 1))
            for later in followers
        )

    def _folded(self, pair: Pair) -> bool:
        """Whether weights differ because one side folded in what the other does next."""
        followers = self._followers(pair)
        next_calls = [
            child
            for side, call in zip(self.sides, (pair.a, pair.b), strict=True)
            for child in side.children[call]
        ]
        norm = any(keeps_state(c) and c not in self.partners for c in next_calls)
        after = max((max(later.inputs_apart.values()) for later in followers), default=2.0)
        if self.apart_from is not None:  # values can no longer show whether the fold is right
            return norm
        return after <= self._limit(pair) and (norm or pair.apart > _PLAINLY * self._limit(pair))

    def _pads_before(self, pair: Pair, name: str) -> list[str]:
        routes = routes_to(pair, name, self.partners)
        return [
            f"{side.label} first runs {labelled(route.unpaired[-1])}"
            for side, route in zip(self.sides, routes, strict=True)
            if route.unpaired and route.unpaired[-1].op == "pad"
        ]

    def _pad_context(self, pair: Pair, attribute: str) -> str:
        pads = self._pads_before(pair, pair.a.spec.activations[0]) if attribute == "padding" else []
        return "".join(f"; {text}" for text in pads)

    def report(self) -> CompareReport:
        checked, unchecked = [], []
        for side, outcomes in zip(self.sides, self.outcomes, strict=True):
            judged, missed = coverage(side, outcomes)
            checked.append(f"{side.label}: {judged}")
            if lone := [c for c in side.steps if c not in self.partners and c.op in OPS]:
                names = listed([side.name(call) for call in lone])
                missed.append(f"{counted(len(lone), 'call')} with no counterpart: {names}")
            unchecked += [f"{side.label}: {text}" for text in missed]
            self.notes += accuracy_notes(side, self.auditor)
        aligned = [pair for pair in self.pairs.values() if pair.a.op in OPS]
        checked.append(f"{counted(len(aligned), 'pair')} of calls aligned")
        if mixed := {pair.dtypes for pair in aligned if pair.dtypes[0] != pair.dtypes[1]}:
            types = ", ".join(" against ".join(dtypes) for dtypes in sorted(mixed))
            self.notes.append(f"the dtypes differ ({types}); each side has the bounds of its own")
        if aligned and np.isnan(self.sides[0].load(aligned[-1].a.outputs["y"])).any():
            unchecked.append("whatever NaN hides: the last result in A holds some")
        if self.by_rule:
            checked.append(
                f"{counted(self.by_rule, 'input')} from unpaired calls or code outside the spec "
                "compared by value, without a derived bound"
            )
        if self.too_wide:
            unchecked.append(
                f"{counted(self.too_wide, 'input')} from unpaired calls or code outside the spec, "
                "where rounding is large enough to hide a mistake"
            )
        if self.weights.updates:
            checked.append(
                f"{counted(self.weights.updates, 'update')} by an optimiser compared by value, "
                "without a derived bound"
            )
        same_gradients = False
        if self.apart_from is not None:
            name = self.rows[self.apart_from].name
            unchecked.append(f"the wiring after {name}, since the values are apart from there on")
        elif all(any(call.grad for call in side.calls) for side in self.sides):
            same_gradients = self._compare_gradients(checked, unchecked)
        if losses := other_losses(*self.sides):
            if same_gradients:  # such as a sum that is then divided by the batch size
                self.notes.append(f"the loss: {losses}, with the same gradients")
            else:
                last = len(self.rows) - 1
                self.differences.append(Difference("attribute", "the loss", losses, row=last))
        sides = [f"{side.label}: {side}" for side in self.sides]
        report = CompareReport(sides, self.rows, self.differences, checked, unchecked, self.notes)
        return report.accepting(self.auditor.accept, self.accepted)

    def _compare_gradients(self, checked: list[str], unchecked: list[str]) -> bool:
        """Whether they were seen to agree."""
        backward = Backward(self.plain, max(self.rounded.values(), default=0.0))
        found = backward.first_difference()
        # A faulty gradient kernel has been named already, and explains what lies upstream.
        explained = found and any(d.backward and d.row > found.row for d in self.differences)
        later = (pair for pair in self.plain if found and pair.row > found.row)
        if (
            found
            and not explained
            and any(any(map(is_gradient, self._accepted_tensors(p))) for p in later)
        ):
            unchecked.append(
                f"the gradients from {found.layer} back, which an accepted cause moves"
            )
        elif found and not explained:
            self.differences.append(found)
        for row, apart in backward.apart.items():
            self.rows[row] = replace(self.rows[row], gradient_difference=apart)
        checked.append(f"{counted(backward.compared, 'incoming gradient')} compared by value")
        if backward.too_wide:
            unchecked.append(
                f"{counted(backward.too_wide, 'incoming gradient')}, where rounding is large "
                "enough to hide a mistake"
            )
        return found is None and backward.compared > 0
