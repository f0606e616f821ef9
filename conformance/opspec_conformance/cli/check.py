"""`opspec check`"""

import re
from pathlib import Path
from typing import Annotated

import typer

from opspec_conformance.cli import failures, selecting
from opspec_conformance.cli.common import (
    Accept,
    Accuracy,
    Device,
    Html,
    Json,
    Tf32,
)
from opspec_conformance.cli.outputs import Saved, backend_files, check_folder, check_writable
from opspec_conformance.cli.progress import Progress

_DEFAULT_BACKENDS = ("torch", "paddle", "jax", "native")
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}
_MAX_DEFAULT_JOBS = 8


def check(
    context: typer.Context,
    backends: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[BACKEND]...",
            help="A name, package.module:Class or file.py:Class. Default: torch paddle jax native.",
        ),
    ] = None,
    op: selecting.Op = None,
    dtype: selecting.Dtype = None,
    stratum: selecting.Stratum = None,
    case: selecting.Case = None,
    seed: selecting.Seed = 0,
    quick: selecting.Quick = False,
    shapes: selecting.Shapes = None,
    timeout: selecting.Timeout = None,
    memory: Annotated[
        float, typer.Option(metavar="GB", min=0.1, help="Limit for each worker process.")
    ] = 4,
    budget: Annotated[
        str | None, typer.Option(metavar="10m", help="Add random cases for this long.")
    ] = None,
    shard: Annotated[
        str, typer.Option(metavar="I/N", help="Run part I of N, for opspec merge to join.")
    ] = "1/1",
    every_shape: Annotated[
        bool,
        typer.Option(
            "--every-shape",
            help="Run every case even on a backend that compiles each shape, as jax does.",
        ),
    ] = False,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Processes. Default: one for each core.")
    ] = None,
    known: failures.Known = None,
    write_known: failures.WriteKnown = None,
    failed: Annotated[
        Path | None,
        typer.Option(
            metavar="REPORT",
            help=failures.FAILED_HELP,
            is_eager=True,
            callback=failures.inherit_options,
        ),
    ] = None,
    require: failures.Require = False,
    debug: Annotated[
        bool, typer.Option("--debug", help="Run in this process, for print and breakpoint().")
    ] = False,
    save: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write a script and a case for each fault.")
    ] = None,
    device: Device = None,
    tf32: Tf32 = False,
    accuracy: Accuracy = None,
    accept: Accept = None,
    json: Json = None,
    html: Html = None,
    junit: selecting.Junit = None,
) -> None:
    """Check backends' ops against the float64 reference, on generated cases."""
    from opspec import BackendError
    from opspec.files import InputError
    from opspec.ops import OPS
    from opspec_conformance.cases.plan import Selection
    from opspec_conformance.cases.traced import read_shapes
    from opspec_conformance.causes.catalogue import acceptable
    from opspec_conformance.check.known import read_known
    from opspec_conformance.check.script import SAVED_NAMES
    from opspec_conformance.check.session import Session
    from opspec_conformance.check.worker import learn_declared_ops
    from opspec_conformance.engine.cores import usable_cores
    from opspec_conformance.engine.signals import on_signals
    from opspec_conformance.workers.target import Target
    from opspec_conformance.workers.worker import Limits

    reads = [known, failed, *(shapes or ()), *backend_files(backends or ())]
    check_writable(json, html, junit, write_known, reads=reads, saves=Saved(save, SAVED_NAMES))
    check_folder(save)
    targets = [
        Target(spec, device, tf32, accuracy=tuple(accuracy or ()), accept=acceptable(accept))
        for spec in dict.fromkeys(backends or _DEFAULT_BACKENDS)
    ]
    if not all(name in OPS for name in op or ()):
        learn_declared_ops(targets, Limits.of(timeout, memory))
    filters = op or (), dtype or (), stratum or (), case or ()
    traced = read_shapes(shapes or (), op or ())
    selection = Selection(*filters, seed, _shard(shard), quick, traced)
    rerun = failures.read_failed(context, failed)
    failures.finish_if_nothing_failed(rerun, json, html, junit)
    if not backends and rerun:
        raise InputError(f"{failed}: does not say how to load its backend; name it")
    if debug and len(targets) > 1:
        raise InputError("--debug runs one backend; name it")
    if debug or (rerun and rerun.needs_one_process):
        jobs = 1
    session = Session(
        selection,
        Limits.of(timeout, memory),
        jobs or min(usable_cores(), _MAX_DEFAULT_JOBS),
        _seconds(budget),
        read_known(known),
        save,
        every_shape,
        require=require,
        debug=debug,
        failed=rerun,
        shapes=[str(path) for path in shapes or ()],
    )
    session.to_be_listed = write_known is not None
    with on_signals(session.limits.stop.set):  # an orderly stop, with a partial report
        with Progress(hidden=debug) as progress:
            session.start_task = progress.begin
            report = session.run(targets, optional=not backends)
        if device and not report.backends and not report.interrupted:
            raise BackendError(f"no installed backend finds the device {device!r}")
        listing = failures.known_output(write_known, session.checked, report)
        selecting.finish(report, json, html, junit, listing)


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise typer.BadParameter(
            f"write I/N with I from 1 to N; got {text!r}", param_hint="--shard"
        )
    return int(match[1]), int(match[2])


def _seconds(text: str | None) -> float:
    match = re.fullmatch(r"(\d+\.?\d*)\s*([smh]?)", text or "0")
    if not match:
        raise typer.BadParameter(f"write 90s, 10m or 1h; got {text!r}", param_hint="--budget")
    return float(match[1]) * _SECONDS[match[2]]
