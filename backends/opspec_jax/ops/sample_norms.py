"""layer_norm, rms_norm and group_norm. JAX has only `standardize`."""

import functools
from typing import Any

import jax
from jax import Array

from opspec.adapter_kit import sample_norms
from opspec.adapter_kit.bindings import Binding, Missing, correction
from opspec_jax.backend.arrays import JAX

Vector = Array | None


def stock_layer_norm(x: Array, weight: Vector, bias: Vector, *, axis: int, eps: float) -> Any:
    unit = jax.nn.standardize(x, sample_norms.trailing_axes(x, axis), epsilon=eps)
    return sample_norms.scaled(unit, weight, bias).astype(x.dtype)


def stock_group_norm(
    x: Array, weight: Vector, bias: Vector, *, groups: int, eps: float, layout: str
) -> Any:
    unit = jax.nn.standardize(*sample_norms.in_groups(x, groups, layout), epsilon=eps)
    y = sample_norms.scaled_by_channel(unit.reshape(x.shape), weight, bias, layout)
    return y.astype(x.dtype)


@correction
def layer_norm_in_two_passes(*arrays: Vector, **attrs: Any) -> Any:
    """`standardize` takes the variance in one pass, which cancels when the mean is large."""
    return sample_norms.layer_norm(JAX, *arrays, **attrs)


@correction
def group_norm_in_two_passes(*arrays: Vector, **attrs: Any) -> Any:
    """`standardize` takes the variance in one pass, which cancels when the mean is large."""
    return sample_norms.group_norm(JAX, *arrays, **attrs)


LAYER_NORM = Binding("layer_norm", stock_layer_norm, layer_norm_in_two_passes)
GROUP_NORM = Binding("group_norm", stock_group_norm, group_norm_in_two_passes)
RMS_NORM = Binding(
    "rms_norm", Missing("JAX leaves it to Flax"), functools.partial(sample_norms.rms_norm, JAX)
)
