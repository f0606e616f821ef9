"""Timing on a GPU, where a call returns before its work is done."""

import shutil
import subprocess
from collections.abc import Callable
from typing import Any

import numpy as np

from opspec import Ops
from opspec.runtime.trees import leaves
from opspec_conformance.bench.timing import Machine, Step, interleaved

# Steps are queued back to back, as in training, so that Python runs while the GPU does.
QUEUED = 10
COPIED_ELEMENTS, MATRIX_SIDE = 1 << 28, 4096


def queued(step: Step) -> Step:
    """Runs `step` QUEUED times, and waits for the tensors that it last returned."""

    def run() -> object:
        for _ in range(QUEUED - 1):
            step()
        tensor: Any = leaves(step())[0]
        return float(tensor[(0,) * tensor.ndim])  # reading it waits for its stream

    return run


def measure_machine(ops: Ops, threads: int, rounds: int) -> Machine:
    def seconds(step: Callable[[], Any]) -> float:
        return interleaved({"": queued(step)}, rounds + 2)[""] / QUEUED

    source = ops.from_numpy(np.ones(COPIED_ELEMENTS, np.float32))
    square = ops.from_numpy(np.ones((MATRIX_SIDE, MATRIX_SIDE), np.float32))
    copy = seconds(source.copy if ops.backend.framework == "jax" else source.clone)
    product = seconds(lambda: ops.linear(square, square))
    return Machine(_name(), threads, 8 * COPIED_ELEMENTS / copy, 2 * MATRIX_SIDE**3 / product)


def _name() -> str:
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    if shutil.which(query[0]):
        done = subprocess.run(query, capture_output=True, text=True, check=False)
        if done.returncode == 0:
            return " or ".join(dict.fromkeys(done.stdout.splitlines()))
    return "A CUDA GPU"
