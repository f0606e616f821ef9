"""The result of a check: what `--json` stores and every other report is drawn from.

These dataclasses are the stored report's schema. A field that format 1 lacks needs a default.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Annotated

from annotated_types import MinLen

from opspec.files import InputError
from opspec.ops import main_first
from opspec.spec.rounding import judged_how
from opspec_conformance.causes.catalogue import described, unused
from opspec_conformance.check.figures import Figures, figures_of
from opspec_conformance.engine.outcome import BAD, ErrorMap, Outcome, Status, Verdict
from opspec_conformance.engine.ulps import Ulps
from opspec_conformance.formats import documents, schema
from opspec_conformance.formats.schema import Count
from opspec_conformance.reporting.text import counted

FORMAT = 2
_KIND = "check report"
# The fields with a default that format 1 stored too.
_IN_FORMAT_1 = {
    *("seed", "shards", "interrupted", "backends", "results", "groups", "notes"),
    *("message", "share", "gradients", "error_map"),
    *("device", "accuracy", "borrowed", "graph_modes", "environment"),
    *("vacuous", "not_run", "left_out"),
}


@dataclass
class Result:
    backend: str
    op: str
    case: str
    status: Status
    message: str = ""
    share: float | None = None  # of the bound, where the case passed
    gradients: bool = False
    ulp: Ulps | None = None  # where any value was judged
    victim: str | None = None  # the later case that shows the damage which this one does
    accepted: Sequence[str] = ()  # the ids of the accepted causes that it needed
    forward_only: bool = False  # whether the case asks for no gradients


class Harm(IntEnum):
    """The order of the groups."""

    ORDINARY = 0  # wrong values on ordinary input
    CRASH = 1
    EXTREME = 2  # wrong only on non-finite or extreme values
    CONVENTION = 3  # or a refusal by exception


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
    error_map: ErrorMap | None = None
    cause_id: str | None = None
    harm: Harm = Harm.ORDINARY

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
    vacuous: Count = 0  # passes whose bound proves nothing
    not_run: Count = 0
    left_out: Count = 0  # by the sample of shapes
    exported: Count = 0  # cases that `verify` looked for an output of
    missing: Count = 0  # of those, the ones without
    misnamed: Count = 0  # outputs that lack their gradients, and hold tensors of unknown names
    # These three tell which cases a narrowed run left out.
    ops: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    vacuous_cases: list[str] = field(default_factory=list)
    stalls: Sequence[str] = ()  # the one case, if any, whose timeout did not repeat


@dataclass
class Options:
    """All that the user chose which changes the cases or their verdicts. Shards must agree."""

    ops: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    strata: Sequence[str] = ()
    cases: Sequence[str] = ()
    every_shape: bool = False
    budget: float = 0.0  # seconds
    known: Sequence[str] = ()  # the patterns of the known failures
    require: bool = False
    failed: bool = False  # only what failed in an earlier report
    quick: bool = False
    shapes: Sequence[str] = ()  # the traces whose calls were added
    accept: Sequence[str] = ()

    def __post_init__(self) -> None:
        # The order of repeated flags changes nothing.
        for name, value in vars(self).items():
            if isinstance(value, (list, tuple)):
                setattr(self, name, sorted(set(value)))


@dataclass
class Run:
    """One backend under one set of options, whether or not it ran in shards."""

    backend: str
    device: str
    accuracy: list[str]
    options: Options | None

    def differences(self, other: "Run") -> str:
        """Those of this run's settings that the other's lack."""
        if self.options is None or other.options is None:
            return "recorded options" if self.options else "format 1, which records no options"
        mine, theirs = (
            vars(options) | {"device": run.device, "accuracy in effect": run.accuracy}
            for run, options in ((self, self.options), (other, other.options))
        )
        return ", ".join(f"{key} {value}" for key, value in mine.items() if value != theirs[key])


@dataclass
class CheckReport:
    seed: int = 0
    shards: Annotated[list[tuple[Count, Count]], MinLen(1)] = field(
        default_factory=lambda: [(1, 1)]
    )
    interrupted: bool = False
    backends: list[Subject] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    options: Options | None = None  # None in format 1, and where merged runs differ in them
    merged: list[Run] = field(default_factory=list)  # what `merge` made this report of

    @property
    def runs(self) -> list[Run]:
        return self.merged or [
            Run(one.name, one.device, sorted(one.accuracy), self.options) for one in self.backends
        ]

    def add(
        self, subject: Subject, op: str, case: str, outcome: Outcome, forward_only: bool = False
    ) -> None:
        if outcome.status is Status.VACUOUS:
            subject.vacuous += 1
            subject.vacuous_cases.append(case)
            return
        share = float(f"{outcome.share:.3g}") if outcome.status is Status.PASS else None
        self.results.append(
            Result(
                subject.name,
                op,
                case,
                outcome.status,
                outcome.message,
                share,
                outcome.gradients,
                ulp=outcome.ulps,
                victim=outcome.victim,
                accepted=[cause.id for cause in outcome.accepted],
                forward_only=forward_only,
            )
        )

    @property
    def figures(self) -> list[Figures]:
        return figures_of(self.results)

    def counts(self) -> dict[tuple[str, str], Counter[Status]]:
        """How many cases have each status, by (op, backend)."""
        counts: dict[tuple[str, str], Counter[Status]] = defaultdict(Counter)
        for result in self.results:
            counts[result.op, result.backend][result.status] += 1
        return counts

    @property
    def ops(self) -> list[str]:
        return main_first(result.op for result in self.results)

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
        partial = (
            self.interrupted
            or self.unchecked
            or any(one.not_run or one.misnamed for one in self.backends)
        )
        return Verdict.UNDECIDED if partial and verdict is Verdict.CONFORMS else verdict

    @property
    def headline(self) -> str:
        total = Counter(result.status for result in self.results)
        tally = ", ".join(f"{total[status]:,} {status}" for status in Status if total[status])
        if accepted := sorted({cause for result in self.results for cause in result.accepted}):
            tally += f"; accepting {', '.join(accepted)}"
        if self.verdict is Verdict.FAULT:
            word = "Does not conform"
        elif self.verdict is Verdict.CONFORMS:
            word = "Conforms"
        else:
            word = "Nothing was checked" if self.unchecked or not self.results else "Incomplete"
            word += f" on {', '.join(self.unchecked)}" if self.unchecked else ""
        if any(run.options and run.options.quick for run in self.runs):
            word += (
                " on a quick sample" if self.verdict is Verdict.CONFORMS else " (a quick sample)"
            )
        if missing := sum(one.missing for one in self.backends):
            exported = sum(one.exported for one in self.backends)
            word += f" (only {exported - missing:,} of {exported:,} cases have an output)"
        return f"{word}{' (interrupted)' * self.interrupted}: {tally or 'no cases'}."

    def remarks(self) -> list[str]:
        """All that a reader must know to weigh the verdict."""
        lines = []
        for subject in self.backends:
            passes = [
                r for r in self.results if r.backend == subject.name and r.status is Status.PASS
            ]
            passes_with_grad = [result for result in passes if not result.forward_only]
            graded = {result.op for result in passes if result.gradients}
            forward_only = main_first({result.op for result in passes} - graded)
            partly = sum(not result.gradients for result in passes_with_grad if result.op in graded)
            borrowed = sorted(set(subject.borrowed) & {result.op for result in passes})
            facts = {
                f"only forward results were checked, no gradients, for {', '.join(forward_only)}": (
                    forward_only
                ),
                f"gradients were unsupported in {partly} passing cases": partly,
                **{f"judged {how}": True for how in judged_how(subject.accuracy)},
                f"the ops marked * are the framework's or the reference's on {subject.device}": (
                    borrowed
                ),
                f"{subject.vacuous} cases whose bound proves nothing are not counted": (
                    subject.vacuous
                ),
                f"{subject.not_run} cases were not run": subject.not_run,
                f"a worker was lost to a timeout that did not repeat, in "
                f"{', '.join(subject.stalls)}; two such fail a run": subject.stalls,
                f"unknown names stand in place of the gradients in "
                f"{counted(subject.misnamed, 'output file')}; rename or remove them": (
                    subject.misnamed
                ),
                f"{subject.left_out:,} cases were left out, as each new shape costs a compilation; "
                "--every-shape runs them": subject.left_out,
            }
            lines += [f"{subject.name}: {fact}" for fact, holds in facts.items() if holds]
        return lines + self._acceptances() + self.notes

    def _acceptances(self) -> list[str]:
        uses: dict[tuple[str, str], list[str]] = defaultdict(list)
        for result in self.results:
            for cause in result.accepted:
                uses[result.backend, cause].append(result.op)
        asked = [cause for run in self.runs if run.options for cause in run.options.accept]
        return [
            f"{backend}: accepted {described(cause)} in {counted(len(ops), 'case')} of "
            + ", ".join(main_first(ops))
            for (backend, cause), ops in uses.items()
        ] + unused(asked, [cause for _, cause in uses])

    def to_json(self) -> str:
        fields = {"kind": _KIND, "format": FORMAT, **vars(self), "figures": self.figures}
        return documents.dumps(fields) + "\n"

    @staticmethod
    def read(path: Path) -> "CheckReport":
        document = documents.parse(documents.read_text(path), path, _KIND, FORMAT)
        old = document["format"] == 1
        report = schema.load(
            CheckReport, document, path, may_lack=lambda key: old and key not in _IN_FORMAT_1
        )
        for contradiction in report._contradictions():
            raise InputError(f"{path}: {contradiction}")
        return report

    def _contradictions(self) -> Iterator[str]:
        for number, (index, count) in enumerate(self.shards):
            if not 1 <= index <= count:
                yield f"shards[{number}]: there is no shard {index}/{count}"
        names = {subject.name for subject in self.backends}
        for number, result in enumerate(self.results):
            if result.backend not in names:
                yield f"results[{number}].backend: {result.backend!r} is no name in backends"
            if result.status is Status.VACUOUS:
                yield f"results[{number}].status: vacuous cases are only counted, in backends"
            if result.status is Status.PASS and (
                result.share is None or not 0 <= result.share <= 1
            ):
                yield f"results[{number}].share: a pass uses from 0 to 1 of its bound"
        fails = self.verdict is Verdict.FAULT
        for number, group in enumerate(self.groups):
            if group.backend not in names:
                yield f"groups[{number}].backend: {group.backend!r} is no name in backends"
            if group.status in BAD and not fails:
                yield f"groups[{number}].status: is {group.status}, as no status in results is"
