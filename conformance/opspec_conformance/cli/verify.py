"""`opspec verify`"""

from pathlib import Path
from threading import Event
from typing import Annotated

import typer

from opspec_conformance.cli.common import Accuracy, Html, Json
from opspec_conformance.cli.outputs import check_writable
from opspec_conformance.cli.selecting import Junit, finish
from opspec_conformance.engine.signals import on_signals


def verify(
    folder: Annotated[Path, typer.Argument(help="What export wrote.")],
    outputs: Annotated[
        Path | None, typer.Argument(help="The backend's results. Default: FOLDER/outputs.")
    ] = None,
    name: Annotated[str, typer.Option(help="The backend's name in reports.")] = "external",
    accuracy: Accuracy = None,
    json: Json = None,
    html: Html = None,
    junit: Junit = None,
) -> None:
    """Judge the results that a backend wrote for exported cases."""
    from opspec_conformance.check.report import Subject
    from opspec_conformance.check.verify import files_read
    from opspec_conformance.check.verify import verify as verify_outputs

    outputs = outputs or folder / "outputs"
    check_writable(json, html, junit, reads=files_read(folder, outputs))
    subject = Subject(name, accuracy=accuracy or ())
    stop = Event()
    with on_signals(stop.set):  # an orderly stop, with a partial report
        finish(verify_outputs(folder, outputs, subject, stop), json, html, junit)
