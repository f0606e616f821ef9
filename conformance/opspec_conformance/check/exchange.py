"""Cases as files, for backends that are not in Python, and the verdict on what they write back."""

import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from opspec.expected import is_gradient
from opspec.files import InputError
from opspec.spec.call import Call
from opspec_conformance.cases.sketch import Sketch
from opspec_conformance.cases.views import lay_out
from opspec_conformance.check.report import CheckReport, Group, Subject
from opspec_conformance.engine.assess import Assessor
from opspec_conformance.engine.judge import expected_for
from opspec_conformance.engine.outcome import Outcome, Status
from opspec_conformance.formats import casefile, documents
from opspec_conformance.formats.tensorfile import read_tensors, write_tensors

FORMAT = 1
_KIND = "case export"


def export(folder: Path, sketches: Sequence[Sketch], advance: Callable[[], None]) -> None:
    """Write the folder whole, or not at all."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder}: exists already; name a new or empty folder")
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    holder = Path(tempfile.mkdtemp(prefix=".opspec-", dir=folder.parent))
    try:
        cases = []
        for number, sketch in enumerate(sketches):
            cases.append(_export_case(holder / "export", f"{number:05}.safetensors", sketch))
            advance()
        manifest = {"kind": _KIND, "format": FORMAT, "seed": sketches[0].seed, "cases": cases}
        (holder / "export" / "manifest.json").write_text(documents.dumps(manifest, 1), "utf-8")
        os.replace(holder / "export", folder)
    finally:
        shutil.rmtree(holder)


def _export_case(folder: Path, file: str, sketch: Sketch) -> dict[str, Any]:
    call = sketch.build()
    fields, tensors = casefile.encode(call)
    expected = expected_for(call)
    for name, item in expected.items():
        tensors |= {f"expected.{name}": item.value, f"bound.{name}": item.bound}
    write_tensors(folder / "cases" / file, tensors)
    views = {name: lay_out(call.tensors[name], view) for name, view in call.views.items()}
    return fields | {
        "id": sketch.id,
        "file": file,
        "explicit_attrs": call.attrs,
        "strides": {
            name: [s // view.itemsize for s in view.strides] for name, view in views.items()
        },
        "outputs": {name: item.dtype for name, item in expected.items()},
    }


def verify(folder: Path, outputs: Path, subject: Subject) -> CheckReport:
    path = folder / "manifest.json"
    manifest = documents.parse(documents.read_text(path), path, _KIND, FORMAT)
    if not outputs.is_dir():
        raise InputError(f"{outputs}: no such folder; write one file there for each case")
    report = CheckReport(backends=[subject])
    groups: dict[tuple[str, str], Group] = {}
    try:
        report.seed = int(manifest["seed"])
        for case in manifest["cases"]:
            file = Path(case["file"]).name
            if not (outputs / file).exists():
                report.add(
                    subject, case["op"], case["id"], Outcome(Status.UNSUPPORTED, "no output file")
                )
                continue
            call = casefile.decode(case, read_tensors(folder / "cases" / file)[0])
            outcome = _verify_case(call, list(case["outputs"]), outputs / file, subject.accuracy)
            report.add(subject, case["op"], case["id"], outcome)
            if outcome.is_bad:
                first = _group(subject, call, outcome, f"see {folder / 'cases' / file}")
                groups.setdefault((first.op, first.title), first).cases.append(case["id"])
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path}: a damaged manifest: {error!r}") from error
    report.groups = list(groups.values())
    return report


def _verify_case(call: Call, names: list[str], file: Path, accuracy: Sequence[str]) -> Outcome:
    try:
        written, _ = read_tensors(file)
    except InputError as error:
        return Outcome(Status.ERROR, str(error), "an output file cannot be read")
    # A backend with no gradients writes none. One that writes some must write them all.
    gradients = any(map(is_gradient, written))
    wanted = [name for name in names if gradients or not is_gradient(name)]
    return Assessor(call).assess({name: written.get(name) for name in wanted}, accuracy)


def _group(subject: Subject, call: Call, outcome: Outcome, where: str) -> Group:
    return Group(
        backend=subject.name,
        op=call.op.name,
        status=outcome.status,
        symptom=outcome.symptom,
        cause=outcome.cause.text if outcome.cause else None,
        cause_id=outcome.cause.id if outcome.cause else None,
        shared=[],
        cases=[],
        call=str(call),
        values=[],
        message=outcome.message,
        replay=where,
        error_map=outcome.error_map,
    )
