"""Which causes the cases of one op prove, when all of them are heard."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import numpy as np

from opspec.expected import is_gradient
from opspec.spec.call import Call
from opspec.spec.dtypes import FORMATS, name_of, widen
from opspec_conformance.causes.catalogue import theories_of
from opspec_conformance.causes.cause import Cause
from opspec_conformance.causes.theory import Theory
from opspec_conformance.engine.causes import PROOF_BITS, Relation, Trial, spoils
from opspec_conformance.engine.judge import Results
from opspec_conformance.engine.outcome import Outcome

T = TypeVar("T")

SMALL = 5000  # elements in a call's largest tensor, up to which its results are kept
# Every theory is tried on a few cases of each symptom, and then again on those left unexplained.
_SWEPT, _SWEEPS = 8, 4
_MOST_SMALL = 500
_MOST_LARGE, _LARGE_ELEMENTS = 4, 2_000_000  # for each symptom
_MOST_LIKE, _MOST_UNLIKE = 24, 36  # passing cases that a cause is held against


@dataclass(eq=False)
class Witness:
    """A case and what came of it. Its tensors are fetched only if they are wanted."""

    id: str
    outcome: Outcome
    call: Callable[[], Call]
    results: Callable[[], Results | None]  # None if the failure does not repeat
    # What selects a code path: dtype, attributes, sizes, strides and mode.
    form: dict[str, str] = field(default_factory=dict)
    filling: str = ""  # equal for cases whose values are of one kind
    ordinary: bool = True  # whether those are everyday values
    size: int = 0
    accuracy: Sequence[str] = ()

    @cached_property
    def trial(self) -> Trial | None:
        results = self.results()
        return (results and Trial(self.call(), results, self.outcome.faults, self.accuracy)) or None

    @property
    def wrong(self) -> list[str]:
        return [fault.tensor for fault in self.outcome.faults]

    @property
    def backward(self) -> bool:
        return is_gradient(self.wrong[0])


@dataclass(eq=False)
class Hearing:
    """What the examined cases say of one cause."""

    cause: Cause
    variants: list[Theory]
    fits: dict[Witness, tuple[Theory, float]] = field(default_factory=dict)
    refuting: list[Witness] = field(default_factory=list)
    contested: bool = False  # whether some of those are laid on a second fault
    # Cases that it should spoil and that pass, each of a form that no failing case has.
    partial: bool = False
    # Cases that it spoils in a way that its model does not follow, or along with another cause.
    excused: list[Witness] = field(default_factory=list)

    @property
    def describes(self) -> bool:
        return self.variants[0].describes

    @property
    def used(self) -> list[Theory]:
        return list(dict.fromkeys(theory for theory, _ in self.fits.values()))

    def is_proved_by(self, cases: Iterable[Witness]) -> bool:
        """Weak fits add up only where nothing speaks against the cause, as they may be picked."""
        bits = [self.fits[case][1] for case in cases]
        doubted = self.contested or self.partial
        return max(bits, default=0) >= PROOF_BITS or (not doubted and sum(bits) >= 2 * PROOF_BITS)


def spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count` of them, from the first to the last."""
    places = np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)
    return [items[place] for place in places]


def by_symptom(cases: Iterable[Witness]) -> list[list[Witness]]:
    alike = defaultdict(list)
    for case in cases:
        alike[case.outcome.symptom].append(case)
    return list(alike.values())


def examine(failing: Sequence[Witness]) -> list[Witness]:
    """The failures that causes are tested on: the small ones, and a few of the others."""
    chosen = []
    for alike in by_symptom(failing):
        chosen += spread([case for case in alike if case.size <= SMALL], _MOST_SMALL)
        large = [case for case in alike if SMALL < case.size <= _LARGE_ELEMENTS]
        chosen += spread(sorted(large, key=lambda case: case.size), _MOST_LARGE)
    return [case for case in chosen if case.trial]


def standing(examined: Sequence[Witness], passing: Sequence[Witness]) -> list[Hearing]:
    """The causes that are proved, and that no case contradicts."""
    heard = [one for one in _hear(examined) if one.is_proved_by(one.fits)]

    def stands(one: Hearing, rivals: Sequence[Hearing]) -> bool:
        answers = _answers_refutations(one, rivals) and _answers_passes(one, passing)
        return answers and one.is_proved_by(one.fits)

    causes = [one for one in heard if not one.describes and stands(one, heard)]
    # A description must not inherit the cases of a cause that has fallen: it is false of them.
    return [one for one in heard if one in causes or (one.describes and stands(one, causes))]


def _trial(case: Witness) -> Trial:
    assert case.trial is not None
    return case.trial


def _hear(examined: Sequence[Witness]) -> list[Hearing]:
    heard: dict[Cause, Hearing] = {}
    unswept = list(examined)
    for _ in range(_SWEEPS):
        for alike in by_symptom(unswept):
            small = [case for case in alike if case.size <= SMALL]
            for case in spread(small, _SWEPT) or [min(alike, key=lambda case: case.size)]:
                unswept.remove(case)
                for theory in _trial(case).candidates():
                    if theory.cause not in heard:
                        weight = _trial(case).weigh(theory)
                        if weight.relation is Relation.FITS and weight.bits:
                            heard[theory.cause] = _hearing(theory, _trial(case).call, examined)
        explained = {case for one in heard.values() if not one.describes for case in one.fits}
        unswept = [case for case in unswept if case not in explained]
    return list(heard.values())


