"""JAX's own ops, with the spec's arguments translated and nothing corrected."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from opspec.adapter_kit import composed
from opspec.spec.layout import image_shape, other_axes, spatial_axes
from opspec.spec.windows import window_axes
from opspec_jax.backend.arrays import JAX
from opspec_jax.backend.base import JaxRuntime, one_kernel


def window_arguments(x: Any, attrs: dict[str, Any]) -> dict[str, Any]:
    """A pool's attributes for `lax.reduce_window`, which has no ceil mode but any padding."""
    layout = attrs["layout"]
    pairs = [(axis.before, axis.overhang) for axis in window_axes(x.shape, **attrs)]
    unpadded = (0, 0)
    return {
        "window_dimensions": image_shape(1, 1, attrs["kernel"], layout),
        "window_strides": image_shape(1, 1, attrs["stride"], layout),
        "padding": image_shape(unpadded, unpadded, pairs, layout),
        "window_dilation": image_shape(1, 1, attrs.get("dilation", (1, 1)), layout),
    }


class StockJax(JaxRuntime):
    @one_kernel
    def hswish(self, x: Any) -> Any:
        return jax.nn.hard_swish(x)

    @one_kernel
    def conv2d(self, x: Any, weight: Any, bias: Any, **attrs: Any) -> Any:
        padding, layout = attrs["padding"], attrs["layout"]
        y = lax.conv_general_dilated(
            x,
            weight,
            attrs["stride"],
            padding.name.upper() if padding.name in ("same", "valid") else tuple(padding),
            rhs_dilation=attrs["dilation"],
            dimension_numbers=(layout, "OIHW", layout),
            feature_group_count=attrs["groups"],
            precision=self.precision,
        )
        return y if bias is None else y + composed.per_channel(bias, y, layout)

    @one_kernel
    def pad(self, x: Any, *, widths: Any, mode: str, value: float) -> Any:
        if mode == "constant":
            return lax.pad(x, jnp.asarray(value, x.dtype), [(b, a, 0) for b, a in widths])
        return jnp.pad(x, widths, mode)

    @one_kernel
    def max_pool2d(self, x: Any, **attrs: Any) -> Any:
        arguments = window_arguments(x, attrs)
        if attrs["padding"].name in ("same", "valid") and not attrs["ceil_mode"]:
            arguments["padding"] = attrs["padding"].name.upper()
        return lax.reduce_window(x, -jnp.inf, lax.max, **arguments)

    @one_kernel
    def batch_norm(self, x: Any, weight: Any, bias: Any, *running: Any, **attrs: Any) -> Any:
        layout, eps = attrs["layout"], attrs["eps"]
        axes = other_axes(x.ndim, layout)
        given = [None, None]
        if not attrs["training"]:
            given = [composed.per_channel(old, x, layout) for old in running]
        unit = jax.nn.standardize(x, axes, given[0], given[1], eps)
        y = composed.affine(unit, jnp.ones((), x.dtype), weight, bias, layout).astype(x.dtype)
        batch = JAX.widen(x.mean(axes)), JAX.widen(x.var(axes))
        return y, *composed.running_statistics(JAX, x, (running[0], running[1]), batch, **attrs)

    @one_kernel
    def relu(self, x: Any) -> Any:
        return jax.nn.relu(x)

    @one_kernel
    def leaky_relu(self, x: Any, *, slope: float) -> Any:
        return jax.nn.leaky_relu(x, slope)

    @one_kernel
    def elu(self, x: Any, *, alpha: float) -> Any:
        return jax.nn.elu(x, alpha)

    @one_kernel
    def sigmoid(self, x: Any) -> Any:
        return jax.nn.sigmoid(x)

    @one_kernel
    def softmax(self, x: Any, *, axis: int) -> Any:
        return jax.nn.softmax(x, axis)

    @one_kernel
    def add(self, x: Any, y: Any) -> Any:
        return x + y

    @one_kernel
    def reshape(self, x: Any, *, shape: Any) -> Any:
        return x.reshape(shape)

    @one_kernel
    def linear(self, x: Any, weight: Any, bias: Any) -> Any:
        y = jnp.matmul(x, weight.T, precision=self.precision)
        return y if bias is None else y + bias

    @one_kernel
    def global_avg_pool2d(self, x: Any, *, layout: str) -> Any:
        return x.mean(spatial_axes(layout))

    @one_kernel
    def cross_entropy(self, logits: Any, labels: Any) -> Any:
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1).mean()
