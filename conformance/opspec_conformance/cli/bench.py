"""`opspec bench`."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from opspec_conformance.cli.common import (
    Device,
    Json,
    console,
    errors,
    plain,
)
from opspec_conformance.cli.outputs import check_writable, conclude
from opspec_conformance.cli.progress import Progress

_DEFAULT_SUITES = ["core", "small", "middle", "steps"]


def _chosen(kind: str, names: list[str] | None, known: Collection[str]) -> list[str]:
    from opspec.errors import unknown_name
    from opspec.files import InputError

    for name in names or ():
        if name not in known:
            raise InputError(unknown_name(kind, name, known))
    return list(dict.fromkeys(names or known))


def bench(
    frameworks: Annotated[
        list[str] | None, typer.Argument(help="torch, paddle or jax. Default: those installed.")
    ] = None,
    op: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this op.")] = None,
    suite: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Default: core, small, middle and steps. Also resnet, mobilenet, odd, large, all.",
        ),
    ] = None,
    layout: Annotated[
        list[str] | None, typer.Option(metavar="NCHW|NHWC", help="Only this layout.")
    ] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="Default: one for each CPU.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each contender gets.")] = 5,
    compiled: Annotated[
        bool,
        typer.Option("--compile/--no-compile", help="Time torch.compile, which starts slowly."),
    ] = True,
    device: Device = None,
    tf32: Annotated[bool, typer.Option("--tf32", help="Allow TF32 on a GPU.")] = False,
    json: Json = None,
    markdown: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the table as Markdown.")
    ] = None,
) -> None:
    """Time the native kernels beside each framework's own: single ops and training steps."""
    from dataclasses import replace
    from json import dumps

    from rich.table import Table

    from opspec.files import InputError
    from opspec_conformance.bench import contenders, gpu, networks, problems, results, timing

    check_writable(json, markdown)
    suites = _chosen("suite", suite or _DEFAULT_SUITES, [*problems.SUITES, "steps", "all"])
    ops = _chosen("op", op, {problem.op for problem in problems.SUITES["core"]})
    layouts = _chosen("layout", [name.upper() for name in layout or ()], problems.LAYOUTS)
    chosen: list[problems.Workload | networks.Training] = [
        replace(problem, layout=order)
        for order in layouts
        for name in (problems.SUITES if "all" in suites else suites)
        for problem in problems.SUITES.get(name, ())
        if problem.op in ops
    ]
    if not op and {"steps", "all"} & {*suites}:
        orders = layouts if layout else ["NCHW"]  # as each step takes minutes to compile
        chosen += [replace(step, layout=order) for order in orders for step in networks.STEPS]
    wanted = _chosen("framework", frameworks, contenders.FRAMEWORKS)
    threads = timing.limit_threads(threads)
    field, missing = contenders.available(wanted, compiled, device or "cpu", tf32)
    if missing and (frameworks or not field):
        raise InputError(missing[0])
    if not chosen:
        raise InputError(f"the suites {', '.join(suites)} hold no {', '.join(ops)}")
    for reason in missing:
        errors.print(f"left out: {plain(reason)}")

    if field[0].device == "cpu":
        machine = timing.measure_machine(threads, rounds)
    else:
        machine = gpu.measure_machine(field[0].load(), threads, rounds)
    measured = []
    with suppress(KeyboardInterrupt), Progress() as progress:
        advance = progress.begin("timing", len(chosen))
        for problem in chosen:
            measured.append(results.measure(problem, field, machine, rounds))
            advance()

    def show() -> None:
        table = Table(*results.headings(field), box=None, pad_edge=False)
        for column in table.columns[2:]:
            column.justify = "right"
        for result in measured:
            table.add_row(*results.cells(result, field))
        console.print(
            f"{results.describe(machine)}.\n"
            "Milliseconds in float32, for forward plus backward or for a whole step.\n"
        )
        table.width = console.measure(table, options=console.options.update_width(400)).maximum
        console.print(table, crop=False)
        if len(measured) < len(chosen):
            console.print(f"Interrupted after {len(measured)} of {len(chosen)} problems.")

    conclude(
        2 * (len(measured) < len(chosen)),
        show,
        (json, lambda: dumps(results.as_json(machine, measured), indent=1)),
        (markdown, lambda: results.as_markdown(machine, measured, field)),
    )
