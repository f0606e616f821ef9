"""`opspec replay`"""

from pathlib import Path
from typing import Annotated

import typer

from opspec_conformance.cli.common import Device, Tf32, console, plain
from opspec_conformance.cli.selecting import Timeout


def replay(
    file: Annotated[Path, typer.Argument(help="A case that check or resnet saved.")],
    backend: Annotated[str, typer.Argument(help="A name, package.module:Class or file.py:Class.")],
    timeout: Timeout = 600,
    device: Device = None,
    tf32: Tf32 = False,
) -> None:
    """Run a saved case again."""
    from opspec.files import InputError
    from opspec_conformance.casefile import load_problem
    from opspec_conformance.check.serve import Target
    from opspec_conformance.check.worker import Limits, Worker

    if file.suffix == ".py":
        case = file.with_suffix(".safetensors")
        raise InputError(f"{file}: run a saved script with Python, or replay {case}")
    problem = load_problem(file)
    with Worker(Target(backend, device, tf32), Limits(timeout, gigabytes=16)) as worker:
        outcome = worker.run(problem)
    summary = {
        "pass": f"at most {outcome.share:.1%} of a bound was used",
        "vacuous": "the bound of this case proves nothing",
    }.get(outcome.status, outcome.cause or outcome.symptom)
    console.print(plain(f"{problem}\n{outcome.status}: {summary}\n{outcome.message}".strip()))
    raise typer.Exit(1 if outcome.is_bad else 0 if outcome.status == "pass" else 2)
