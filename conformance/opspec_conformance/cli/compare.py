"""`opspec compare`."""

import math
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from opspec_conformance.cli.common import (
    Accept,
    Device,
    Html,
    Json,
    Tf32,
    console,
    plain,
)
from opspec_conformance.cli.outputs import backend_files, check_writable, conclude
from opspec_conformance.cli.progress import Progress

if TYPE_CHECKING:
    from opspec_conformance.compare.one_op import Line
    from opspec_conformance.workers.worker import Worker

_STYLES = {"pass": "green", "fail": "red", "error": "red", "crash": "red", "timeout": "red"}
_CALL_SECONDS = 300
_LARGE_TRACE = 256 << 20
# Stock ops with known faults would fail nearly every run, so they run only when named.
_ONLY_BY_NAME = ("-raw", "numpy", "onnxruntime")


def compare(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="TRACE [TRACE]",
            help="Files that a framework's record() saved. Two are compared with each other, and "
            "one with the float64 reference. One of two may be an .onnx model, or a runtime's "
            "results as .npy, .npz or .safetensors. With --op: the op's inputs in such files, in "
            "order or as NAME=FILE.",
        ),
    ],
    on: Annotated[
        list[str] | None,
        typer.Option(
            "--on",
            metavar="BACKEND",
            help="Run one trace's calls on this backend. With --op: repeatable; by default all "
            "that are installed.",
        ),
    ] = None,
    op: Annotated[
        str | None, typer.Option("--op", metavar="NAME", help="Judge one op on your arrays.")
    ] = None,
    attr: Annotated[
        list[str] | None,
        typer.Option("--attr", metavar="NAME=VALUE", help="With --op: an attribute. Repeatable."),
    ] = None,
    actual: Annotated[
        list[str] | None,
        typer.Option("--actual", metavar="[NAME=]FILE", help="With --op: a result of your own."),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(
            "--dtype",
            metavar="NAME",
            help="With --op: cast the inputs to it. With a runtime's results: the type that they "
            "were computed in.",
        ),
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", min=0.001, help="Limit for one call on a backend. Default: 300."
        ),
    ] = None,
    device: Device = None,
    tf32: Tf32 = False,
    accept: Accept = None,
    json: Json = None,
    html: Html = None,
) -> None:
    """Find where a port first differs, and whether that is rounding or a fault."""
    from opspec.errors import unknown_name
    from opspec.files import InputError
    from opspec.spec.dtypes import FLOATS
    from opspec_conformance.causes.catalogue import acceptable
    from opspec_conformance.workers.target import Target
    from opspec_conformance.workers.worker import Limits, Worker

    def worker_for(name: str) -> Worker:
        return Worker(Target(name, device, tf32), Limits.of(timeout, math.inf, _CALL_SECONDS))

    accepted = acceptable(accept)
    texts = (*files, *(actual or ()))
    inputs = [name for text in texts for name in (text, text.partition("=")[2])]
    check_writable(json, html, reads=[*inputs, *backend_files(on or ())])
    if op is not None:
        if html is not None:
            raise InputError("--html plots a model's layers, so it does not go with --op")
        _one_op(
            op, files, attr or [], actual or [], dtype, on or [], worker_for, tf32, accepted, json
        )
    elif attr or actual:
        raise InputError("--attr and --actual go with --op")
    elif dtype and dtype not in FLOATS:
        raise InputError(unknown_name("floating dtype", dtype, FLOATS))
    elif len(files) > 2:
        raise InputError(f"compare takes one trace or two; got {len(files)}")
    elif on and len(files) + len(on) > 2:
        raise InputError("--on replays one trace on one backend")
    elif device and not on:
        raise InputError("--device says where --on runs")
    else:
        _traces(files, worker_for(on[0]) if on else None, dtype, tf32, accepted, json, html)


