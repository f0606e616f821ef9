"""The result of a check: what `--json` stores and every other report is drawn from."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from opspec.files import InputError
from opspec_conformance.engine.outcome import BAD, Outcome, Status, Verdict
from opspec_conformance.formats import documents

FORMAT = 1
_KIND = "check report"


@dataclass
class Result:
    backend: str
    op: str
    case: str
    status: Status
    message: str = ""
    share: float | None = None  # of the bound, where the case passed
    gradients: bool = False


@dataclass
class Group:
    """Failures with one cause, told by their smallest case."""

    backend: str
    op: str
    status: Status
    symptom: str
    cause: str | None
    shared: list[str]
    cases: list[str]
    call: str
    values: list[str]
    message: str
    replay: str
    error_map: dict[str, Any] | None = None
    cause_id: str | None = None

    @property
    def title(self) -> str:
        return f"{self.cause} [{self.cause_id}]" if self.cause_id else self.cause or self.symptom


@dataclass
class Subject:
    """A backend that was checked."""

    name: str
    device: str = "cpu"
    accuracy: Sequence[str] = ()
    borrowed: Sequence[str] = ()
    graph_modes: Sequence[str] = ()
    environment: dict[str, str] = field(default_factory=dict)
    vacuous: int = 0  # passes whose bound proves nothing
    not_run: int = 0
    left_out: int = 0  # by the sample of shapes


@dataclass
class CheckReport:
    seed: int = 0
    shards: list[list[int]] = field(default_factory=lambda: [[1, 1]])
    interrupted: bool = False
    backends: list[Subject] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, subject: Subject, op: str, case: str, outcome: Outcome) -> None:
        if outcome.status is Status.VACUOUS:
            subject.vacuous += 1
            return
        share = float(f"{outcome.share:.3g}") if outcome.status is Status.PASS else None
        self.results.append(
            Result(
                subject.name, op, case, outcome.status, outcome.message, share, outcome.gradients
            )
        )

    def counts(self) -> dict[tuple[str, str], Counter[Status]]:
        """How many cases have each status, by (op, backend)."""
        counts: dict[tuple[str, str], Counter[Status]] = defaultdict(Counter)
        for result in self.results:
            counts[result.op, result.backend][result.status] += 1
        return counts

    @property
    def ops(self) -> list[str]:
        return sorted({result.op for result in self.results})

    @property
    def unchecked(self) -> list[str]:
        """The backends on which no case was judged."""
        judged = {
            result.backend for result in self.results if result.status is not Status.UNSUPPORTED
        }
        return [subject.name for subject in self.backends if subject.name not in judged]

    @property
    def verdict(self) -> Verdict:
        verdict = Verdict.of(result.status for result in self.results)
        partial = self.interrupted or self.unchecked or any(one.not_run for one in self.backends)
        return Verdict.UNDECIDED if partial and verdict is Verdict.CONFORMS else verdict

    @property
    def headline(self) -> str:
        total = Counter(result.status for result in self.results)
        tally = ", ".join(f"{total[status]:,} {status}" for status in Status if total[status])
        if self.verdict is Verdict.FAULT:
            word = "Does not conform"
        elif self.verdict is Verdict.CONFORMS:
            word = "Conforms"
        else:
            word = "Nothing was checked" if self.unchecked or not self.results else "Incomplete"
            word += f" on {', '.join(self.unchecked)}" if self.unchecked else ""
        return f"{word}{' (interrupted)' * self.interrupted}: {tally or 'no cases'}."

    def remarks(self) -> list[str]:
        """All that a reader must know to weigh the verdict."""
        lines = []
        for subject in self.backends:
            passes = [
                r for r in self.results if r.backend == subject.name and r.status is Status.PASS
            ]
            graded = {result.op for result in passes if result.gradients}
            forward_only = sorted({result.op for result in passes} - graded)
            partly = sum(not result.gradients for result in passes if result.op in graded)
            borrowed = sorted(set(subject.borrowed) & {result.op for result in passes})
            facts = {
                f"only forward results were checked, no gradients, for {', '.join(forward_only)}": (
                    forward_only
                ),
                f"gradients were unsupported in {partly} passing cases": partly,
                f"judged by the wider bounds of {', '.join(subject.accuracy)}": subject.accuracy,
                f"the ops marked * are the framework's or the reference's on {subject.device}": (
                    borrowed
                ),
                f"{subject.vacuous} cases whose bound proves nothing are not counted": (
                    subject.vacuous
                ),
                f"{subject.not_run} cases were not run": subject.not_run,
                f"{subject.left_out:,} cases were left out, as each new shape costs a compilation; "
                "--every-shape runs them": subject.left_out,
            }
            lines += [f"{subject.name}: {fact}" for fact, holds in facts.items() if holds]
        return lines + self.notes

    def to_json(self) -> str:
        fields = vars(self) | {
            "backends": [asdict(subject) for subject in self.backends],
            "results": [vars(result) for result in self.results],
            "groups": [asdict(group) for group in self.groups],
        }
        return documents.dumps({"kind": _KIND, "format": FORMAT, **fields}) + "\n"

    @staticmethod
    def read(path: Path) -> "CheckReport":
        fields = documents.parse(documents.read_text(path), path, _KIND, FORMAT)
        try:
            report = CheckReport(
                int(fields["seed"]),
                [[int(index), int(count)] for index, count in fields["shards"]],
                bool(fields["interrupted"]),
                [Subject(**item) for item in fields["backends"]],
                [Result(**_with_status(item)) for item in fields["results"]],
                [Group(**_with_status(item)) for item in fields["groups"]],
                list(fields["notes"]),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path}: a damaged report: {error!r}") from error
        return report


def _with_status(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {"status": Status(fields["status"])}


def merge(reports: Sequence[CheckReport]) -> CheckReport:
    """One report from those of several shards or backends."""
    if len({report.seed for report in reports}) > 1:
        raise InputError("these reports used different seeds, so their cases are not the same")
    _check_shards(reports)
    subjects: dict[str, Subject] = {}
    results: dict[tuple[str, str], Result] = {}
    groups: dict[tuple[str, ...], Group] = {}
    for report in reports:
        for subject in report.backends:
            known = subjects.setdefault(
                subject.name, replace(subject, vacuous=0, not_run=0, left_out=0)
            )
            known.vacuous += subject.vacuous
            known.not_run += subject.not_run
            known.left_out += subject.left_out
        for result in report.results:
            earlier = results.get((result.backend, result.case))
            if earlier is None or earlier.status not in BAD:  # a failure is never overwritten
                results[result.backend, result.case] = result
        for group in report.groups:
            first = groups.setdefault((group.backend, group.op, group.status, group.title), group)
            first.cases = _unique([*first.cases, *group.cases])
            first.shared = [fact for fact in first.shared if fact in group.shared]
    return CheckReport(
        reports[0].seed,
        [[1, 1]],
        any(report.interrupted for report in reports),
        list(subjects.values()),
        list(results.values()),
        list(groups.values()),
        _unique(note for report in reports for note in report.notes),
    )


def _check_shards(reports: Sequence[CheckReport]) -> None:
    seen: dict[tuple[str, int], set[int]] = defaultdict(set)
    for report in reports:
        for subject in report.backends:
            for index, count in report.shards:
                seen[subject.name, count].add(index)
    for (name, count), indices in seen.items():
        if len(indices) < count:
            missing = next(index for index in range(1, count + 1) if index not in indices)
            raise InputError(f"shard {missing}/{count} of {name} is not among these reports")


def _unique(items: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(items))
