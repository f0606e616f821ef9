"""Which failures a known-failures file excuses, for `check`, `verify` and the pytest marker."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from opspec_conformance.check.known import Entry, Failure, kind_of, raised_afterwards
from opspec_conformance.check.losses import EARLIER
from opspec_conformance.engine.outcome import Outcome, Status

# Runs the case again and names its cause: as it is, or as the same run with another seed has it.
# None if that run lacks the case.
Again = Callable[[int | None], Outcome | None]

# With this many elements far out, other values would hardly have let the case pass.
_PLAIN_ELEMENTS = 16
_PLAIN_SHARE = 4
# Other values do not make a listed error this many times larger.
_GROWTH = 100


class Excuses:
    """The entries as they apply to one backend in a run with one seed."""

    def __init__(self, entries: Sequence[Entry], backend: str, seed: int) -> None:
        self.entries, self.backend, self.seed = entries, backend, seed
        self.reasons: dict[str, str] = {}  # by excused case
        self._by_op: dict[str, list[Entry]] = {}
        self._remarks: Counter[str] = Counter()

    def apply(self, case: str, outcome: Outcome, again: Again | None = None) -> Outcome:
        """`outcome`, with the status `known` if an entry covers it."""
        if not outcome.is_bad or not self._of_op(case):
            return outcome
        entry = self._listed(case, outcome)
        if entry is None:
            outcome = self._diagnosed(case, outcome, again)
            entry = self._listed(case, outcome) or self._moved_by_seed(case, outcome, again)
        if entry is None:
            for other in self._matching(case)[:1]:
                self._remarks[f"cases listed in {other.where} fail in another way"] += 1
            return outcome
        if entry.failure is None and outcome.status is not Status.FAIL:
            self._remarks[
                f"cases end in {outcome.status} and count as known, as format 1 covers any failure "
                f"({entry.where}); --write-known lists each as it is"
            ] += 1
        self.reasons[case] = entry.reason
        return replace(outcome, status=Status.KNOWN, message=entry.reason)

    def notes(self) -> Iterator[str]:
        return (f"{self.backend}: {count} {text}" for text, count in self._remarks.items())

    def _of_op(self, case: str) -> list[Entry]:
        op = case.partition("/")[0]
        if op not in self._by_op:
            self._by_op[op] = [entry for entry in self.entries if entry.may_match(self.backend, op)]
        return self._by_op[op]

    def _matching(self, case: str) -> list[Entry]:
        return [entry for entry in self._of_op(case) if entry.matches(self.backend, case)]

    def _listed(self, case: str, outcome: Outcome) -> Entry | None:
        return next((entry for entry in self._matching(case) if entry.covers(outcome)), None)

    def _diagnosed(self, case: str, outcome: Outcome, again: Again | None) -> Outcome:
        """A run does not look for the cause of every failure, but an entry may ask for one."""
        asked = any(entry.failure and entry.failure.cause for entry in self._of_op(case))
        if again and asked and outcome.faults and outcome.cause is None:
            repeated = again(None)
            if repeated and repeated.symptom == outcome.symptom:
                return replace(outcome, cause=repeated.cause)
        return outcome

    def _moved_by_seed(self, case: str, outcome: Outcome, again: Again | None) -> Entry | None:
        """Other values show a listed fault in other cases. A new one shows at the old seed too."""
        if case.endswith(EARLIER):  # it passes alone, so its values are not to blame
            return None
        seeded = [entry for entry in self._of_op(case) if entry.seed is not None]
        for seed in dict.fromkeys(entry.seed for entry in seeded):
            kin = [e for e in seeded if e.seed == seed and e.failure and _akin(e.failure, outcome)]
            if seed is None or not kin or _has_another_cause(kin, outcome):
                continue
            if again is None:
                drawn = "/random/" in case  # another seed draws another call under this id
                alike = kin if drawn else [e for e in kin if e.matches(self.backend, case)]
                moved = seed != self.seed and (
                    not _is_far_worse(alike, outcome) if alike else not _is_plain(outcome)
                )
            elif (there := again(seed)) is None:
                moved = not _is_far_worse(kin, outcome)
            else:
                moved = seed != self.seed and (not there.is_bad or bool(self._listed(case, there)))
            if moved:
                self._remarks[
                    f"cases count as known, as they fail like those listed for seed {seed}, "
                    "on other values"
                ] += 1
                return kin[0]
        return None


def _akin(failure: Failure, outcome: Outcome) -> bool:
    """Whether they agree in all that other values could not change."""
    if raised_afterwards(outcome) not in ("", failure.then):
        return False
    if outcome.faults and failure.tensors:
        wrong = {fault.tensor for fault in outcome.faults}
        return failure.kind == kind_of(outcome) and not wrong.isdisjoint(failure.tensors)
    return not outcome.faults and failure.covers(outcome)


def _is_plain(outcome: Outcome) -> bool:
    far_out = (f.wrong >= _PLAIN_ELEMENTS and f.share > _PLAIN_SHARE for f in outcome.faults)
    return not outcome.faults or kind_of(outcome) is not None or any(far_out)


def _is_far_worse(kin: Sequence[Entry], outcome: Outcome) -> bool:
    failures = [entry.failure for entry in kin if entry.failure]
    if outcome.cause and any(failure.cause == outcome.cause.id for failure in failures):
        return False
    return _is_plain(outcome) and all(outcome.gap > _GROWTH * one.within for one in failures)


def _has_another_cause(kin: Sequence[Entry], outcome: Outcome) -> bool:
    """One cause explained all that was listed, and it does not explain this."""
    causes = {entry.failure.cause for entry in kin if entry.failure}
    if len(causes) > 1 or None in causes or not outcome.faults:
        return False
    return _is_plain(outcome) and (outcome.cause is None or outcome.cause.id not in causes)
