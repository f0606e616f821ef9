"""`opspec verify`"""

from pathlib import Path
from threading import Event
from typing import Annotated

import typer

from opspec_conformance.cli import failures
from opspec_conformance.cli.common import Accept, Accuracy, Html, Json
from opspec_conformance.cli.outputs import check_writable
from opspec_conformance.cli.selecting import Junit, finish
from opspec_conformance.engine.signals import on_signals


def verify(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(help="The folder that opspec export wrote.")],
    outputs: Annotated[
        Path | None, typer.Argument(help="The backend's results. Default: FOLDER/outputs.")
    ] = None,
    name: Annotated[str, typer.Option(help="The backend's name in reports.")] = "external",
    accuracy: Accuracy = None,
    known: failures.Known = None,
    write_known: failures.WriteKnown = None,
    failed: Annotated[
        Path | None, typer.Option(metavar="REPORT", help=failures.FAILED_HELP)
    ] = None,
    require: failures.Require = False,
    accept: Accept = None,
    json: Json = None,
    html: Html = None,
    junit: Junit = None,
) -> None:
    """Judge the results that a backend wrote for exported cases."""
    from opspec_conformance.causes.catalogue import acceptable
    from opspec_conformance.check.known import read_known
    from opspec_conformance.check.report import Subject
    from opspec_conformance.check.verify import files_read
    from opspec_conformance.check.verify import verify as verify_outputs

    outputs = outputs or folder / "outputs"
    check_writable(
        json, html, junit, write_known, reads=[known, failed, *files_read(folder, outputs)]
    )
    subject = Subject(name, accuracy=accuracy or ())
    rerun = failures.read_failed(context, failed)
    failures.finish_if_nothing_failed(rerun, json, html, junit)
    accepted = acceptable(accept)
    if rerun and rerun.report.options:
        accepted = acceptable([*accepted, *rerun.report.options.accept])
        require |= rerun.report.options.require
    if rerun and not accuracy:
        subject.accuracy = rerun.report.backends[0].accuracy
    stop, entries = Event(), read_known(known)
    with on_signals(stop.set):  # an orderly stop, with a partial report
        report, checked = verify_outputs(
            folder, outputs, subject, stop, entries, require, rerun, accepted, bool(write_known)
        )
        finish(report, json, html, junit, failures.known_output(write_known, [checked], report))
