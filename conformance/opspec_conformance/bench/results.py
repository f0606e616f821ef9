"""Runs the problems and lays out their times."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from opspec import Unsupported
from opspec_conformance.bench import gpu, training
from opspec_conformance.bench.contenders import Contender, make_arrays, make_step
from opspec_conformance.bench.networks import Training, workloads
from opspec_conformance.bench.problems import Workload
from opspec_conformance.bench.timing import Machine, interleaved

FORMAT = 1


@dataclass(frozen=True)
class Result:
    """Seconds for forward plus backward, by contender; one that lacks the op is left out."""

    problem: str
    layout: str
    seconds: dict[str, float]
    machine_seconds: float  # what the op's bytes take to copy, or its products to multiply


def measure(
    problem: Workload | Training, field: Sequence[Contender], machine: Machine, rounds: int
) -> Result:
    if isinstance(problem, Training):
        parts, make = list(workloads(problem.layers)), partial(training.make_step, problem=problem)
    else:
        parts, make = [problem], partial(make_step, problem=problem, arrays=make_arrays(problem))
    steps = {}
    for contender in field:
        try:
            steps[contender.label] = make(contender)
        except Unsupported:
            continue
    limit = sum(
        max(part.least_bytes / machine.copy_bytes_per_second, part.flops / machine.matrix_flops)
        for part in parts
    )
    if field[0].device == "cpu":
        return Result(problem.label, problem.layout, interleaved(steps, rounds), limit)
    batches = interleaved({name: gpu.queued(step) for name, step in steps.items()}, rounds)
    seconds = {name: batch / gpu.QUEUED for name, batch in batches.items()}
    return Result(problem.label, problem.layout, seconds, limit)


def headings(field: Sequence[Contender]) -> list[str]:
    return ["Problem", "Layout", "Machine", *(contender.label for contender in field)]


def cells(result: Result, field: Sequence[Contender]) -> list[str]:
    """Milliseconds. Ours come with their speed over each stock column of the same framework."""
    row = [result.problem, result.layout, _milliseconds(result.machine_seconds)]
    for contender in field:
        own = result.seconds.get(contender.label)
        if own is None:
            row.append("unsupported")
            continue
        peers = [c.label for c in field if c.framework == contender.framework and not c.is_native]
        ratios = [f"{result.seconds[peer] / own:.2f}x" for peer in peers if peer in result.seconds]
        shown = f" ({', '.join(ratios)})" if contender.is_native and ratios else ""
        row.append(_milliseconds(own) + shown)
    return row


def _milliseconds(seconds: float) -> str:
    decimals = sum(seconds < limit for limit in (0.001, 0.01, 0.1))
    return f"{seconds * 1e3:.{decimals}f}"


def describe(machine: Machine) -> str:
    return (
        f"{machine.processor}, {machine.threads} threads: copies at "
        f"{machine.copy_bytes_per_second / 1e9:.0f} GB/s (read plus written) and multiplies "
        f"matrices at {machine.matrix_flops / 1e9:.0f} GFLOP/s"
    )


def as_json(machine: Machine, results: Sequence[Result]) -> dict[str, Any]:
    return {
        "kind": "benchmark report",
        "format": FORMAT,
        "machine": asdict(machine),
        "results": list(map(asdict, results)),
    }


def as_markdown(machine: Machine, results: Sequence[Result], field: Sequence[Contender]) -> str:
    rows = [headings(field), ["---"] * 2 + ["--:"] * (1 + len(field))]
    rows += [cells(result, field) for result in results]
    return f"{describe(machine)}.\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)
