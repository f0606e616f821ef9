from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from opspec import Unsupported
from opspec.adapter_kit.bindings import Binding, correction
from opspec.adapter_kit.resampling import convention, resize_by_gathering
from opspec.spec.layout import channel_axis, image_shape

_CONVENTIONS = (("nearest", "half_pixel", "round_prefer_ceil"), ("bilinear", "half_pixel"))


def stock(x: Array, **attrs: Any) -> Array:
    if convention(**attrs) not in _CONVENTIONS or attrs["scale"]:
        raise Unsupported("JAX's resize has only half-pixel coordinates, and takes no scale")
    layout = attrs["layout"]
    shape = image_shape(x.shape[0], x.shape[channel_axis(4, layout)], attrs["size"], layout)
    return jnp.asarray(jax.image.resize(x, shape, attrs["mode"], antialias=False))


@correction
def resize_by_index(x: Array, **attrs: Any) -> Any:
    """`image.resize` has two conventions. Its bilinear one is a product with dense matrices.

    That spreads NaN over a whole plane, and takes memory in the square of an axis's length.
    """
    return resize_by_gathering(x, jnp.take, lambda weights: jnp.asarray(weights, x.dtype), **attrs)


RESIZE = Binding("resize", stock, resize_by_index)
