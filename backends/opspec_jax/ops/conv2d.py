from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from opspec.adapter_kit.bindings import Binding, correction
from opspec.adapter_kit.composed import per_channel
from opspec.spec.layout import channel_axis

_MOST_GROUPS = 4096  # that the stock convolution is given


def stock(x: Array, weight: Array, bias: Array | None, **attrs: Any) -> Array:
    padding, layout = attrs["padding"], attrs["layout"]
    y = lax.conv_general_dilated(
        x,
        weight,
        attrs["stride"],
        padding.name.upper() if padding.name in ("same", "valid") else tuple(padding),
        lhs_dilation=attrs.get("spacing"),  # for conv_transpose2d
        rhs_dilation=attrs["dilation"],
        dimension_numbers=(layout, "OIHW", layout),
        feature_group_count=attrs["groups"],
    )
    return y if bias is None else y + per_channel(bias, y, layout)


@correction
def conv_group_by_group(x: Array, weight: Array, bias: Array | None, **attrs: Any) -> Array:
    """A grouped convolution is run as a dense one, for the weight gradient and in float64.

    That takes memory in the square of the number of groups, and spreads NaN between them.
    """
    axis, groups = channel_axis(4, attrs["layout"]), attrs.pop("groups")
    images = x.reshape(*x.shape[:axis], groups, weight.shape[1], *x.shape[axis + 1 :])
    pairs = jnp.moveaxis(images, axis, 0), weight.reshape(groups, -1, *weight.shape[1:])
    parts = lax.map(lambda pair: stock(pair[0], pair[1], None, groups=1, **attrs), pairs)
    y = lax.collapse(jnp.moveaxis(parts, 0, axis), axis, axis + 2)
    return y if bias is None else y + per_channel(bias, y, attrs["layout"])


def corrected(x: Array, weight: Array, bias: Array | None, **attrs: Any) -> Array:
    too_many = attrs["groups"] > (1 if x.dtype == jnp.float64 else _MOST_GROUPS)
    return (conv_group_by_group if too_many else stock)(x, weight, bias, **attrs)


CONV2D = Binding("conv2d", stock, corrected)
