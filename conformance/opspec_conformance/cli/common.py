"""What the commands share: the console and common options."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from opspec_conformance.reporting.text import plain

__all__ = [
    "Accept",
    "Accuracy",
    "Device",
    "Html",
    "Json",
    "Tf32",
    "console",
    "errors",
    "plain",
]

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
errors = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

Json = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Write a JSON report.")]
Html = Annotated[Path | None, typer.Option("--html", metavar="FILE", help="Write an HTML report.")]
Device = Annotated[
    str | None,
    typer.Option("--device", metavar="NAME", help="Where to run: cpu, cuda, cuda:1, mps, xpu..."),
]
Tf32 = Annotated[bool, typer.Option("--tf32", help="Allow TF32, and its larger errors.")]
Accept = Annotated[
    list[str] | None,
    typer.Option(
        "--accept",
        metavar="ID",
        help="Allow one known difference, by the id that reports print in brackets, such as "
        "biased-variance. Repeatable.",
    ),
]


def _known_accuracies(names: list[str] | None) -> list[str]:
    from opspec.errors import unknown_name
    from opspec.files import InputError
    from opspec.spec.rounding import ACCURACIES

    for name in names or ():
        if name not in ACCURACIES:
            raise InputError(unknown_name("accuracy", name, ACCURACIES))
    return list(dict.fromkeys(names or ()))


Accuracy = Annotated[
    list[str] | None,
    typer.Option(
        "--accuracy",
        metavar="NAME",
        callback=_known_accuracies,
        help="How the backend computes. tf32, fast-math, fft, winograd and winograd-large widen "
        "the error bounds; rounds-once demands that half types be computed in float32.",
    ),
]
