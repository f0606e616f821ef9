"""`opspec merge`"""

from pathlib import Path
from typing import Annotated

import typer

from opspec_conformance.cli.common import Html, Json, errors, plain
from opspec_conformance.cli.outputs import check_writable, identity
from opspec_conformance.cli.selecting import Junit, finish


def merge(
    reports: Annotated[list[Path], typer.Argument(help="Files that check --json wrote.")],
    known: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Report its entries that are outdated.")
    ] = None,
    json: Json = None,
    html: Html = None,
    junit: Junit = None,
) -> None:
    """Join the reports of several shards or backends."""
    from opspec_conformance.check import merge as merging
    from opspec_conformance.check.known import read_known
    from opspec_conformance.check.report import CheckReport
    from opspec_conformance.check.stale import stale

    files = {identity(path): path for path in reports}  # so that none counts twice
    read = {path: CheckReport.read(path) for path in files.values()}
    outdated = merging.outdated(read, files.get(identity(json)) if json else None)
    overwritten = json and identity(json)
    inputs = [path for path in read if path not in outdated or identity(path) != overwritten]
    check_writable(json, html, junit, reads=[known, *inputs])
    for path in outdated:
        errors.print(plain(f"left out {path}, an earlier merge that the other reports replace"))
        del read[path]
    merged = merging.merge(read)
    merged.notes += stale(read_known(known), merged)
    finish(merged, json, html, junit)
