"""Clocks: interleaved medians, and what the machine itself can do."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from opspec.files import InputError

Step = Callable[[], object]

_TURN_SECONDS, _LONG_SECONDS = 0.04, 2.0
_SETTLE_SECONDS = 0.02  # for the last contender's idle threads to stop spinning


def _seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def interleaved(steps: Mapping[str, Step], rounds: int) -> dict[str, float]:
    """Each step's median seconds. They take turns, so that a drifting machine favours none.

    A turn repeats its step, as a training loop does. It keeps the median, since the best call
    would be one that happened to fault in no memory. The first call finds the threads, caches and
    heap as another contender left them, so it counts only if it is too long to repeat.
    """
    turns: dict[str, list[float]] = {name: [] for name in steps}
    for step in steps.values():
        step()  # grows the heap to what the steps need together
    for _ in range(rounds):
        for name, step in steps.items():
            time.sleep(_SETTLE_SECONDS)
            times = [_seconds(step)]
            deadline = time.perf_counter() + _TURN_SECONDS
            while times[0] < _LONG_SECONDS and (len(times) < 3 or time.perf_counter() < deadline):
                times.append(_seconds(step))
            turns[name].append(statistics.median(times[1:] or times))
    return {name: statistics.median(times) for name, times in turns.items()}


def limit_threads(threads: int | None) -> int:
    """Give every library the same threads. It must run before any framework is imported."""
    can_pin = hasattr(os, "sched_setaffinity")
    cpus = sorted(os.sched_getaffinity(0)) if can_pin else list(range(os.cpu_count() or 1))
    if threads is not None and threads != len(cpus):
        if not can_pin or threads > len(cpus):
            raise InputError(f"cannot run on {threads} CPUs; this process has {len(cpus)}")
        for task in Path("/proc/self/task").iterdir():  # XLA sizes its pool by affinity alone
            os.sched_setaffinity(int(task.name), cpus[:threads])
    for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPSPEC_NUM_THREADS"):
        os.environ[variable] = str(threads or len(cpus))
    return threads or len(cpus)


@dataclass(frozen=True)
class Machine:
    processor: str
    threads: int
    copy_bytes_per_second: float  # bytes read plus bytes written
    matrix_flops: float


def measure_machine(threads: int, rounds: int) -> Machine:
    source, square = np.ones(1 << 26, np.float32), np.ones((2048, 2048), np.float32)
    parts = np.array_split(np.zeros_like(source), threads), np.array_split(source, threads)
    with ThreadPoolExecutor(threads) as pool:
        copy = interleaved({"": lambda: list(pool.map(np.copyto, *parts))}, rounds + 2)[""]
    product = interleaved({"": lambda: square @ square}, rounds + 2)[""]
    return Machine(_processor(), threads, 2 * source.nbytes / copy, 2 * len(square) ** 3 / product)


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
