"""Statistics shared along named axes, as under `shard_map`, `pmap` or `vmap`."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from opspec.adapter_kit import layers
from opspec.adapter_kit.composed import per_channel
from opspec.spec.layout import other_axes


class Shards:
    """The `Peers` along some named axes; with none, the shard is the whole batch."""

    def __init__(self, axes: tuple[Hashable, ...]) -> None:
        self.axes = axes
        self.size = int(lax.axis_size(axes)) if axes else 1

    def gather(self, table: Any) -> Any:
        # Adding zeros is exact, and unlike `all_gather` tells JAX that all shards get the same.
        place = lax.axis_index(self.axes) if self.axes else 0
        return self.add(jnp.where((jnp.arange(self.size) == place)[:, None, None], table, 0))

    def add(self, table: Any) -> Any:
        return lax.psum(table, self.axes) if self.axes else table

    def check_count(self, count: Any) -> None:
        """Too few values give NaN, as the count may be traced."""


class _PaddedPasses(layers.Passes):
    """Only the rows marked in `valid` count. The others have been set to zero."""

    valid: Any

    def moments(self, x: Any) -> Any:
        x, axes = self.xp.widen(x), other_axes(x.ndim, self.layout)
        count = jnp.broadcast_to(self.valid, x.shape).sum(axes, x.dtype)

        def mean_of(values: Any) -> Any:
            return jnp.where(self.valid, values, 0).sum(axes) / jnp.maximum(count, 1)

        rough = mean_of(x)
        centred = x - per_channel(rough, x, self.layout)
        rest = mean_of(centred)
        centred = centred - per_channel(rest, x, self.layout)
        return jnp.stack([count, rough + rest, mean_of(centred * centred) * count])


def _varying_axes(array: Any) -> frozenset[Hashable]:
    """The axes of a `shard_map` along which an array is known to differ."""
    kind: Any = jax.typeof(array)
    return frozenset(kind.mat.varying if hasattr(kind, "mat") else kind.vma)


def _vary(array: Any, axes: frozenset[Hashable]) -> Any:
    missing = () if array is None else tuple(axes - _varying_axes(array))
    return lax.pcast(array, missing, to="varying") if missing else array


def _varying_in_any(arrays: Any) -> frozenset[Hashable]:
    return frozenset[Hashable]().union(*(_varying_axes(a) for a in arrays if a is not None))


def alike(arrays: Any) -> list[Any]:
    """The arrays, all marked to differ along the same axes, which a custom gradient needs."""
    return [_vary(array, _varying_in_any(arrays)) for array in arrays]


def normalise(passes: layers.Passes, shards: Shards, tensors: Any, valid: Any) -> tuple[Any, ...]:
    """A training call on one shard, with one collective in each pass."""
    x, weight, bias, *running = tensors
    varying = _varying_in_any((x, weight, bias, valid))
    if shards.axes:
        varying |= _varying_axes(lax.axis_index(shards.axes))
    # Parameters that all shards share take the joined sums, which saves JAX adding them up again.
    shared = frozenset(shards.axes)
    is_joined = shared <= varying and not shared & _varying_in_any((weight, bias))
    weight, bias = (_vary(p, varying - shared if is_joined else varying) for p in (weight, bias))

    def masked(array: Any, valid: Any) -> Any:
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
    y, *new = function(_vary(x, varying), weight, bias, lax.stop_gradient(running), valid)
    return y, *lax.stop_gradient(new)