def _traces(
    files: list[str],
    worker: "Worker | None",
    dtype: str | None,
    tf32: bool,
    accept: tuple[str, ...],
    json: Path | None,
    html: Path | None,
) -> NoReturn:
    from opspec_conformance.compare.audit import Auditor
    from opspec_conformance.compare.replaying import Replayer
    from opspec_conformance.compare.report import as_html, as_json, as_lines
    from opspec_conformance.compare.results import CompareReport
    from opspec_conformance.compare.traces import report_on
    from opspec_conformance.engine.allocator import keep_freed_memory

    if any(Path(file).is_file() and Path(file).stat().st_size > _LARGE_TRACE for file in files):
        keep_freed_memory()
    with ExitStack() as stack:
        backend = Replayer(stack.enter_context(worker)) if worker else None
        progress = stack.enter_context(Progress())
        auditor = Auditor(backend, ("tf32",) if tf32 else (), progress.begin, accept)
        try:
            report = report_on(files, auditor, dtype)
        except KeyboardInterrupt:
            report = CompareReport(files, [], [], [], ["all, as the run was interrupted"])

    def show() -> None:
        for line, style in as_lines(report):
            console.print(plain(line), style=style or None)

    conclude(report.verdict, show, (json, lambda: as_json(report)), (html, lambda: as_html(report)))


def _one_op(
    op: str,
    files: list[str],
    attrs: list[str],
    actual: list[str],
    dtype: str | None,
    on: list[str],
    worker_for: Callable[[str], "Worker"],
    tf32: bool,
    accept: tuple[str, ...],
    json: Path | None,
) -> NoReturn:
    from opspec import BackendError
    from opspec.files import InputError
    from opspec.primitives import PRIMITIVES
    from opspec.runtime.loading import registered
    from opspec_conformance.causes.catalogue import unused
    from opspec_conformance.compare import one_op
    from opspec_conformance.engine.assess import Assessor
    from opspec_conformance.engine.outcome import Status, Verdict

    if op in PRIMITIVES and (on or not actual):
        raise InputError(f"{op} is a primitive, which no backend runs; give --actual, and no --on")
    call = one_op.read_call(op, files, attrs, dtype)
    assessor, lines = Assessor(call, accept=accept), list[one_op.Line]()
    if actual:
        yours, accuracy = one_op.named_arrays(actual, call.result_names), ("tf32",) * tf32
        lines += one_op.lines_of(
            assessor, "yours", assessor.assess(yours, accuracy), yours, accuracy
        )
    installed = [name for name in sorted(registered()) if not name.endswith(_ONLY_BY_NAME)]
    names = list(dict.fromkeys(on or ([] if actual else installed)))
    finished, yours_end = False, len(lines)
    with suppress(KeyboardInterrupt), Progress() as progress:
        for done, name in enumerate(names):
            progress.show(name, done, len(names))
            with worker_for(name) as worker:
                try:
                    source = worker.start().name
                except BackendError as error:
                    if on:
                        raise
                    lines.append(one_op.Line(name, Status.UNSUPPORTED, detail=str(error)))
                    continue
                taken = any(line.backend == source for line in lines)
                lines += one_op.lines_on(worker, name if taken else source, assessor)
        finished = True
    verdict = Verdict.of(line.status for line in lines)
    if not finished:
        lines.append(one_op.Line("the rest", Status.UNSUPPORTED, detail="the run was interrupted"))
        verdict = verdict or Verdict.UNDECIDED
    notes = unused(accept, [cause for line in lines for cause in line.accepted])
    if verdict is Verdict.CONFORMS and on and (gaps := one_op.unjudged(call, lines[yours_end:])):
        verdict = Verdict.UNDECIDED
        notes += [plain(f"Undecided: {gap}") for gap in gaps]
    conclude(
        verdict,
        lambda: _print_lines(str(call), lines, notes),
        (json, lambda: one_op.as_json(call, lines)),
    )


def _print_lines(call: str, lines: list["Line"], notes: list[str]) -> None:
    from rich.table import Table
    from rich.text import Text

    console.print(plain(call), style="bold")
    table = Table("backend", "tensor", "largest error", "error / bound", "", box=None)
    for line in lines:
        numbers = ["" if value is None else f"{value:.2g}" for value in (line.error, line.share)]
        status = Text(line.status, _STYLES.get(line.status, "dim"))
        table.add_row(Text(plain(line.backend)), line.tensor, *numbers, status)
    console.print(table)
    for line in lines:
        if line.detail:
            console.print(plain(f"{line.backend}: {line.detail}"))
    for note in notes:
        console.print(note)
