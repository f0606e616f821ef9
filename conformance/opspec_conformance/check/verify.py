"""The verdict on what a backend wrote back for exported cases."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from threading import Event
from typing import NamedTuple

from opspec.expected import is_gradient
from opspec.files import InputError
from opspec.spec.call import Call
from opspec.spec.dtypes import Array
from opspec_conformance.check.excuse import Excuses
from opspec_conformance.check.failed import Failed
from opspec_conformance.check.known import Entry
from opspec_conformance.check.report import CheckReport, Group, Options, Subject
from opspec_conformance.check.require import required
from opspec_conformance.check.stale import stale
from opspec_conformance.check.write_known import Checked
from opspec_conformance.engine.assess import Assessor
from opspec_conformance.engine.outcome import Outcome, Status
from opspec_conformance.formats import casefile, documents, manifest
from opspec_conformance.formats.manifest import ExportedCase, Manifest
from opspec_conformance.formats.tensorfile import read_tensors
from opspec_conformance.reporting.text import counted

_SHOWN_NAMES = 8


class _Judged(NamedTuple):
    case: ExportedCase
    file: Path
    outcome: Outcome
    call: str = ""


def files_read(folder: Path, outputs: Path) -> list[Path]:
    cases = list((folder / "cases").glob("*.safetensors"))
    return [folder / manifest.NAME, *cases, *(outputs / file.name for file in cases)]


def verify(
    folder: Path,
    outputs: Path,
    subject: Subject,
    stop: Event | None = None,
    known: Sequence[Entry] = (),
    require: bool = False,
    failed: Failed | None = None,
) -> tuple[CheckReport, Checked]:
    path = folder / manifest.NAME
    listed = Manifest.read(path)
    if not outputs.is_dir():
        raise InputError(f"{outputs}: no such folder; write one file there for each case")
    options = Options(known=[entry.pattern for entry in known], require=require)
    report = CheckReport(listed.seed, backends=[subject], options=options)
    if failed:
        options.cases = _failed_cases(failed, listed, subject)
    wanted, judged = set(options.cases), []
    unknown: set[str] = set()
    for number, case in enumerate(listed.cases):
        where, file = f"{path}: cases[{number}].", folder / "cases" / Path(case.file).name
        if failed and case.id not in wanted:
            continue
        if not (outputs / file.name).is_file():
            subject.missing += 1
            judged.append(_Judged(case, file, Outcome(Status.UNSUPPORTED, "no output file")))
            continue
        if stop is not None and stop.is_set():
            report.interrupted = True
            subject.not_run += 1
            continue
        call, given = _read_case(case, file, where)
        try:
            written, _ = read_tensors(outputs / file.name)
        except InputError as error:
            outcome = Outcome(Status.ERROR, str(error), "an output file cannot be read")
        else:
            outcome = _assess(call, written, subject.accuracy)
            strangers = written.keys() - call.result_names - given
            unknown |= strangers
            unseen = set(call.result_names) - written.keys()
            subject.misnamed += bool(strangers and unseen and not outcome.is_bad)
        judged.append(_Judged(case, file, outcome, str(call)))
    checked = _add(report, subject, _required(judged) if require else judged, known)
    if unknown:
        report.notes.append(
            f"{subject.name}: tensors of unknown names were not judged: {_some(unknown)}"
        )
    _count_unlisted(report, subject, listed, folder / "cases", outputs)
    if failed:
        subject.exported = len(wanted)
        subject.not_run = len(wanted) - len(judged) + subject.missing * (not require)
    elif require:  # the files that the manifest dropped
        subject.not_run = subject.exported - len(judged)
    report.notes += stale(known, report)
    return report, checked


def _failed_cases(failed: Failed, listed: Manifest, subject: Subject) -> list[str]:
    if failed.report.seed != listed.seed:
        raise InputError(
            f"the report has seed {failed.report.seed} and the export {listed.seed}, "
            "so their cases are not the same"
        )
    return sorted(set(failed.of_backend(subject.name, alone=True)))


def _required(judged: Sequence[_Judged]) -> list[_Judged]:
    has_gradients = any(one.outcome.gradients for one in judged)
    return [
        one._replace(
            outcome=required(one.outcome, has_gradients and any(map(is_gradient, one.case.outputs)))
        )
        for one in judged
    ]


def _add(
    report: CheckReport, subject: Subject, judged: Sequence[_Judged], known: Sequence[Entry]
) -> Checked:
    excuses = Excuses(known, subject.name, report.seed)
    groups: dict[tuple[str, str], Group] = {}
    for case, file, outcome, call in judged:
        outcome = excuses.apply(case.id, outcome)
        report.add(subject, case.op, case.id, outcome)
        if outcome.is_bad:
            first = _group(subject, case.op, call or case.id, outcome, f"see {file}")
            groups.setdefault((first.op, first.title), first).cases.append(case.id)
    report.groups = list(groups.values())
    report.notes += excuses.notes()
    return Checked(subject.name, {one.case.id: one.outcome for one in judged}, excuses.reasons)


def _read_case(case: ExportedCase, file: Path, where: str) -> tuple[Call, set[str]]:
    """The call, and the names of the tensors that came with it."""
    try:
        tensors, _ = read_tensors(file)
    except InputError as error:
        raise InputError(f"{where}file: {error}") from error
    call = casefile.decode(case, tensors, where)
    if set(case.outputs) != set(call.result_names):
        raise InputError(f"{where}outputs: this case has {', '.join(call.result_names)}")
    attrs = documents.jsonable(call.attrs)
    for name, value in case.explicit_attrs.items():
        if attrs.get(name, value) != value:
            raise InputError(f"{where}explicit_attrs: {name!r} does not follow from attrs")
    return call, set(tensors)


def _assess(call: Call, written: Mapping[str, Array], accuracy: Sequence[str]) -> Outcome:
    # A backend with no gradients writes none. One that writes some must write them all.
    gradients = any(map(is_gradient, written))
    wanted = [name for name in call.result_names if gradients or not is_gradient(name)]
    return Assessor(call).assess({name: written.get(name) for name in wanted}, accuracy)


def _count_unlisted(
    report: CheckReport, subject: Subject, listed: Manifest, cases: Path, outputs: Path
) -> None:
    """Files that the manifest does not name were not judged, and the report says so."""
    names = {Path(case.file).name for case in listed.cases}
    dropped, strays = (
        {file.name for file in folder.glob("*.safetensors")} - names for folder in (cases, outputs)
    )
    subject.exported = len(names) + len(dropped)
    subject.missing += len(dropped)
    if unlisted := dropped | strays:
        report.notes.append(
            f"{subject.name}: the manifest does not list {counted(len(unlisted), 'file')}, "
            f"which went unjudged: {_some(unlisted)}"
        )


def _some(names: set[str]) -> str:
    return ", ".join(sorted(names)[:_SHOWN_NAMES]) + ", ..." * (len(names) > _SHOWN_NAMES)


def _group(subject: Subject, op: str, call: str, outcome: Outcome, where: str) -> Group:
    return Group(
        backend=subject.name,
        op=op,
        status=outcome.status,
        symptom=outcome.symptom,
        cause=outcome.cause.text if outcome.cause else None,
        cause_id=outcome.cause.id if outcome.cause else None,
        shared=[],
        cases=[],
        call=call,
        values=[],
        message=outcome.message,
        replay=where,
        error_map=outcome.error_map,
    )
