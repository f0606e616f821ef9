"""Functions to build JAX layers from. They use our kernels where the device has them."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import opspec
from opspec.adapter_kit import layers
from opspec.errors import SpecError
from opspec.ops import OPS
from opspec.runtime.frameworks import is_traced
from opspec.spec.layout import other_axes
from opspec.spec.op import Attrs, Op
from opspec_jax.backend.arrays import JAX
from opspec_jax.backend.varying import alike
from opspec_jax.layers import sync
from opspec_native import calls, gpus

__all__ = ["batch_norm", "hswish", "inplace_abn"]

_STOCK, _NATIVE = opspec.load("jax"), layers.native_ops("jax")
if _NATIVE is not None:
    from opspec_jax.native import kernels as native_kernels

_LIBRARY = layers.Library(JAX, jnp.stack, jnp.zeros_like)


def hswish(x: ArrayLike) -> Any:
    """`x * clip(x + 3, 0, 6) / 6`. It keeps only its input for backward."""
    ops, x = _ops(), _as_array(x)
    return ops.hswish(x) if ops is _NATIVE else jax.checkpoint(ops.hswish)(x)


def inplace_abn(
    *args: Any, axis_name: Hashable | None = None, count: ArrayLike | None = None, **kwargs: Any
) -> tuple[Any, ...]:
    """`opspec.inplace_abn`, with statistics over every shard along `axis_name`.

    `axis_name` is a name or a tuple of names. `count` says how many of this shard's first rows are
    valid; the other rows may hold anything, and their outputs and gradients are zero.
    Returns `(y, running_mean, running_var)`.
    """
    return _normalise(OPS["inplace_abn"], args, kwargs, axis_name, count)


def batch_norm(
    *args: Any, axis_name: Hashable | None = None, count: ArrayLike | None = None, **kwargs: Any
) -> tuple[Any, ...]:
    """`opspec.batch_norm`, with the `axis_name` and `count` of `inplace_abn`."""
    return _normalise(OPS["batch_norm"], args, kwargs, axis_name, count)


def _ops() -> opspec.Ops:
    if _NATIVE is None:
        return _STOCK
    if jax.default_backend() == "gpu":
        indices = (device.local_hardware_id for device in jax.local_devices())
        return _NATIVE if all(map(gpus.usable_or_warn, indices)) else _STOCK
    return _NATIVE if jax.default_backend() == "cpu" else _STOCK


def _as_array(value: Any) -> Any:
    """JAX's own functions take NumPy arrays too, and restored checkpoints hold them."""
    return jnp.asarray(value) if isinstance(value, np.ndarray) else value


def _kernel(name: str, attrs: Attrs, inputs: Sequence[Any], into: Any, skip: int) -> Sequence[Any]:
    return native_kernels.run(calls.norm(**attrs).step(name, skip), inputs)


def _normalise(op: Op, args: Any, kwargs: Any, axis_name: Any, count: Any) -> tuple[Any, ...]:
    tensors, attrs = op.arguments(*args, **kwargs)
    ops, tensors = _ops(), tuple(map(_as_array, tensors))
    is_shard = axis_name is not None or count is not None
    attrs = layers.check(op, ops, tensors, attrs, is_shard=is_shard)
    x = tensors[0]
    with ops.backend.scope(x):
        valid = None if count is None else _valid_rows(op, x, count)
        if not (is_shard and attrs["training"]):
            x = x if valid is None else jnp.where(valid, x, 0)
            y, *running = _locally(op, (x, *tensors[1:]), attrs)
            return y if valid is None else jnp.where(valid, y, 0), *running
        names = tuple(axis_name) if isinstance(axis_name, (tuple, list)) else (axis_name,)
        shards = sync.Shards(() if axis_name is None else names)
        rows = len(x) if count is None or is_traced(count) or shards.axes else int(count)
        each = math.prod(x.shape[axis] for axis in other_axes(x.ndim, attrs["layout"])[1:])
        most = shards.size * rows * each
        op.require(most >= 2, "count", values_in_all_shards=most)
        passes = layers.Passes(_LIBRARY, attrs, _kernel if ops is _NATIVE else None, shards)
        return sync.normalise(passes, shards, tensors, valid)


def _locally(op: Op, tensors: Sequence[Any], attrs: Attrs) -> Any:
    return getattr(_ops(), op.name)(*alike(tensors[:3]), *tensors[3:], **attrs)


def _valid_rows(op: Op, x: jax.Array, count: ArrayLike) -> jax.Array:
    """A mask that broadcasts against `x`."""
    rows = jnp.asarray(count)
    fits = rows.size == 1 and jnp.issubdtype(rows.dtype, jnp.integer)
    if not fits or not (is_traced(count) or 0 <= np.asarray(count).item() <= len(x)):
        raise SpecError(f"{op.name}: count is one integer from 0 to {len(x)}; got {count!r}")
    return (jnp.arange(len(x)) < rows.reshape(())).reshape(-1, *[1] * (x.ndim - 1))
