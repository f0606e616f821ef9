from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from opspec.adapter_kit.bindings import Binding, Missing, correction
from opspec.ops.avg_pool2d import divisors
from opspec.spec.layout import channel_axis, image_shape, spatial_axes, spatial_size
from opspec.spec.op import Attrs
from opspec.spec.windows import window_axes


def _window(x: Array, attrs: Attrs) -> dict[str, Any]:
    """A pool's attributes for `lax.reduce_window`, which has no ceil mode but any padding."""
    layout = attrs["layout"]
    pairs = [(axis.before, axis.overhang) for axis in window_axes(x.shape, **attrs)]
    return {
        "window_dimensions": image_shape(1, 1, attrs["kernel"], layout),
        "window_strides": image_shape(1, 1, attrs["stride"], layout),
        "padding": image_shape((0, 0), (0, 0), pairs, layout),
        "window_dilation": image_shape(1, 1, attrs.get("dilation", (1, 1)), layout),
    }


def stock_max(x: Array, **attrs: Any) -> Any:
    arguments = _window(x, attrs)
    if attrs["padding"].name in ("same", "valid") and not attrs["ceil_mode"]:
        arguments["padding"] = attrs["padding"].name.upper()
    return lax.reduce_window(x, -jnp.inf, lax.max, **arguments)


@correction
def pool_by_index(x: Array, **attrs: Any) -> Array:
    """`reduce_window` has no gradient when dilated, and lets padding take one from -inf."""
    layout = attrs["layout"]
    height, width = spatial_size(x.shape, layout)
    rows, columns = (lax.broadcasted_iota(jnp.int32, x.shape, a) for a in spatial_axes(layout))

    def better(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
        (a, i), (b, j) = first, second
        wins = (a > b) | jnp.isnan(a) | ((a == b) & (i < j))
        return lax.select(wins, a, b), lax.select(wins, i, j)

    _, index = lax.reduce_window(
        (lax.stop_gradient(x), rows * width + columns),
        (jnp.array(-jnp.inf, x.dtype), jnp.array(height * width, jnp.int32)),
        better,
        **_window(x, attrs),
    )

    def flat(array: Array) -> Array:
        size, channels = spatial_size(array.shape, layout), x.shape[channel_axis(4, layout)]
        inner = (channels, size[0] * size[1])
        return array.reshape(x.shape[0], *(inner if layout == "NCHW" else inner[::-1]))

    axis = spatial_axes(layout)[0]
    return jnp.take_along_axis(flat(x), flat(index), axis, mode="clip").reshape(index.shape)


def average(x: Array, **attrs: Any) -> Any:
    counts = divisors(window_axes(x.shape, **attrs), attrs["count_include_pad"], jnp.arange)
    counts = counts if attrs["layout"] == "NCHW" else counts[:, :, None]
    return lax.reduce_window(x, 0.0, lax.add, **_window(x, attrs)) / counts.astype(x.dtype)


MAX = Binding("max_pool2d", stock_max, pool_by_index)
AVERAGE = Binding("avg_pool2d", Missing("JAX leaves average pooling to Flax"), average)
GLOBAL = Binding(
    "global_avg_pool2d",
    lambda x, *, layout: x.mean(spatial_axes(layout)),
    own_halves="`mean` sums in float32 already",
)
