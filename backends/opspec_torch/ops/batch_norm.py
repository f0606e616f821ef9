from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opspec import Unsupported
from opspec.adapter_kit import composed
from opspec.adapter_kit.bindings import Binding, correction
from opspec.spec.layout import other_axes
from opspec.trace.recording import Sighting
from opspec_torch.backend.arrays import TORCH
from opspec_torch.ops._shared import in_layout

Vector = Tensor | None


def stock(x: Tensor, weight: Vector, bias: Vector, *running: Vector, **attrs: Any) -> Any:
    layout, unbiased = attrs.pop("layout"), attrs.pop("unbiased")
    if not unbiased and attrs["training"] and running[0] is not None:
        raise Unsupported("torch stores only the unbiased variance")
    mean, var = (None if old is None else old.clone() for old in running)
    y = in_layout(lambda x: F.batch_norm(x, mean, var, weight, bias, **attrs), x, layout)
    return y, mean, var


@correction
def batch_norm_centres_first(x: Tensor, layout: str) -> tuple[Tensor, Tensor, Tensor]:
    """`batch_norm` loses the mean of a long channel, and stores only the unbiased variance."""
    variance, mean = torch.var_mean(x.detach(), other_axes(x.dim(), layout), correction=0)
    return x - composed.per_channel(mean, x, layout), mean, variance


@correction
def batch_norm_takes_dense_vectors(vector: Vector) -> Vector:
    """`batch_norm`'s channels-last backward pass ignores the weight's stride."""
    return None if vector is None else TORCH.widen(vector).contiguous()


def corrected(x: Tensor, weight: Vector, bias: Vector, *running: Vector, **attrs: Any) -> Any:
    if x.numel() == 0:  # torch's kernel leaves an empty batch's gradients unset
        return composed.batch_norm(TORCH, x, weight, bias, *running, **attrs)
    wide, training, layout = TORCH.widen(x), attrs["training"], attrs["layout"]
    if training:
        wide, mean, variance = batch_norm_centres_first(wide, layout)
        given, old = [None, None], (running[0], running[1])
        running = composed.running_statistics(TORCH, x, old, (mean, variance), **attrs)
    else:
        given = [TORCH.widen(statistic).detach() for statistic in running]
    vectors = map(batch_norm_takes_dense_vectors, (weight, bias, *given))
    arguments: Any = (*vectors, training, 0.0, attrs["eps"], True)
    y = in_layout(lambda x: torch.batch_norm(x, *arguments), wide, layout)
    return y.to(x.dtype), *running


def seen(
    input: Tensor,
    running_mean: Vector,
    running_var: Vector,
    weight: Vector = None,
    bias: Vector = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Sighting:
    attrs = {"training": training, "momentum": momentum, "eps": eps, "layout": "NCHW"}
    tensors = (input, weight, bias, running_mean, running_var)
    return Sighting("batch_norm", tensors, attrs | {"unbiased": True})


BATCH_NORM = Binding("batch_norm", stock, corrected, {(F.batch_norm,): seen}, composed.WIDENS)
