"""The verdict on what a backend wrote back for exported cases."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from threading import Event
from typing import NamedTuple

from opspec.expected import is_gradient
from opspec.files import InputError
from opspec.spec.call import Call
from opspec.spec.dtypes import Array
from opspec_conformance.check.element import shown_values
from opspec_conformance.check.evidence import Witness
from opspec_conformance.check.excuse import Excuses
from opspec_conformance.check.failed import Failed
from opspec_conformance.check.grouping import Cluster, clusters
from opspec_conformance.check.known import Entry
from opspec_conformance.check.report import CheckReport, Group, Options, Subject
from opspec_conformance.check.require import required
from opspec_conformance.check.stale import stale
from opspec_conformance.check.witnesses import of_file
from opspec_conformance.check.write_known import Checked
from opspec_conformance.engine.assess import Assessor
from opspec_conformance.engine.judge import Results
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
    witness: Witness | None = None  # None with no output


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
    accept: Sequence[str] = (),
    to_be_listed: bool = False,
) -> tuple[CheckReport, Checked]:
    """`to_be_listed` asks for each failure's own cause, which a known-failures file holds."""
    path = folder / manifest.NAME
    listed = Manifest.read(path)
    if not outputs.is_dir():
        raise InputError(f"{outputs}: no such folder; write one file there for each case")
    options = Options(known=[entry.pattern for entry in known], require=require, accept=accept)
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
            outcome = Assessor(call, accept=accept).assess(
                _judged(call, written), subject.accuracy, to_be_listed or bool(known)
            )
            strangers = written.keys() - call.result_names - given
            unknown |= strangers
            unseen = set(call.result_names) - written.keys()
            subject.misnamed += bool(strangers and unseen and not outcome.is_bad)
        readers = _readers(case, file, outputs / file.name)
        witness = of_file(case.id, call, outcome, *readers, subject.accuracy)
        judged.append(_Judged(case, file, outcome, witness))
    checked = _add(report, subject, _required(judged) if require else judged, known)
    if unknown:
        report.notes.append(
            f"{subject.name}: tensors of unknown names were not judged: {_some(unknown)}"
        )
    _count_unlisted(report, subject, listed, folder / "cases", outputs)
    if failed:
        subject.exported = len(wanted)
        subject.not_run = (
            len(wanted) - len(judged) + failed.unjudged(subject.name, checked.outcomes)
        )
        checked = replace(checked, whole=False)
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
    heard: dict[str, list[Witness]] = defaultdict(list)
    for case, file, outcome, witness in judged:
        outcome = excuses.apply(case.id, outcome)
        report.add(subject, case.op, case.id, outcome)
        witness = witness or Witness(case.id, outcome, *_readers(case, file, file))
        heard[case.op].append(replace(witness, outcome=outcome))
    by_id = {one.case.id: one for one in judged}
    found = (cluster for cases in heard.values() for cluster in clusters(cases))
    report.groups = [_group(subject, one, by_id) for one in sorted(found, key=lambda c: c.harm)]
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


def _judged(call: Call, written: Mapping[str, Array]) -> Results:
    # A backend with no gradients writes none. One that writes some must write them all.
    gradients = any(map(is_gradient, written))
    return {k: written.get(k) for k in call.result_names if gradients or not is_gradient(k)}


def _readers(
    case: ExportedCase, file: Path, output: Path
) -> tuple[Callable[[], Call], Callable[[], Results]]:
    """The call and its results are read again when wanted, as all would not fit in memory."""

    def call() -> Call:
        return _read_case(case, file, "")[0]

    return call, lambda: _judged(call(), read_tensors(output)[0])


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


def _group(subject: Subject, cluster: Cluster, judged: Mapping[str, _Judged]) -> Group:
    shown = min(cluster.typical, key=lambda case: (not case.ordinary, case.size < 50, case.size))
    one, outcome = judged[shown.id], shown.outcome
    call = shown.call() if one.witness else None
    return Group(
        backend=subject.name,
        op=one.case.op,
        status=outcome.status,
        symptom=outcome.symptom,
        cause=cluster.cause.text if cluster.cause else None,
        cause_id=cluster.cause.id if cluster.cause else None,
        harm=cluster.harm,
        shared=[],
        cases=[case.id for case in cluster.cases],
        call=str(call or shown.id),
        values=shown_values(call, outcome) if call else [],
        message=f"{outcome.message}\n{cluster.note}".strip(),
        replay=f"see {one.file}",
        error_map=outcome.error_map,
    )
