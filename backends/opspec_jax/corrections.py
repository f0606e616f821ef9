"""Where JAX's own ops miss the spec. Each public function is one named correction."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from opspec.adapter_kit import composed
from opspec.ops.pad import source_positions
from opspec.spec.layout import channel_axis, spatial_axes, spatial_size
from opspec_jax.backend.arrays import JAX
from opspec_jax.stock import window_arguments


def sums_in_float32(op: Callable[..., Any], x: Any, *others: Any, **attrs: Any) -> Any:
    """Autodiff's transposes add half-precision terms up in the half type."""
    return op(JAX.widen(x), *map(JAX.widen, others), **attrs).astype(x.dtype)


def conv_group_by_group(
    op: Callable[..., Any], x: Any, weight: Any, bias: Any, *, groups: int, **attrs: Any
) -> Any:
    """A grouped convolution is run as a dense one, for the weight gradient and in float64.

    That takes memory in the square of the number of groups, and spreads NaN between them.
    """
    axis = channel_axis(4, attrs["layout"])
    images = x.reshape(*x.shape[:axis], groups, weight.shape[1], *x.shape[axis + 1 :])
    filters = weight.reshape(groups, -1, *weight.shape[1:])
    y = lax.map(
        lambda pair: op(*pair, None, groups=1, **attrs), (jnp.moveaxis(images, axis, 0), filters)
    )
    y = lax.collapse(jnp.moveaxis(y, 0, axis), axis, axis + 2)
    return y if bias is None else y + composed.per_channel(bias, y, attrs["layout"])


def pad_by_index(x: Any, widths: Any, mode: str) -> Any:
    """`jnp.pad` unrolls a copy for each period of a wide pad, and refuses rank 0."""
    for axis, (before, after) in enumerate(widths):
        if before or after:
            positions = jnp.arange(-before, x.shape[axis] + after)
            x = jnp.take(x, source_positions(positions, x.shape[axis], mode), axis, mode="clip")
    return x


def pool_by_index(x: Any, **attrs: Any) -> Any:
    """`reduce_window` has no gradient when dilated, and lets padding take one from -inf."""
    layout = attrs["layout"]
    height, width = spatial_size(x.shape, layout)
    rows, columns = (lax.broadcasted_iota(jnp.int32, x.shape, a) for a in spatial_axes(layout))

    def better(first: Any, second: Any) -> Any:
        (a, i), (b, j) = first, second
        wins = (a > b) | jnp.isnan(a) | ((a == b) & (i < j))
        return lax.select(wins, a, b), lax.select(wins, i, j)

    _, index = lax.reduce_window(
        (lax.stop_gradient(x), rows * width + columns),
        (jnp.array(-jnp.inf, x.dtype), jnp.array(height * width, jnp.int32)),
        better,
        **window_arguments(x, attrs),
    )

    def flat(array: Any) -> Any:
        size, channels = spatial_size(array.shape, layout), x.shape[channel_axis(4, layout)]
        inner = (channels, size[0] * size[1])
        return array.reshape(x.shape[0], *(inner if layout == "NCHW" else inner[::-1]))

    axis = spatial_axes(layout)[0]
    return jnp.take_along_axis(flat(x), flat(index), axis, mode="clip").reshape(index.shape)


def two_pass_variance(*arrays: Any, **attrs: Any) -> Any:
    """`standardize` takes the variance in one pass, which cancels when the mean is large."""
    return composed.batch_norm(JAX, *arrays, **attrs)


def bad_label_gives_nan(op: Callable[..., Any], logits: Any, labels: Any) -> Any:
    """A negative index wraps around."""
    labels = labels.astype(jnp.int32) if labels.dtype.itemsize < 4 else labels
    return op(logits, labels) * jnp.where((labels >= 0).all(), 1, jnp.nan).astype(logits.dtype)
