"""What several ops use."""

from typing import Any

from jax import Array

from opspec.adapter_kit.bindings import Kernel, correction
from opspec.spec.dtypes import HALVES
from opspec_jax.backend.arrays import JAX

SUMS_NOTHING = "neither it nor its gradient sums"


@correction
def sums_in_float32(kernel: Kernel, /, *arrays: Array | None, **attrs: Any) -> Any:
    """Autodiff's transposes add half-precision terms up in the half type."""
    for array in arrays:
        if array is not None and array.dtype.name in HALVES:
            return kernel(*map(JAX.widen, arrays), **attrs).astype(array.dtype)
    return kernel(*arrays, **attrs)
