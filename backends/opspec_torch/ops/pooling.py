import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opspec.adapter_kit.bindings import Binding, correction
from opspec.adapter_kit.positions import last_axis_first, taps_inside
from opspec.ops.avg_pool2d import divisors
from opspec.spec.layout import spatial_axes
from opspec.spec.op import Attrs
from opspec.spec.windows import Axis, Padding, window_axes
from opspec.trace.recording import Sighting
from opspec_torch.ops._shared import ROUNDS_ONCE, in_layout, one_amount_an_axis, pair


def stock_max(x: Tensor, *, kernel: Any, padding: Padding, layout: str, **attrs: Any) -> Tensor:
    attrs["padding"] = one_amount_an_axis(padding)
    return in_layout(lambda x: F.max_pool2d(x, kernel, **attrs), x, layout)


def stock_avg(x: Tensor, *, kernel: Any, padding: Padding, layout: str, **attrs: Any) -> Tensor:
    attrs["padding"] = one_amount_an_axis(padding)
    return in_layout(lambda x: F.avg_pool2d(x, kernel, **attrs), x, layout)


@correction
def pool_takes_any_padding(x: Tensor, axes: tuple[Axis, Axis]) -> Tensor:
    """`max_pool2d` refuses uneven or wide padding, and lets a dilated window's padding win."""
    rows, columns = axes
    widths = last_axis_first([(axis.before, axis.overhang) for axis in axes])
    padded = F.pad(x.detach(), widths, value=-math.inf)
    best, index = F.max_pool2d_with_indices(
        padded, [a.kernel for a in axes], [a.stride for a in axes], [0], [a.dilation for a in axes]
    )
    width = padded.shape[3]
    index = (index // width - rows.before) * columns.size + index % width - columns.before
    top, left = (taps_inside(torch.arange(a.windows, device=x.device), a)[0] for a in axes)
    index = torch.where(best == -math.inf, top[:, None] * columns.size + left, index)
    return x.flatten(2).gather(2, index.flatten(2)).reshape(best.shape)


def _max_with_channels_first(x: Tensor, attrs: Attrs) -> Tensor:
    """CUDA's channels-last kernel gives a window of -inf the index 0, which loses its gradient."""
    if x.stride(1) > x.stride(3):
        return stock_max(x, **attrs)
    y = stock_max(x.clone(memory_format=torch.contiguous_format), **attrs)
    return y.contiguous(memory_format=torch.channels_last)


def corrected_max(x: Tensor, **attrs: Any) -> Tensor:
    axes = window_axes(x.shape, **attrs)
    if all(a.before == a.after <= (a.kernel // 2 if a.dilation == 1 else 0) for a in axes):
        if not (x.is_cuda and torch.is_grad_enabled()):
            return stock_max(x, **attrs)
        planar = attrs | {"layout": "NCHW"}
        return in_layout(lambda x: _max_with_channels_first(x, planar), x, attrs["layout"])
    return in_layout(lambda x: pool_takes_any_padding(x, axes), x, attrs["layout"])


@correction
def average_pads_first(x: Tensor, **attrs: Any) -> Tensor:
    """`avg_pool2d` refuses uneven or wide padding."""
    axes = window_axes(x.shape, **attrs)
    counts = divisors(axes, attrs["count_include_pad"], lambda n: torch.arange(n, device=x.device))

    def pool(x: Tensor) -> Any:
        x = F.pad(x, last_axis_first([(axis.before, axis.overhang) for axis in axes]))
        return F.avg_pool2d(x, attrs["kernel"], attrs["stride"], divisor_override=1) / counts

    return in_layout(pool, x, attrs["layout"])


def _window(kernel: Any, stride: Any, padding: Any, ceil_mode: bool) -> Attrs:
    sizes = {"kernel": pair(kernel), "stride": pair(stride or kernel), "padding": pair(padding)}
    return sizes | {"ceil_mode": ceil_mode, "layout": "NCHW"}


def seen_max(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Sighting:
    attrs = _window(kernel_size, stride, padding, ceil_mode) | {"dilation": pair(dilation)}
    return Sighting("max_pool2d", (input,), attrs)


def seen_avg(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Sighting | None:
    attrs = _window(kernel_size, stride, padding, ceil_mode)
    sighting = Sighting("avg_pool2d", (input,), attrs | {"count_include_pad": count_include_pad})
    return sighting if divisor_override is None else None


def seen_adaptive(input: Tensor, output_size: object) -> Sighting | None:
    whole = output_size in (1, (1, 1), [1, 1])
    return Sighting("global_avg_pool2d", (input,), {"layout": "NCHW"}) if whole else None


def seen_mean(input: Tensor, dim: object = None, keepdim: bool = False) -> Sighting | None:
    axes = sorted(axis % 4 for axis in dim) if isinstance(dim, (list, tuple)) else []
    layout = {(2, 3): "NCHW", (1, 2): "NHWC"}.get(tuple(axes))
    return Sighting("global_avg_pool2d", (input,), {"layout": layout}) if layout else None


_MAX_POOLS = (F.max_pool2d, F.max_pool2d_with_indices, torch.max_pool2d)
MAX = Binding("max_pool2d", stock_max, corrected_max, {_MAX_POOLS: seen_max})
AVERAGE = Binding("avg_pool2d", stock_avg, average_pads_first, {(F.avg_pool2d,): seen_avg})
GLOBAL = Binding(
    "global_avg_pool2d",
    lambda x, *, layout: x.mean(spatial_axes(layout)),
    recorded={(F.adaptive_avg_pool2d,): seen_adaptive, (torch.mean, Tensor.mean): seen_mean},
    own_halves=ROUNDS_ONCE,
)
