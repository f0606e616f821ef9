"""`opspec resnet`"""

import math
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from opspec_conformance.cli.common import (
    Accept,
    Device,
    Html,
    Json,
    Tf32,
    console,
)
from opspec_conformance.cli.outputs import Saved, backend_files, check_writable, conclude
from opspec_conformance.cli.progress import Progress

_FRAMEWORKS = ("torch", "paddle", "jax")
_STEP_SECONDS, _PIXELS_IN_THAT_TIME = 600, 4 * 224 * 224


def _option(text: str, metavar: str = "N") -> Any:
    return typer.Option(help=text, metavar=metavar, show_default=False)


def resnet(
    backends: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[BACKEND]...", help="Default: torch, paddle and jax, if installed."
        ),
    ] = None,
    depth: Annotated[
        int | None, _option("18, 34, 50, 101 or 152. Default: 50; jax alone, 18.")
    ] = None,
    width: Annotated[int | None, _option("Channels of the first stage. Default: 64.")] = None,
    batch: Annotated[int | None, _option("Images in a batch. Default: 4.")] = None,
    size: Annotated[int | None, _option("Height and width of an image. Default: 64.")] = None,
    steps: Annotated[int | None, _option("Training steps. Default: 2.")] = None,
    classes: Annotated[int | None, _option("Default: the weights', the data's or 102.")] = None,
    variant: Annotated[
        str | None, _option("all-ops adds pad, hswish and inplace_abn.", "classic|all-ops")
    ] = None,
    optimizer: Annotated[
        str | None, _option("momentum adds weight decay and a falling rate.", "sgd|momentum")
    ] = None,
    dtype: Annotated[
        str | None,
        _option("mixed keeps float32 weights beside bfloat16.", "float32|bfloat16|mixed"),
    ] = None,
    lr: Annotated[float | None, _option("Learning rate. Default: 0.01.", "RATE")] = None,
    seed: Annotated[int | None, _option("Seeds the weights and the data. Default: 0.")] = None,
    mode: Annotated[
        list[str] | None,
        _option("A graph mode, or eager for none; repeatable. Default: all but inductor.", "NAME"),
    ] = None,
    full: Annotated[
        bool, typer.Option("--full", help="The classic test: batch 8, 224x224, ten steps.")
    ] = False,
    reference: Annotated[
        bool | None,
        typer.Option(help="Also judge eager mode against the reference. Default: unless --full."),
    ] = None,
    weights: Annotated[
        str | None, _option("A safetensors file or a Hugging Face name.", "FILE|NAME")
    ] = None,
    data: Annotated[Path | None, _option("A folder of class folders, or an .npz.", "PATH")] = None,
    save_baseline: Annotated[Path | None, _option("Record a passing run.", "FILE")] = None,
    baseline: Annotated[Path | None, _option("Repeat a recorded run and compare.", "FILE")] = None,
    cases: Annotated[
        Path, _option("Where to save a failing call. Default: opspec-failures.", "FOLDER")
    ] = Path("opspec-failures"),
    timeout: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            min=0.001,
            help="Limit for one step in one mode. Default: 600, and more for a large batch.",
        ),
    ] = None,
    device: Device = None,
    tf32: Tf32 = False,
    accept: Accept = None,
    json: Json = None,
    html: Html = None,
) -> None:
    """Train a ResNet eagerly and as a graph, and name the first layer that is wrong."""
    from opspec.files import InputError
    from opspec_conformance.causes.catalogue import acceptable
    from opspec_conformance.engine.outcome import Verdict
    from opspec_conformance.formats import documents
    from opspec_conformance.resnet import report as reporting
    from opspec_conformance.resnet.run import Request, run
    from opspec_conformance.resnet.settings import MAX_PIXELS
    from opspec_conformance.workers.launch import tune_for_judging
    from opspec_conformance.workers.target import Target
    from opspec_conformance.workers.worker import Limits, Worker

    inputs = [baseline, weights, data, *_images(data), *backend_files(backends or ())]
    check_writable(
        json, html, save_baseline, reads=inputs, saves=Saved(cases, r"resnet-.*\.safetensors")
    )
    if not backends:
        backends = [name for name in _FRAMEWORKS if find_spec(name)]
        if not backends:
            raise InputError(
                "no framework is installed: pip install 'opspec[all]', or name a backend"
            )
        for name in _FRAMEWORKS:
            if name not in backends:
                console.print(f"{name} is not installed, and is not checked")

    settings = {"depth": depth, "batch": batch, "size": size, "steps": steps, "classes": classes}
    options = settings | {
        "width": width,
        "variant": variant,
        "optimizer": optimizer,
        "lr": lr,
        "seed": seed,
        "dtype": dtype,
    }
    given = {name: value for name, value in options.items() if value is not None}
    request = Request(
        given, mode or (), full, reference, weights, data, cases, baseline, save_baseline
    )
    request.accept = acceptable(accept)
    # A baseline brings its own sizes, which may be the largest.
    pixels = MAX_PIXELS if baseline else (batch or 8) * (size or (224 if full else 64)) ** 2
    limits = Limits.of(timeout, math.inf, _STEP_SECONDS * max(1, pixels / _PIXELS_IN_THAT_TIME))
    tune_for_judging()
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(Worker(Target(name, device, tf32), limits))
            for name in backends
        }
        report = run(workers, request, stack.enter_context(Progress()).show)
    conclude(
        Verdict.of([report.status]) or (Verdict.UNDECIDED if report.baseline_lost else 0),
        lambda: reporting.print_report(report, console),
        (json, lambda: documents.dumps(report.to_json(), indent=1) + "\n"),
        (html, lambda: reporting.html(report)),
    )


def _images(data: Path | None) -> list[Path]:
    """All in a folder of images, but the reports that an earlier run may have left there."""
    files = data.glob("*/**/*") if data else ()
    return [file for file in files if file.suffix not in (".json", ".html")]
