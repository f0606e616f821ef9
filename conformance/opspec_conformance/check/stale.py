"""Which known failures excuse nothing. A run speaks only of the entries that it tried in full."""

import functools
from collections import defaultdict
from collections.abc import Sequence

from opspec.spec.dtypes import FLOATS
from opspec_conformance.cases.families import FAMILIES
from opspec_conformance.cases.plan import Selection, plan
from opspec_conformance.check.known import Entry
from opspec_conformance.check.losses import EARLIER
from opspec_conformance.check.report import CheckReport, Subject
from opspec_conformance.engine.outcome import Status

# The ids of these cases depend on the run, so that no plan lists them all.
_OPEN_ENDED = ("/random/", "/shapes/", EARLIER)


def stale(entries: Sequence[Entry], report: CheckReport) -> list[str]:
    """A line for each entry whose cases all pass, or that matches no case."""
    statuses: dict[tuple[str, str], dict[str, Status]] = defaultdict(dict)
    for result in report.results:
        statuses[result.backend, result.case.partition("/")[0]][result.case] = result.status
    lines = []
    for entry in entries:
        # At another seed a listed case may pass by luck.
        if entry.seed in (None, report.seed) and (what := _finding(entry, report, statuses)):
            lines.append(f"known failure {entry.pattern} {what} ({entry.where})")
    return lines


def _finding(
    entry: Entry, report: CheckReport, statuses: dict[tuple[str, str], dict[str, Status]]
) -> str | None:
    scope = [(s, op) for s in report.backends for op in FAMILIES if entry.may_match(s.name, op)]
    ran = {
        status
        for subject, op in scope
        for case, status in statuses[subject.name, op].items()
        if entry.matches(subject.name, case)
    }
    if ran - {Status.PASS, Status.UNSUPPORTED} or any(subject.missing for subject, _ in scope):
        return None
    if Status.PASS in ran:
        untried = (
            case
            for subject, op in scope
            if op in subject.ops or statuses[subject.name, op]
            for case in _untried(subject, op, statuses[subject.name, op], report.seed)
            if entry.matches(subject.name, case)
        )
        return None if any(untried) else "now passes"
    if ran or any(mark in entry.pattern for mark in _OPEN_ENDED):
        return None
    # The part before a colon may name a backend that this run leaves out.
    if ":" in entry.pattern and not any(_names(entry, s.name) for s in report.backends):
        return None
    planned = (
        entry.matches(subject.name, case)
        for subject, op in scope
        for dtype in FLOATS
        for case in _planned(op, (dtype,), True, report.seed)
    )
    return None if any(planned) else "matches nothing"


def _names(entry: Entry, backend: str) -> bool:
    return entry.pattern.startswith((f"{backend}:", "*:"))


def _untried(subject: Subject, op: str, ran: dict[str, Status], seed: int) -> set[str]:
    dtypes = tuple(subject.dtypes) or tuple(sorted({case.split("/")[1] for case in ran}))
    planned = _planned(op, dtypes, bool(subject.graph_modes), seed)
    return planned - ran.keys() - set(subject.vacuous_cases)


@functools.cache
def _planned(op: str, dtypes: tuple[str, ...], graphs: bool, seed: int) -> set[str]:
    return {sketch.id for sketch in plan(Selection([op], seed=seed), dtypes, graphs)}
