"""layer_norm, rms_norm and group_norm."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import paddle.nn.functional as F
from paddle import Tensor

from opspec.adapter_kit import sample_norms
from opspec.adapter_kit.bindings import Binding, correction
from opspec.trace.recording import Sighting
from opspec_paddle.backend.arrays import PADDLE
from opspec_paddle.ops._shared import as_received

Vector: TypeAlias = Tensor | None


def stock_layer_norm(x: Tensor, weight: Vector, bias: Vector, *, axis: int, eps: float) -> Tensor:
    weight, bias = (None if one is None else one.flatten() for one in (weight, bias))
    return F.layer_norm(x, list(x.shape[axis:]), weight, bias, eps)


def stock_rms_norm(x: Tensor, weight: Vector, *, axis: int, eps: float) -> Tensor:
    return F.rms_norm(x, list(x.shape[axis:]), weight, eps)[0]


def stock_group_norm(
    x: Tensor, weight: Vector, bias: Vector, *, groups: int, eps: float, layout: str
) -> Tensor:
    return F.group_norm(x, groups, epsilon=eps, weight=weight, bias=bias, data_format=layout)


@correction
def layer_norm_composed(*tensors: Vector, **attrs: Any) -> Any:
    """`layer_norm` refuses an eps above 0.001, and to normalise the first axis."""
    return sample_norms.layer_norm(PADDLE, *tensors, **attrs)


@correction
def rms_norm_composed(*tensors: Vector, **attrs: Any) -> Any:
    """`rms_norm` has no CPU kernel."""
    return sample_norms.rms_norm(PADDLE, *tensors, **attrs)


@correction
def group_norm_in_two_passes(*tensors: Vector, **attrs: Any) -> Any:
    """`group_norm` takes the variance in one pass, which cancels when the mean is large."""
    return sample_norms.group_norm(PADDLE, *tensors, **attrs)


def seen_layer_norm(
    x: Tensor, weight: Vector, bias: Vector, eps: float, axis: int
) -> Sighting | None:
    """Over several axes, Paddle keeps the parameters flat, and the recorder reshapes them."""
    attrs = {"axis": axis, "eps": as_received(eps, x)}
    return Sighting("layer_norm", (x, weight, bias), attrs) if axis == x.ndim - 1 else None


def seen_rms_norm(x: Tensor, weight: Vector, row: Sequence[int], eps: float) -> Sighting:
    return Sighting("rms_norm", (x, weight), {"axis": -len(row), "eps": eps})


def seen_group_norm(
    x: Tensor, weight: Vector, bias: Vector, eps: float, groups: int, layout: str
) -> Sighting:
    attrs = {"groups": groups, "eps": as_received(eps, x), "layout": layout}
    return Sighting("group_norm", (x, weight, bias), attrs)


def seen_instance_norm(x: Tensor, weight: Vector, bias: Vector, eps: float) -> Sighting:
    return seen_group_norm(x, weight, bias, eps, x.shape[1], "NCHW")


LAYER_NORM = Binding(
    "layer_norm", stock_layer_norm, layer_norm_composed, {("layer_norm",): seen_layer_norm}
)
RMS_NORM = Binding("rms_norm", stock_rms_norm, rms_norm_composed, {("rms_norm",): seen_rms_norm})
GROUP_NORM = Binding(
    "group_norm",
    stock_group_norm,
    group_norm_in_two_passes,
    {("group_norm",): seen_group_norm, ("instance_norm",): seen_instance_norm},
)
