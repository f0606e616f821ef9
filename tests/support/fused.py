"""A plain reference with its inputs, and kernels that claim to compute the same."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import opspec
from opspec.spec.dtypes import round_to


@dataclass(frozen=True)
class Problem:
    name: str
    inputs: Callable  # from a generator to NumPy arrays
    reference: Callable
    correct: dict
    faulty: dict
    framework: str = "torch"

    def tensors(self, dtype, seed=0):
        ops, found = opspec.load(self.framework), []
        for array in self.inputs(np.random.default_rng(seed)):
            is_floating = array.dtype.kind == "f"
            found.append(ops.from_numpy(round_to(array, dtype) if is_floating else array))
            if is_floating and self.framework == "torch":
                found[-1].requires_grad_()
            elif is_floating and self.framework == "paddle":
                found[-1].stop_gradient = False
        return found


def normal(rng, *shape):
    return rng.standard_normal(shape)


def rows(rng, count, width):
    """Each with a mean and a spread of its own."""
    return (normal(rng, count, width) + normal(rng, count, 1)) * 10 ** rng.uniform(
        -1, 1, (count, 1)
    )
