"""`opspec merge`"""

from pathlib import Path
from typing import Annotated

import typer

from opspec_conformance.cli.common import Html, Json, check_writable
from opspec_conformance.cli.selecting import Junit, finish


def merge(
    reports: Annotated[list[Path], typer.Argument(help="Files that check --json wrote.")],
    known: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Report this file's stale entries.")
    ] = None,
    json: Json = None,
    html: Html = None,
    junit: Junit = None,
) -> None:
    """Join the reports of several shards or backends."""
    from opspec_conformance.check import merge as merging
    from opspec_conformance.check.known import read_known, stale
    from opspec_conformance.check.report import CheckReport

    check_writable(json, html, junit)
    read = {path: CheckReport.read(path) for path in reports}
    for path in merging.outdated(read, json):
        del read[path]
    merged = merging.merge(read)
    merged.notes += stale(read_known(known), merged.results)
    finish(merged, json, html, junit)
