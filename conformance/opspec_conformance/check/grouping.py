"""Sort one op's failures into one cluster for each fault, and order the clusters by harm."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from opspec_conformance.causes.cause import ENDINGS, Cause, undecided_between
from opspec_conformance.causes.precision import FAST_MATH_HINT
from opspec_conformance.causes.theory import Theory
from opspec_conformance.check.evidence import (
    Hearing,
    Witness,
    by_symptom,
    examine,
    set_apart,
    standing,
)
from opspec_conformance.check.report import Harm
from opspec_conformance.engine.outcome import Status

_PARTIAL = "only some calls have this cause: others that it would spoil pass"


@dataclass(eq=False)
class Cluster:
    cases: list[Witness]
    typical: list[Witness]  # those that show the fault plainly
    cause: Cause | None = None
    theories: Sequence[Theory] = field(default_factory=list)
    note: str = ""

    @property
    def harm(self) -> Harm:
        status = self.typical[0].outcome.status
        if status in (Status.CRASH, Status.TIMEOUT):
            return Harm.CRASH
        if status is Status.ERROR or (self.cause and self.cause.convention):
            return Harm.CONVENTION
        return Harm.ORDINARY if any(case.ordinary for case in self.cases) else Harm.EXTREME


def clusters(cases: Sequence[Witness]) -> list[Cluster]:
    """`cases` are all of one op on one backend, the passing ones too."""
    wrong, others = [], defaultdict(list)
    for case in (case for case in cases if case.outcome.is_bad):
        if case.outcome.faults and case.outcome.cause not in ENDINGS:
            wrong.append(case)
        else:
            others[case.outcome.status, case.outcome.title].append(case)
    found = [Cluster(same, list(same), same[0].outcome.cause) for same in others.values()]
    passing = [case for case in cases if case.outcome.status is Status.PASS]
    examined = examine(wrong)
    named = _named(standing(examined, passing))
    home = {case: cluster for cluster in named for case in cluster.cases}
    unnamed = [case for case in examined if case not in home]
    for alike in by_symptom(wrong):
        heard = [case for case in alike if case in set(examined)] if named else []
        for case in (case for case in alike if case not in home and case not in unnamed):
            nearest = min(heard, key=lambda other: _distance(case, other), default=None)
            (home[nearest].cases if nearest in home else unnamed).append(case)
    found += named + _joined(by_symptom(unnamed), passing)
    for cluster in found:
        if _is_within_fast_math([case for case in examined if case in cluster.cases]):
            cluster.note = "\n".join(filter(None, (cluster.note, FAST_MATH_HINT)))
    return sorted(found, key=lambda cluster: (cluster.harm, -len(cluster.cases)))


def _is_within_fast_math(examined: Sequence[Witness]) -> bool:
    return bool(examined) and all(
        case.trial and case.trial.is_within_fast_math for case in examined
    )


def _named(hearings: Sequence[Hearing]) -> list[Cluster]:
    def rank(one: Hearing) -> tuple[bool, int, bool]:
        return one.describes, -len(one.fits), one.partial

    found: dict[Hearing, Cluster] = {}
    claimed: set[Witness] = set()
    for one in sorted(hearings, key=rank):
        own = [case for case in one.fits if case not in claimed]
        if not one.is_proved_by(own):
            continue
        if one.describes and not one.variants[0].proven and 2 * len(own) < len(one.fits):
            continue  # mostly a second description of what a cause explains
        claimed.update(own)
        equals = [h for h in hearings if rank(h) == rank(one) and h.fits.keys() >= set(own)]
        if len(equals) > 1:
            note = undecided_between([other.cause for other in equals])
            found[one] = Cluster(own, list(own), None, one.used, note)
        else:
            found[one] = Cluster(own, list(own), one.cause, one.used, _PARTIAL * one.partial)
    for one, cluster in found.items():
        cluster.cases += [case for case in one.excused if case not in claimed]
        claimed.update(one.excused)
    return list(found.values())


def _distance(case: Witness, other: Witness) -> tuple[bool, float]:
    traits = sum(value != other.form.get(trait) for trait, value in case.form.items())
    sizes = abs(math.log2((case.size + 1) / (other.size + 1)))
    return case.wrong != other.wrong, traits + sizes + (case.filling != other.filling)


def _joined(symptoms: list[list[Witness]], passing: Sequence[Witness]) -> list[Cluster]:
    """One fault can show in several tensors, and as a wrong shape or NaN too."""
    found: list[Cluster] = []
    forms = {repr(case.form) for case in passing}
    for alike in sorted(symptoms, key=len, reverse=True):
        home = next((one for one in found if _one_fault(one.cases, alike, forms)), None)
        if home is None:
            found.append(Cluster(list(alike), alike))
        else:
            home.cases += alike
    return found


def _one_fault(many: list[Witness], few: list[Witness], passing_forms: set[str]) -> bool:
    def spoil(cases: list[Witness], tensor: str) -> bool:
        return sum(tensor in case.wrong for case in cases) >= len(cases) / 3

    def needs_values(cases: list[Witness]) -> bool:
        return sum(repr(case.form) in passing_forms for case in cases) > len(cases) / 2

    if not (spoil(many, few[0].wrong[0]) or spoil(few, many[0].wrong[0])):
        return False
    if _mostly_apart(many, few) or _mostly_apart(few, many):
        return False
    if needs_values(few) and not needs_values(many) and any(case.ordinary for case in many):
        return any(case.ordinary for case in few) and not set_apart(many, few)
    return not set_apart(many, few)


def _mostly_apart(first: list[Witness], second: list[Witness]) -> bool:
    """Whether nearly all of the first have a trait that nearly all of the second lack."""
    ours, theirs = (
        Counter(t for case in cases for t in case.form.items()) for cases in (first, second)
    )
    return any(
        count >= 0.9 * len(first) and theirs[trait] <= 0.1 * len(second) and trait[0] != "dtype"
        for trait, count in ours.items()
    )