def _hearing(first: Theory, call: Call, examined: Sequence[Witness]) -> Hearing:
    hearing = Hearing(first.cause, [t for t in theories_of(call.op) if t.cause == first.cause])
    used = [first]
    silent: list[Witness] = []
    for case in examined:
        trial, refuted = _trial(case), False
        others = (t for t in hearing.variants if t not in used and trial.may_fit(t))
        for theory in (theory for theories in (list(used), others) for theory in theories):
            weight = trial.weigh(theory)
            if weight.relation is Relation.FITS:
                hearing.fits[case] = theory, weight.bits
                used += [theory] * (theory not in used and weight.bits >= PROOF_BITS)
                break
            refuted |= weight.relation is Relation.REFUTED and theory in used
        else:
            (hearing.refuting if refuted else silent).append(case)
    hearing.excused = [
        case
        for case in (*hearing.refuting, *silent)
        if any(map(_trial(case).is_beyond, hearing.used))
    ]
    hearing.refuting = [case for case in hearing.refuting if case not in hearing.excused]
    if hearing.describes:  # a description must hold wherever the same thing goes wrong
        looks = {_look(case) for case in hearing.fits}
        misfits = [c for c in examined if c not in hearing.fits and _look(c) in looks]
        if hearing.variants[0].proven:
            hearing.refuting = misfits
        else:  # but some results are too rough to tell by
            hearing.excused = [case for case in misfits if case not in hearing.refuting]
            hearing.refuting = [case for case in misfits if case in hearing.refuting]
    return hearing


def _look(case: Witness) -> tuple[str, bool]:
    fault = case.outcome.faults[0]
    return fault.tensor, bool(np.isfinite(fault.actual))


def _is_finite(case: Witness) -> bool:
    """Whether no input or right result is at the ends of its type, where models are rough."""
    trial = _trial(case)
    arrays = [(widen(x), name_of(x.dtype)) for x in trial.call.tensors.values()]
    arrays += [(item.value, item.dtype) for item in trial.right.values()]
    return all(
        (np.abs(values) < FORMATS[dtype].max / 8).all()
        for values, dtype in arrays
        if dtype in FORMATS
    )


def _answers_refutations(hearing: Hearing, heard: Sequence[Hearing]) -> bool:
    """Whether something else accounts for each case that is wrong in another way."""
    rivals = [one for one in heard if one is not hearing and not one.describes]
    ids = [one.cause.id for one in (hearing, *rivals)]
    forward = hearing.is_proved_by(case for case in hearing.fits if not case.backward)
    on_finite = any(map(_is_finite, hearing.fits))
    left = []
    for case in hearing.refuting:
        if any(case in one.fits and one.is_proved_by([case]) for one in rivals) or (
            (on_finite and not _is_finite(case))
            or (forward and case.backward)
            or (rivals and len(_trial(case).accepted(ids)[1]) == len(_trial(case).faults))
        ):
            hearing.excused.append(case)
        else:
            left.append(case)
    hearing.contested = bool(left)
    if hearing.describes and not hearing.variants[0].proven:
        return not left  # it was fitted to the results, and some small form always obliges
    # A second fault has a code path of its own. A near miss shows in some dtypes or values.
    return not left or (len(hearing.fits) > 2 and set_apart(list(hearing.fits), left))


def _answers_passes(hearing: Hearing, passing: Sequence[Witness]) -> bool:
    """Whether every passing case that it would spoil is of another form than the failing ones."""
    small = [case for case in passing if case.size <= SMALL]
    for theory in hearing.used:
        fitting = [case for case, (used, _) in hearing.fits.items() if used is theory]
        names = {fault.tensor for case in fitting for fault in _trial(case).faults}
        like = [case for case in small if is_like(case, fitting)]
        # Often one kind of values alone tells the cause from its neighbour.
        of_each_kind = {case.filling: case for case in like}.values()
        tried = dict.fromkeys([*spread(like, _MOST_LIKE), *of_each_kind])
        if any(_spoilt(theory, case, names) for case in tried):
            return False
        if theory is hearing.used[0] and not (theory.describes or theory.proven):
            others = spread(small, _MOST_UNLIKE)
            hearing.partial = any(_spoilt(theory, case, names) for case in others)
    return True


def _spoilt(theory: Theory, case: Witness, names: set[str]) -> bool:
    judged = [finding.tensor for finding in case.outcome.findings if finding.tensor in names]
    return bool(judged) and spoils(theory, case.call(), judged, case.accuracy)


def _values(cases: Sequence[Witness], trait: str) -> set[str | None]:
    return {case.form.get(trait) for case in cases}


def is_like(case: Witness, others: Sequence[Witness]) -> bool:
    """Whether each trait of its form occurs among the others."""
    traits = case.form.keys() | others[0].form.keys()
    return all(any(case.form.get(t) == other.form.get(t) for other in others) for t in traits)


def set_apart(first: Sequence[Witness], second: Sequence[Witness]) -> bool:
    """Whether size, or one trait other than the dtype, tells the two apart."""
    if min(case.size for case in second) > max(case.size for case in first):
        return True
    traits = {trait for case in (*first, *second) for trait in case.form} - {"dtype"}
    return any(_values(first, trait).isdisjoint(_values(second, trait)) for trait in traits)
