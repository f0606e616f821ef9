"""JAX's spelling of the functions that `opspec.adapter_kit.composed` needs."""

import math

import jax
import jax.numpy as jnp

from opspec.adapter_kit.composed import Arrays

JAX = Arrays(
    dtype=lambda x: x.dtype.name,
    cast=lambda x, name: x.astype(name),
    sum=lambda x, axes: x.sum(axes),
    count=lambda x, axes: jnp.asarray(math.prod(x.shape[axis] for axis in axes), x.dtype),
    detach=jax.lax.stop_gradient,
    where=jnp.where,
    rsqrt=jax.lax.rsqrt,
    expm1=jnp.expm1,
    log1p=jnp.log1p,
)
