"""The options that choose cases and reports, which several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from opspec_conformance.cli.common import console
from opspec_conformance.cli.outputs import Output, conclude

if TYPE_CHECKING:
    from opspec_conformance.check.report import CheckReport

Names = list[str] | None
Op = Annotated[Names, typer.Option("--op", metavar="NAME", help="Only this op. Repeatable.")]
Dtype = Annotated[Names, typer.Option("--dtype", metavar="NAME", help="Only this dtype.")]
Stratum = Annotated[
    Names,
    typer.Option(
        "--stratum",
        metavar="NAME",
        help="Only this kind of case, such as attrs, memory, sizes, values or graph. It is the "
        "third part of a case's id.",
    ),
]
Case = Annotated[Names, typer.Option("--case", metavar="ID", help="Only this case id or glob.")]
Seed = Annotated[int, typer.Option("--seed", metavar="N", help="Seed of the cases' values.")]
Quick = Annotated[bool, typer.Option("--quick", help="Only a small, varied sample of the cases.")]
Shapes = Annotated[
    list[Path] | None,
    typer.Option("--shapes", metavar="FILE", help="Add a recorded model's calls. Repeatable."),
]
Junit = Annotated[Path | None, typer.Option("--junit", metavar="FILE", help="Write JUnit XML.")]
Timeout = Annotated[
    float | None,
    typer.Option("--timeout", metavar="SECONDS", min=0.001, help="Limit for a case, or to load."),
]


def finish(
    report: "CheckReport", json: Path | None, html: Path | None, junit: Path | None, *more: Output
) -> NoReturn:
    from opspec_conformance.check import render

    conclude(
        report.verdict,
        lambda: render.show(report, console),
        (json, report.to_json),
        (html, lambda: render.to_html(report)),
        (junit, lambda: render.to_junit(report)),
        *more,
    )
