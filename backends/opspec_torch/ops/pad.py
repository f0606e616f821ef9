import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opspec import Unsupported
from opspec.adapter_kit.bindings import Binding, correction
from opspec.adapter_kit.positions import Widths, last_axis_first
from opspec.ops.pad import source_positions
from opspec.spec.dtypes import FORMATS
from opspec.trace.recording import Sighting
from opspec_torch.backend.arrays import dtype_name
from opspec_torch.ops._shared import sums_in_float32

_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def stock(x: Tensor, *, widths: Widths, mode: str, value: float) -> Tensor:
    if mode == "constant":
        return F.pad(x, last_axis_first(widths), value=value)
    if any(pair != (0, 0) for pair in widths[:2]):
        raise Unsupported(f"torch's {mode} mode leaves the first two axes alone")
    return F.pad(x, last_axis_first(widths[2:]), _MODES[mode])


@correction
def pad_by_index(x: Tensor, widths: Widths, mode: str) -> Tensor:
    """`pad` copies only along up to three last axes, and no further than the axis is long."""
    for axis, (before, after) in enumerate(widths):
        if before or after:
            positions = torch.arange(-before, x.shape[axis] + after, device=x.device)
            x = x.index_select(axis, source_positions(positions, x.shape[axis], mode))
    return x


@correction
def pad_value_overflows(value: float, x: Tensor) -> float:
    """`pad` refuses a constant that is too large for the dtype, which rounds to an infinity."""
    number = FORMATS[dtype_name(x)]
    if abs(value) > number.max:
        rounds_down = abs(value) < number.max * (1 + number.u / 2)
        return math.copysign(number.max if rounds_down else math.inf, value)
    return value


def corrected(x: Tensor, *, widths: Widths, mode: str, value: float) -> Any:
    if mode == "constant":
        return stock(x, widths=widths, mode=mode, value=pad_value_overflows(value, x))
    within = all(max(pair) < size for pair, size in zip(widths, x.shape, strict=True))
    if within and 3 <= x.dim() <= 5 and widths[:2] == ((0, 0), (0, 0)):
        return sums_in_float32(stock, x, widths=widths, mode=mode, value=value)
    return sums_in_float32(pad_by_index, x, widths=widths, mode=mode)


def seen(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Sighting:
    # torch lists the last axis first.
    pairs = [(int(pad[i]), int(pad[i + 1])) for i in range(0, len(pad), 2)]
    widths = [(0, 0)] * (input.ndim - len(pairs)) + pairs[::-1]
    return Sighting("pad", (input,), {"widths": widths, "mode": mode, "value": value or 0.0})


PAD = Binding("pad", stock, corrected, {(F.pad,): seen}, own_halves="a constant pad sums nothing")
