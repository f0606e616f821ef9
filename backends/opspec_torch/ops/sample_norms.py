"""layer_norm, rms_norm and group_norm."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from opspec.adapter_kit.bindings import Binding, correction
from opspec.trace.recording import Sighting
from opspec_torch.ops._shared import in_layout

Vector = Tensor | None


def stock_layer_norm(x: Tensor, weight: Vector, bias: Vector, *, axis: int, eps: float) -> Tensor:
    return F.layer_norm(x, x.shape[axis:], weight, bias, eps)


def stock_rms_norm(x: Tensor, weight: Vector, *, axis: int, eps: float) -> Tensor:
    return F.rms_norm(x, list(x.shape[axis:]), weight, eps)


def stock_group_norm(
    x: Tensor, weight: Vector, bias: Vector, *, groups: int, eps: float, layout: str
) -> Tensor:
    return in_layout(lambda x: torch.group_norm(x, groups, weight, bias, eps), x, layout)


@correction
def group_norm_at_rank_three(x: Tensor) -> Tensor:
    """Channels-last `group_norm` has a one-pass variance, and crashes unless x gets a gradient."""
    return x.flatten(2) if x.dim() > 3 else x  # only ranks 4 and 5 have that kernel


@correction
def group_norm_takes_a_weight(bias: Tensor) -> Tensor:
    """`group_norm`'s backward pass raises if it has a bias but no weight."""
    return torch.ones_like(bias)


def corrected_group_norm(
    x: Tensor, weight: Vector, bias: Vector, *, groups: int, eps: float, layout: str
) -> Tensor:
    if weight is None and bias is not None:
        weight = group_norm_takes_a_weight(bias)

    def normalised(x: Tensor) -> Tensor:
        y = torch.group_norm(group_norm_at_rank_three(x), groups, weight, bias, eps)
        return y.reshape(x.shape)

    return in_layout(normalised, x, layout)


def _first_axis(normalized_shape: int | Sequence[int]) -> int:
    return -1 if isinstance(normalized_shape, int) else -len(normalized_shape)


def seen_layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Vector = None,
    bias: Vector = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Sighting:
    attrs = {"axis": _first_axis(normalized_shape), "eps": eps}
    return Sighting("layer_norm", (input, weight, bias), attrs)


def seen_rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Vector = None, eps: float | None = None
) -> Sighting:
    if eps is None:  # that of the type which torch computes in, so float32's for a half type
        eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
    return Sighting(
        "rms_norm", (input, weight), {"axis": _first_axis(normalized_shape), "eps": eps}
    )


def seen_group_norm(
    input: Tensor,
    num_groups: int,
    weight: Vector = None,
    bias: Vector = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Sighting:
    return Sighting("group_norm", (input, weight, bias), {"groups": num_groups, "eps": eps})


def seen_instance_norm(
    input: Tensor,
    running_mean: Vector = None,
    running_var: Vector = None,
    weight: Vector = None,
    bias: Vector = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Sighting | None:
    stateless = use_input_stats and running_mean is None and running_var is None
    return seen_group_norm(input, input.shape[1], weight, bias, eps) if stateless else None


LAYER_NORM = Binding(
    "layer_norm", stock_layer_norm, recorded={(F.layer_norm, torch.layer_norm): seen_layer_norm}
)
RMS_NORM = Binding(
    "rms_norm", stock_rms_norm, recorded={(F.rms_norm, torch.rms_norm): seen_rms_norm}
)
GROUP_NORM = Binding(
    "group_norm",
    stock_group_norm,
    corrected_group_norm,
    {(F.group_norm, torch.group_norm): seen_group_norm, (F.instance_norm,): seen_instance_norm},
)
