import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opspec.adapter_kit.bindings import Binding, correction
from opspec.trace.recording import Sighting
from opspec_torch.ops._shared import ROUNDS_ONCE


def stock_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels.long())


@correction
def bad_label_gives_nan(logits: Tensor, labels: Tensor) -> Tensor:
    """`cross_entropy` skips the label -100, and aborts a graph on any other bad one."""
    valid = labels.long().clamp(0, logits.shape[1] - 1)
    return F.cross_entropy(logits, valid) * torch.where(
        (valid == labels.long()).all(), 1.0, math.nan
    )


def seen_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Sighting | None:
    plain = weight is None and size_average is None and reduce is None and reduction == "mean"
    covered = plain and label_smoothing == 0 and not (target == ignore_index).any()
    return Sighting("cross_entropy", (input, target)) if covered else None


def seen_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Sighting:
    return Sighting("linear", (input, weight, bias))


def seen_softmax(
    input: Tensor, dim: Any = None, _stacklevel: int = 3, dtype: Any = None
) -> Sighting | None:
    # `torch.softmax` takes its dtype third.
    if isinstance(_stacklevel, torch.dtype) or dtype not in (None, input.dtype):
        return None
    implicit = 0 if input.ndim in (0, 1, 3) else 1
    return Sighting("softmax", (input,), {"axis": implicit if dim is None else dim})


CROSS_ENTROPY = Binding(
    "cross_entropy",
    stock_cross_entropy,
    bad_label_gives_nan,
    {(F.cross_entropy,): seen_cross_entropy},
)
LINEAR = Binding("linear", F.linear, recorded={(F.linear,): seen_linear})
SOFTMAX = Binding(
    "softmax",
    lambda x, *, axis: torch.softmax(x, axis),
    recorded={(F.softmax, torch.softmax, Tensor.softmax): seen_softmax},
    own_halves=ROUNDS_ONCE,
)
