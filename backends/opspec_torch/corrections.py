"""Where torch's own ops miss the spec. Each public function is one named correction."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opspec.adapter_kit.adapting import last_axis_first, taps_inside
from opspec.adapter_kit.composed import per_channel
from opspec.ops.pad import source_positions
from opspec.spec.dtypes import FORMATS
from opspec.spec.layout import other_axes
from opspec.spec.windows import Axis, Padding
from opspec_torch.backend.arrays import TORCH


def sums_in_float32(op: Callable[..., Any], x: Tensor, *others: Any, **attrs: Any) -> Any:
    """Several half-precision kernels add their terms up in the half type."""
    if x.dtype not in (torch.float16, torch.bfloat16):
        return op(x, *others, **attrs)
    others = tuple(t.float() if t is not None and t.is_floating_point() else t for t in others)
    with torch.autocast(x.device.type, enabled=False):
        return op(x.float(), *others, **attrs).to(x.dtype)


def hswish_without_overflow(x: Tensor) -> Tensor:
    """`hardswish` multiplies by 6 before it divides, so the largest inputs overflow."""
    return torch.where(x >= 3, x, functional.hardswish(x))


def conv_pads_first(x: Tensor, padding: Padding, layout: str) -> Tensor:
    """`conv2d` takes no uneven padding, and refuses "same" with a stride.

    Under wide padding, a depthwise convolution's weight gradient is wrong.
    """
    return functional.pad(x, last_axis_first(padding if layout == "NCHW" else (*padding, (0, 0))))


def pad_by_index(x: Tensor, widths: Any, mode: str) -> Tensor:
    """`pad` copies only along up to three last axes, and no further than the axis is long."""
    for axis, (before, after) in enumerate(widths):
        if before or after:
            positions = torch.arange(-before, x.shape[axis] + after, device=x.device)
            x = x.index_select(axis, source_positions(positions, x.shape[axis], mode))
    return x


def pad_value_overflows(value: float, x: Tensor) -> float:
    """`pad` refuses a constant that is too large for the dtype, which rounds to an infinity."""
    number = FORMATS[TORCH.dtype(x)]
    if abs(value) > number.max:
        rounds_down = abs(value) < number.max * (1 + number.u / 2)
        return math.copysign(number.max if rounds_down else math.inf, value)
    return value


def pool_takes_any_padding(x: Tensor, axes: tuple[Axis, Axis]) -> Tensor:
    """`max_pool2d` refuses uneven or wide padding, and lets a dilated window's padding win."""
    rows, columns = axes
    widths = last_axis_first([(axis.before, axis.overhang) for axis in axes])
    padded = functional.pad(x.detach(), widths, value=-math.inf)
    best, index = functional.max_pool2d_with_indices(
        padded, [a.kernel for a in axes], [a.stride for a in axes], [0], [a.dilation for a in axes]
    )
    width = padded.shape[3]
    index = (index // width - rows.before) * columns.size + index % width - columns.before
    top, left = (taps_inside(torch.arange(a.windows, device=x.device), a)[0] for a in axes)
    index = torch.where(best == -math.inf, top[:, None] * columns.size + left, index)
    return x.flatten(2).gather(2, index.flatten(2)).reshape(best.shape)


def batch_norm_centres_first(x: Tensor, layout: str) -> tuple[Tensor, Tensor, Tensor]:
    """`batch_norm` loses the mean of a long channel, and stores only the unbiased variance."""
    variance, mean = torch.var_mean(x.detach(), other_axes(x.dim(), layout), correction=0)
    return x - per_channel(mean, x, layout), mean, variance


def batch_norm_takes_dense_vectors(vector: Tensor | None) -> Tensor | None:
    """`batch_norm`'s channels-last backward pass ignores the weight's stride."""
    return None if vector is None else TORCH.widen(vector).contiguous()


def bad_label_gives_nan(op: Callable[..., Tensor], logits: Tensor, labels: Tensor) -> Tensor:
    """`cross_entropy` skips the label -100, and aborts a graph on any other bad one."""
    valid = labels.long().clamp(0, logits.shape[1] - 1)
    return op(logits, valid) * torch.where((valid == labels.long()).all(), 1.0, math.nan)
