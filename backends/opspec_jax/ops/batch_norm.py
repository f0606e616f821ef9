from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from opspec.adapter_kit import composed
from opspec.adapter_kit.bindings import Binding, correction
from opspec.spec.layout import other_axes
from opspec_jax.backend.arrays import JAX


def stock(x: Array, weight: Array | None, bias: Array | None, *running: Any, **attrs: Any) -> Any:
    layout, eps = attrs["layout"], attrs["eps"]
    axes = other_axes(x.ndim, layout)
    given = [None, None]
    if not attrs["training"]:
        given = [composed.per_channel(old, x, layout) for old in running]
    unit = jax.nn.standardize(x, axes, given[0], given[1], eps)
    y = composed.affine(unit, jnp.ones((), x.dtype), weight, bias, layout).astype(x.dtype)
    batch = JAX.widen(x.mean(axes)), JAX.widen(x.var(axes))
    return y, *composed.running_statistics(JAX, x, (running[0], running[1]), batch, **attrs)


@correction
def two_pass_variance(*arrays: Array | None, **attrs: Any) -> Any:
    """`standardize` takes the variance in one pass, which cancels when the mean is large."""
    return composed.batch_norm(JAX, *arrays, **attrs)


BATCH_NORM = Binding("batch_norm", stock, two_pass_variance, own_halves=composed.WIDENS)
