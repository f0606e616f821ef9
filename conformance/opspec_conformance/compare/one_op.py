"""One op on the user's own arrays, judged on several backends."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from opspec.errors import unknown_name
from opspec.expected import is_gradient
from opspec.files import InputError
from opspec.primitives import find
from opspec.spec.call import Call
from opspec.spec.dtypes import FLOATS, Array, round_to
from opspec.spec.op import Op
from opspec.trace import npy
from opspec_conformance.compare.audit import brief
from opspec_conformance.engine.assess import Assessor
from opspec_conformance.engine.execute import Arrays
from opspec_conformance.engine.judge import Results
from opspec_conformance.engine.outcome import Outcome, Status, Verdict
from opspec_conformance.formats import documents
from opspec_conformance.formats.tensorfile import read_tensors
from opspec_conformance.workers.host import Host
from opspec_conformance.workers.worker import Lost, Worker

FORMAT = 1
_MOST_MEMBERS = 64  # of a variadic input
_WORDS = {"true": True, "false": False, "inf": np.inf, "-inf": -np.inf, "nan": np.nan}


@dataclass(frozen=True)
class Line:
    """One tensor of one backend, or with no tensor, why the backend has none."""

    backend: str
    status: Status
    tensor: str = ""
    error: float | None = None
    share: float | None = None
    detail: str = ""
    accepted: tuple[str, ...] = ()  # the ids of the causes that the status "accepted" rests on


def read_arrays(path: Path) -> dict[str | None, Array]:
    """A file's arrays by name. A .npy file's one array has none."""
    if not path.is_file():
        raise InputError(f"{path}: {'not a file' if path.exists() else 'no such file'}")
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        return dict(read_tensors(path)[0].items())
    if suffix == ".npy":
        with path.open("rb") as stream:
            return {None: npy.read_array(stream, path.stat().st_size, str(path))}
    with npy.open_archive(path, "a .npy, .npz or .safetensors file") as archive:
        npy.check_size(sum(item.file_size for item in archive.infolist()), str(path))
        return {
            name.removesuffix(".npy"): npy.read_member(archive, name) for name in archive.namelist()
        }


def named_arrays(arguments: Sequence[str], names: Sequence[str]) -> dict[str, Array]:
    """Arrays from `FILE` or `NAME=FILE`. Those with no name take the free names in order."""
    found: dict[str, Array] = {}
    unnamed: list[tuple[str, Array]] = []
    for argument in arguments:
        given, equals, rest = argument.partition("=")
        explicit = bool(equals) and not Path(argument).exists()
        arrays = read_arrays(Path(rest if explicit else argument))
        if explicit:
            if given not in arrays and len(arrays) != 1:
                raise InputError(f"{rest} holds {len(arrays)} arrays, and none is named {given!r}")
            arrays = {given: arrays[given] if given in arrays else next(iter(arrays.values()))}
        for name, array in arrays.items():
            if name is None or name.startswith("arr_"):  # what np.savez calls unnamed arrays
                unnamed.append((argument, array))
            elif name not in names:
                raise InputError(f"{argument}: {unknown_name('tensor', name, names)}")
            elif name in found:
                raise InputError(f"{argument}: {name} is given twice")
            else:
                found[name] = array
    free = [name for name in names if name not in found and not name.startswith("grad")]
    if len(unnamed) > len(free):
        raise InputError(f"{unnamed[len(free)][0]}: one array too many for {', '.join(names)}")
    return found | {name: array for name, (_, array) in zip(free, unnamed, strict=False)}


def read_call(name: str, files: Sequence[str], attrs: Sequence[str], dtype: str | None) -> Call:
    op = find(name)
    given = _attributes(op, attrs)
    if dtype is not None and dtype not in FLOATS:
        raise InputError(unknown_name("dtype", dtype, FLOATS))
    op = op.taking(len(op.takes) + _MOST_MEMBERS)
    arrays = named_arrays(files, (*op.inputs, "grad"))
    op = op.holding(arrays)
    if missing := [key for key in op.inputs if key not in arrays and key not in op.optional]:
        raise InputError(f"{name} needs {' and '.join(missing)}, as in {missing[0]}=FILE")
    if dtype is not None:
        arrays |= {key: round_to(x, dtype) for key, x in arrays.items() if key not in op.indices}
    return Call.of(op, *map(arrays.get, op.inputs), grad=arrays.get("grad"), **given)


def _attributes(op: Op, texts: Sequence[str]) -> dict[str, Any]:
    known = dict(list(op.signature.parameters.items())[len(op.takes) :])
    attrs = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals:
            raise InputError(f"--attr takes NAME=VALUE; got {text!r}")
        if key not in known:
            why = unknown_name("attribute", key, known) if known else "it takes no attributes"
            raise InputError(f"{op.name}: {why}")
        try:
            attrs[key] = ast.literal_eval(value)
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            attrs[key] = _WORDS.get(value.lower(), value)
    for key, item in known.items():
        if item.default is item.empty and key not in attrs:
            raise InputError(f"{op.name} needs --attr {key}=VALUE")
    return attrs


def lines_of(
    assessor: Assessor, source: str, outcome: Outcome, actual: Results, accuracy: Sequence[str]
) -> Iterator[Line]:
    if not outcome.findings:
        yield Line(source, outcome.status, detail=brief(outcome))
    for finding in outcome.findings:
        error = None
        if finding.has_values and not finding.accepted:
            right = assessor.expected(actual, accuracy)[finding.tensor].value
            with np.errstate(all="ignore"):
                gaps = np.abs(np.asarray(actual[finding.tensor], np.float64) - right)
            error = float(np.nanmax(gaps, initial=0))
        detail = "" if finding.ok else finding.describe()
        if outcome.diagnosis and finding is outcome.faults[0]:
            detail += f"; {outcome.diagnosis}"
        if finding.accepted:
            detail = f"{finding.tensor}: accepted: {'; '.join(map(str, outcome.accepted))}"
        ids = tuple(cause.id for cause in outcome.accepted if finding.accepted)
        yield Line(source, finding.status, finding.tensor, error, finding.share, detail, ids)


def lines_on(worker: Worker, source: str, assessor: Assessor) -> list[Line]:
    try:
        return worker.call(partial(_attempt, assessor, source))
    except Lost as lost:
        return [Line(source, lost.outcome.status, detail=lost.outcome.message)]


def _attempt(assessor: Assessor, source: str, host: Host) -> list[Line]:
    results: Arrays = {}
    outcome = assessor.attempt(host.backend, results=results)
    return list(lines_of(assessor, source, outcome, results, host.backend.accuracy))


def unjudged(call: Call, lines: Sequence[Line]) -> list[str]:
    """For each backend that left a part of the call unjudged, a line that says so."""
    gaps = []
    for backend in dict.fromkeys(line.backend for line in lines):
        own = [line for line in lines if line.backend == backend]
        if Verdict.of(line.status for line in own) is Verdict.UNDECIDED:
            gaps.append(f"nothing was checked on {backend}")
        elif call.grad is not None and not any(is_gradient(line.tensor) for line in own):
            gaps.append(f"{backend} gave no gradients; leave out grad to judge its results alone")
    return gaps


def as_json(call: Call, lines: Sequence[Line]) -> str:
    head = {"kind": "op comparison", "format": FORMAT, "call": str(call)}
    return documents.dumps(head | {"results": [asdict(line) for line in lines]}, 1) + "\n"
