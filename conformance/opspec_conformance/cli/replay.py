"""`opspec replay`"""

from pathlib import Path
from typing import Annotated

import typer

from opspec_conformance.cli.common import Accept, Accuracy, Device, Tf32, console, plain
from opspec_conformance.cli.selecting import Timeout


def replay(
    file: Annotated[Path, typer.Argument(help="A case that check or resnet saved.")],
    backend: Annotated[str, typer.Argument(help="A name, package.module:Class or file.py:Class.")],
    timeout: Timeout = None,
    device: Device = None,
    tf32: Tf32 = False,
    accuracy: Accuracy = None,
    accept: Accept = None,
) -> None:
    """Run a saved case again."""
    from opspec.files import InputError
    from opspec_conformance.causes.catalogue import acceptable, unused
    from opspec_conformance.check.worker import CaseWorker
    from opspec_conformance.engine.outcome import Status, Verdict
    from opspec_conformance.formats.casefile import load_call
    from opspec_conformance.workers.target import Target
    from opspec_conformance.workers.worker import Limits

    if file.suffix == ".py":
        case = file.with_suffix(".safetensors")
        raise InputError(f"{file}: run a saved script with Python, or replay {case}")
    target = Target(backend, device, tf32, tuple(accuracy or ()), acceptable(accept))
    with CaseWorker(target, Limits.of(timeout, 16, usual_seconds=600)) as worker:
        worker.start()  # first, as the backend's code may declare the op
        call = load_call(file)
        outcome = worker.run(call)
    summary = {
        Status.PASS: f"the largest error is {outcome.share:.1%} of its bound",
        Status.VACUOUS: "the bound is too wide here to prove anything",
        Status.ACCEPTED: "the results are right apart from an accepted cause",
    }.get(outcome.status, outcome.title)
    console.print(plain(f"{call}\n{outcome.status}: {summary}\n{outcome.full_message}".strip()))
    if call.grad is not None and outcome.findings and not outcome.gradients:
        console.print("only forward results were checked, no gradients")
    for line in unused(target.accept, [cause.id for cause in outcome.accepted]):
        console.print(line)
    raise typer.Exit(Verdict.of([outcome.status]))
