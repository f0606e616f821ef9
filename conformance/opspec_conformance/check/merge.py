"""One report from those of several shards, backends or narrowed runs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from opspec.files import InputError
from opspec_conformance.check.report import CheckReport, Group, Result, Run, Subject
from opspec_conformance.engine.outcome import BAD, Status

T = TypeVar("T")
Reports = Mapping[Path, CheckReport]


def outdated(reports: Reports, output: Path | None = None) -> list[Path]:
    """The earlier merges among `reports` that the others replace, as `*.json` takes them in.

    `output` is the one of them that the new report will overwrite.
    """
    direct = {path: report for path, report in reports.items() if not report.merged}
    _check_shards(direct)
    runs = [run for report in direct.values() for run in report.runs]
    cases = {(r.backend, r.case) for report in direct.values() for r in report.results}
    found = []
    for path, report in reports.items():
        if path in direct:
            continue
        again = [run in runs for run in report.merged]
        own = {(result.backend, result.case) for result in report.results}
        if path == output or (all(again) and own <= cases):
            found.append(path)
        elif any(again) and own & cases:
            raise InputError(
                f"{path}: is an earlier merge, of which the other reports repeat a part; "
                "leave out either"
            )
    if output in found:
        kept = [report.counts() for path, report in reports.items() if path not in found]
        if lost := sorted(set(reports[output].counts()).difference(*kept)):
            raise InputError(
                f"{output}: is an earlier merge, and alone holds {lost[0][0]} on {lost[0][1]}; "
                "delete it, or write to another file"
            )
    return found


def merge(reports: Reports) -> CheckReport:
    (first_path, first), *_ = reports.items()
    for path, report in reports.items():
        if report.seed != first.seed:
            raise InputError(
                f"{first_path} and {path} used different seeds, so their cases are not the same"
            )
    _check_shards(reports)
    subjects: dict[str, Subject] = {}
    results: dict[tuple[str, str], Result] = {}
    groups: dict[tuple[str, ...], Group] = {}
    for report in reports.values():
        for subject in report.backends:
            known = subjects.get(subject.name)
            subjects[subject.name] = _joined(known, subject) if known else subject
        for result in report.results:
            earlier = results.get((result.backend, result.case))
            if earlier is None or _weight(result) > _weight(earlier):
                results[result.backend, result.case] = result
        for group in report.groups:
            key = group.backend, group.op, group.status, group.title
            other = groups.get(key, group)
            shared = [fact for fact in other.shared if fact in group.shared]
            cases, harm = _unique([*other.cases, *group.cases]), min(other.harm, group.harm)
            groups[key] = replace(other, cases=cases, shared=shared, harm=harm)
    for subject in subjects.values():
        for case in subject.stalls if len(subject.stalls) > 1 else ():  # as in a single run
            op, why = case.partition("/")[0], "several shards had a timeout that did not repeat"
            results[subject.name, case] = Result(subject.name, op, case, Status.TIMEOUT, why)
    runs = _unique(run for report in reports.values() for run in report.runs)
    notes = _unique(note for report in reports.values() for note in report.notes)
    if any(report.options is None and report.shards != [(1, 1)] for report in reports.values()):
        notes.append("shards in format 1 do not record their filters, so those were not compared")
    return CheckReport(
        seed=first.seed,
        interrupted=any(report.interrupted for report in reports.values()),
        backends=list(subjects.values()),
        results=list(results.values()),
        groups=sorted(groups.values(), key=lambda group: group.harm),
        notes=notes,
        options=first.options if all(run.options == first.options for run in runs) else None,
        merged=runs,
    )


def _weight(result: Result) -> int:
    """Of two results of one case, the heavier stays: a failure is never overwritten."""
    if result.status in BAD:
        return 3
    return {Status.UNSUPPORTED: 0, Status.PASS: 1}.get(result.status, 2)


def _joined(one: Subject, other: Subject) -> Subject:
    """Counts add up, and lists join."""
    fields = dict(vars(one))
    for name, value in vars(other).items():
        if isinstance(value, int):
            fields[name] += value
        elif isinstance(value, (list, tuple)):
            fields[name] = _unique([*fields[name], *value])
    fields["device"] = ", ".join(_unique([*one.device.split(", "), *other.device.split(", ")]))
    return Subject(**fields)


def _check_shards(reports: Reports) -> None:
    """Each run that came in shards must be here whole, and once."""
    parts = [
        (run, path) for path, report in reports.items() if not report.merged for run in report.runs
    ]
    sharded = [(run, path) for run, path in parts if reports[path].shards != [(1, 1)]]
    for run in _unique(run for run, _ in sharded):
        # Without their options, whole runs cannot be told from separately narrowed ones.
        paths = [path for other, path in (parts if run.options else sharded) if other == run]
        count = reports[paths[0]].shards[0][1]
        holders: dict[int, list[Path]] = defaultdict(list)
        for path in paths:
            for index, other_count in reports[path].shards:
                if other_count != count:
                    raise InputError(
                        f"{paths[0]} is one of {count} shards of {run.backend}, "
                        f"and {path} one of {other_count}"
                    )
                holders[index].append(path)
        for index, same in holders.items():
            if len(same) > 1 and (run.options or _overlap(run, [reports[path] for path in same])):
                raise InputError(
                    f"{same[0]} and {same[1]} are both shard {index}/{count} of {run.backend}"
                )
        sets = max(map(len, holders.values()))
        missing = next((i for i in range(1, count + 1) if len(holders[i]) < sets), None)
        if missing is not None:
            why = (
                f"; {path} was made with {other.differences(run)}, "
                f"and {paths[0]} with {run.differences(other)}"
                for other, path in sharded
                if other.backend == run.backend
                and other != run
                and (missing, count) in reports[path].shards
            )
            raise InputError(
                f"shard {missing}/{count} of {run.backend} is not among these reports"
                + next(why, "")
            )


def _overlap(run: Run, reports: Sequence[CheckReport]) -> bool:
    cases = [r.case for report in reports for r in report.results if r.backend == run.backend]
    return len(set(cases)) < len(cases)


def _unique(items: Iterable[T]) -> list[T]:
    """In order. Runs cannot be hashed, so their text stands for them."""
    return list({repr(item): item for item in items}.values())
