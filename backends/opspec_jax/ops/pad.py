from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from opspec.adapter_kit.bindings import Binding, correction
from opspec.adapter_kit.positions import Widths
from opspec.ops.pad import source_positions
from opspec_jax.ops._shared import sums_in_float32


def stock(x: Array, *, widths: Widths, mode: str, value: float) -> Array:
    if mode == "constant":
        return lax.pad(x, jnp.asarray(value, x.dtype), [(b, a, 0) for b, a in widths])
    return jnp.pad(x, widths, mode)


@correction
def pad_by_index(x: Array, widths: Widths, mode: str) -> Array:
    """`jnp.pad` unrolls a copy for each period of a wide pad, and refuses rank 0."""
    for axis, (before, after) in enumerate(widths):
        if before or after:
            positions = jnp.arange(-before, x.shape[axis] + after)
            x = jnp.take(x, source_positions(positions, x.shape[axis], mode), axis, mode="clip")
    return x


def corrected(x: Array, *, widths: Widths, mode: str, value: float) -> Any:
    if mode == "constant":
        return stock(x, widths=widths, mode=mode, value=value)
    return sums_in_float32(pad_by_index, x, widths=widths, mode=mode)


PAD = Binding("pad", stock, corrected, own_halves="a constant pad sums nothing")
