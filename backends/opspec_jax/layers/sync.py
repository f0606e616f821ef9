"""Statistics shared along named axes, as under `shard_map`, `pmap` or `vmap`."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from opspec.adapter_kit import layers
from opspec.adapter_kit.composed import per_channel
from opspec.spec.layout import other_axes
from opspec_jax.backend.varying import vary, varying_axes, varying_in_any


class Shards:
    """The `Peers` along some named axes; with none, the shard is the whole batch."""

    def __init__(self, axes: tuple[Hashable, ...]) -> None:
        self.axes = axes
        self.size = int(lax.axis_size(axes)) if axes else 1

    def gather(self, table: Array) -> Array:
        # Adding zeros is exact, and unlike `all_gather` tells JAX that all shards get the same.
        place = lax.axis_index(self.axes) if self.axes else 0
        own = jnp.where((jnp.arange(self.size) == place)[:, None, None], table, 0)
        return self.add(own)

    def add(self, table: Array) -> Array:
        total: Array = lax.psum(table, self.axes) if self.axes else table
        return total

    def check_count(self, count: Array) -> None:
        """Too few values give NaN, as the count may be traced."""


class _PaddedPasses(layers.Passes):
    """Only the rows marked in `valid` count. The others have been set to zero."""

    valid: Array

    def moments(self, x: Array) -> Array:
        x, axes = self.xp.widen(x), other_axes(x.ndim, self.layout)
        count = jnp.broadcast_to(self.valid, x.shape).sum(axes, x.dtype)

        def mean_of(values: Array) -> Array:
            return jnp.where(self.valid, values, 0).sum(axes) / jnp.maximum(count, 1)

        rough = mean_of(x)
        centred = x - per_channel(rough, x, self.layout)
        rest = mean_of(centred)
        centred = centred - per_channel(rest, x, self.layout)
        return jnp.stack([count, rough + rest, mean_of(centred * centred) * count])


def normalise(
    passes: layers.Passes, shards: Shards, tensors: Sequence[Any], valid: Array | None
) -> tuple[Any, ...]:
    """A training call on one shard, with one collective in each pass."""
    x, weight, bias, *running = tensors
    varying = varying_in_any((x, weight, bias, valid))
    if shards.axes:
        varying |= varying_axes(lax.axis_index(shards.axes))
    # Parameters that all shards share take the joined sums, which saves JAX adding them up again.
    shared = frozenset(shards.axes)
    is_joined = shared <= varying and not shared & varying_in_any((weight, bias))
    weight, bias = (vary(p, varying - shared if is_joined else varying) for p in (weight, bias))

    def masked(array: Array, valid: Array | None) -> Array:
        return array if valid is None else jnp.where(valid, array, 0)

    def forward(x: Any, weight: Any, bias: Any, running: Any, valid: Any) -> Any:
        x, run = masked(x, valid), passes
        if valid is not None:
            run = _PaddedPasses(passes.lib, passes.attrs, passes.kernel, passes.peers)
            run.valid = valid
        y, *new, stats, count = run.forward(x, weight, bias, *running)
        y = masked(y, valid)
        return (y, *new), ((y if passes.keeps_output else x, weight, bias, stats), count, valid)

    def backward(residuals: Any, grads: Any) -> Any:
        saved, count, valid = residuals
        dx, own, joined = passes.input_gradient(masked(grads[0], valid), *saved, count=count)
        parameters = passes.parameter_gradients(joined if is_joined else own, *saved[1:3])
        return masked(dx, valid), *parameters, None, None

    function: Any = jax.custom_vjp(lambda *arguments: forward(*arguments)[0])
    function.defvjp(forward, backward)
    y, *new = function(vary(x, varying), weight, bias, lax.stop_gradient(running), valid)
    return y, *lax.stop_gradient(new)
