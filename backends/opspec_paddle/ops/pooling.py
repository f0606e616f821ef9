import math
from collections.abc import Sequence
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from opspec import Unsupported
from opspec.adapter_kit.bindings import Binding, correction
from opspec.adapter_kit.positions import taps_inside
from opspec.ops.avg_pool2d import divisors
from opspec.runtime.frameworks import constant_like
from opspec.spec.layout import image_shape, spatial_axes
from opspec.spec.windows import Axis, window_axes
from opspec.trace.recording import Sighting
from opspec_paddle.backend.arrays import PADDLE, dtype_name
from opspec_paddle.ops._shared import ints, seen_padding, stock_padding
from opspec_paddle.ops.pad import pad_by_index

Sizes = Sequence[int]


def stock_max(x: Tensor, *, kernel: Sizes, dilation: Sizes, layout: str, **attrs: Any) -> Tensor:
    if dilation != (1, 1):
        raise Unsupported("Paddle's max_pool2d has no dilation")
    attrs["padding"] = stock_padding(attrs["padding"])
    return F.max_pool2d(x, kernel, data_format=layout, **attrs)


def stock_avg(x: Tensor, *, kernel: Sizes, layout: str, **attrs: Any) -> Tensor:
    attrs["padding"], exclusive = (
        stock_padding(attrs["padding"]),
        not attrs.pop("count_include_pad"),
    )
    return F.avg_pool2d(x, kernel, exclusive=exclusive, data_format=layout, **attrs)


def stock_global(x: Tensor, *, layout: str) -> Tensor:
    return F.adaptive_avg_pool2d(x, 1, data_format=layout).squeeze(list(spatial_axes(layout)))


def _at_taps(x: Tensor, taps: Tensor, windows: Axis, axis: int) -> Tensor:
    """`x` with `axis` replaced by two: the window and its tap."""
    shape = [*x.shape[:axis], windows.windows, windows.kernel, *x.shape[axis + 1 :]]
    return paddle.gather(x, taps.flatten(), axis).reshape(shape)


@correction
def pool_by_index(x: Tensor, **attrs: Any) -> Tensor:
    """`max_pool2d` drops NaN, stops at -3.4e38, adds a ceil-mode window and has no dilation.

    A tap on padding reads its window's nearest input element instead, which changes neither the
    maximum nor which element is first. Columns are pooled before rows to keep row-major order.
    """
    axes = zip(window_axes(x.shape, **attrs), spatial_axes(attrs["layout"]), strict=True)
    for windows, axis in reversed(list(axes)):
        numbers = paddle.arange(windows.windows).unsqueeze(1)
        first, last = taps_inside(numbers, windows)
        taps = numbers * windows.stride - windows.before
        taps = taps + paddle.arange(windows.kernel) * windows.dilation
        values = _at_taps(x, paddle.minimum(paddle.maximum(taps, first), last), windows, axis)
        plain = PADDLE.detach(values)
        # `argmax` on the values themselves takes the lowest finite number for -inf.
        is_best = (plain >= plain.max(axis + 1, keepdim=True)).astype("int32")
        best = (is_best + 2 * plain.isnan().astype("int32")).argmax(axis + 1, keepdim=True)
        x = paddle.take_along_axis(values, best, axis + 1, broadcast=False).squeeze(axis + 1)
    return x


@correction
def window_sums_by_index(x: Tensor, axes: tuple[Axis, Axis], layout: str) -> Tensor:
    """`avg_pool2d` divides a float64 gradient in float32."""
    for windows, axis in zip(axes, spatial_axes(layout), strict=True):
        starts = paddle.arange(windows.windows).unsqueeze(1) * windows.stride
        x = _at_taps(x, starts + paddle.arange(windows.kernel), windows, axis).sum(axis + 1)
    return x


def corrected_avg(x: Tensor, *, layout: str, **attrs: Any) -> Tensor:
    # Whole windows on spelled-out padding, which the stock op divides correctly.
    axes, none = window_axes(x.shape, layout=layout, **attrs), (0, 0)
    widths = image_shape(none, none, [(axis.before, axis.overhang) for axis in axes], layout)
    x = pad_by_index(x, widths=widths, mode="constant", value=0.0)
    counts = divisors(axes, attrs["count_include_pad"], paddle.arange).astype(x.dtype)
    counts = counts if layout == "NCHW" else counts.unsqueeze(2)
    if dtype_name(x) == "float64":
        return window_sums_by_index(x, axes, layout) / counts
    y = F.avg_pool2d(x, attrs["kernel"], attrs["stride"], data_format=layout)
    return y * (constant_like(float(math.prod(attrs["kernel"])), y) / counts)


@correction
def mean_in_float64(x: Tensor, *, layout: str) -> Tensor:
    """Average pooling adds one term after another in float32, and drifts on a large image."""
    axes = spatial_axes(layout)
    return PADDLE.sum(x, axes) / PADDLE.count(x, axes)


def seen(x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, *rest: Any) -> Sighting | None:
    ceil_mode, exclusive, layout, kind, whole, adaptive, algorithm = rest
    if whole or adaptive:
        covered = kind == "avg" and (whole or ints(kernel) == [1, 1])
        return Sighting("global_avg_pool2d", (x,), {"layout": layout}) if covered else None
    attrs = {"kernel": kernel, "stride": stride, "padding": seen_padding(padding, algorithm)}
    attrs |= {"ceil_mode": ceil_mode, "layout": layout}
    if kind == "max":
        return Sighting("max_pool2d", (x,), attrs | {"dilation": 1})
    return Sighting("avg_pool2d", (x,), attrs | {"count_include_pad": not exclusive})


def seen_with_index(x: Tensor, *attrs: Any) -> Sighting | None:
    kernel, stride, padding, whole, adaptive, ceil = attrs
    return seen(x, kernel, stride, padding, ceil, True, "NCHW", "max", whole, adaptive, "EXPLICIT")


def seen_mean(x: Tensor, axis: Sizes, keepdim: bool, out: Tensor | None = None) -> Sighting | None:
    axes = sorted(item % 4 for item in ints(axis))
    layout = "NCHW" if axes == [2, 3] else "NHWC" if axes == [1, 2] else None
    return Sighting("global_avg_pool2d", (x,), {"layout": layout}) if layout else None


_POOL = {("pool2d",): seen}
MAX = Binding(
    "max_pool2d", stock_max, pool_by_index, {**_POOL, ("max_pool2d_with_index",): seen_with_index}
)
AVERAGE = Binding("avg_pool2d", stock_avg, corrected_avg, _POOL)
GLOBAL = Binding(
    "global_avg_pool2d", stock_global, mean_in_float64, {**_POOL, ("mean",): seen_mean}
)
