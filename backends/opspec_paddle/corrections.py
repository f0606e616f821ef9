"""Where Paddle's own ops miss the spec. Each public function is one named correction."""

import math
from collections.abc import Callable
from typing import Any

import paddle

from opspec.adapter_kit import composed
from opspec.adapter_kit.adapting import taps_inside
from opspec.ops.pad import source_positions
from opspec.runtime.frameworks import constant_like
from opspec.spec.dtypes import HALVES
from opspec.spec.layout import other_axes, spatial_axes
from opspec.spec.windows import Axis, Padding, window_axes
from opspec_paddle.backend.arrays import PADDLE, dtype_name


def half_in_float32(op: Callable[..., Any], x: Any, *others: Any, **attrs: Any) -> Any:
    """On the CPU, float16 and bfloat16 have almost no kernels."""
    if dtype_name(x) not in HALVES:
        return op(x, *others, **attrs)
    return PADDLE.like(op(PADDLE.widen(x), *map(PADDLE.widen, others), **attrs), x)


def hswish_without_overflow(op: Callable[..., Any], x: Any) -> Any:
    """`hardswish` multiplies by 6 before it divides, so the largest inputs overflow."""
    middle = paddle.where(x.abs() < 3, x, constant_like(0.0, x))
    return paddle.where((x >= 3) | x.isnan(), x, op(middle))


def padding_spelled_out(padding: Padding) -> Padding:
    """`conv2d` drops the dilation when the padding is named "same"."""
    return Padding(padding)


def pad_by_index(x: Any, *, widths: Any, mode: str, value: float) -> Any:
    """`pad` cannot crop, copies only along spatial axes, and no further than they are long."""
    for axis, (before, after) in enumerate(widths):
        size = x.shape[axis]
        if mode != "constant" and (before or after):
            positions = paddle.arange(-before, size + after)
            x = paddle.gather(x, source_positions(positions, size, mode), axis)
        elif min(before, after) < 0:
            x = paddle.slice(x, [axis], [max(-before, 0)], [after if after < 0 else 2**62])
    if mode == "constant" and any(max(pair) > 0 for pair in widths):
        amounts = [max(amount, 0) for pair in widths for amount in pair]
        inside, x = x, paddle._C_ops.pad(x, amounts, value)
        if dtype_name(x) == "float64" and value != 0:  # a graph rounds the value to float32
            outside = paddle._C_ops.pad(paddle.zeros_like(inside), amounts, 1.0) > 0
            x = paddle.where(outside, constant_like(value, x), x)
    return x


def pool_by_index(x: Any, **attrs: Any) -> Any:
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


def window_sums_by_index(x: Any, axes: tuple[Axis, Axis], layout: str) -> Any:
    """`avg_pool2d` divides a float64 gradient in float32."""
    for windows, axis in zip(axes, spatial_axes(layout), strict=True):
        starts = paddle.arange(windows.windows).unsqueeze(1) * windows.stride
        x = _at_taps(x, starts + paddle.arange(windows.kernel), windows, axis).sum(axis + 1)
    return x


def batch_norm_centres_first(
    op: Callable[..., Any], x: Any, weight: Any, bias: Any, *running: Any, **attrs: Any
) -> Any:
    """`batch_norm` loses the mean of a long channel, and stores the biased variance."""
    layout, wide = attrs["layout"], PADDLE.widen(x)
    mean = _channel_mean(PADDLE.detach(wide), layout)
    centred = wide - composed.per_channel(mean, x, layout)
    weight = paddle.ones_like(mean) if weight is None else PADDLE.widen(weight)
    bias = paddle.zeros_like(mean) if bias is None else PADDLE.widen(bias)
    # The op sets neither gradient unless both are wanted, so each is made to depend on the other.
    y = op(centred, *paddle.split(paddle.concat([weight, bias]), 2), None, None, **attrs)[0]
    variance = _channel_mean(PADDLE.detach(centred).square(), layout)
    old, batch = (running[0], running[1]), (mean, variance)
    return PADDLE.like(y, x), *composed.running_statistics(PADDLE, x, old, batch, **attrs)


def batch_norm_composed(*tensors: Any, **attrs: Any) -> Any:
    """`batch_norm` refuses an eps above 0.001 and rounds it to float32."""
    return composed.batch_norm(PADDLE, *tensors, **attrs)


def relu_keeps_nan(op: Callable[..., Any], x: Any) -> Any:
    """`relu` turns NaN into 0."""
    return paddle.where(x.isnan(), x, op(x))


def elu_by_expm1(x: Any, *, alpha: float) -> Any:
    """`elu` computes `exp(x) - 1`, which loses every digit of a small input."""
    negative = paddle.where(x > 0, constant_like(0.0, x), x)
    # The value is expm1's and the gradient exp's, since expm1's gradient cancels.
    growth = negative.exp()
    lowered = paddle.expm1(PADDLE.detach(negative)) + (growth - PADDLE.detach(growth))
    return paddle.where(x > 0, x, lowered * constant_like(alpha, x))


def softmax_unclipped(x: Any, *, axis: int) -> Any:
    """`softmax` clips `x - max` at -64."""
    terms = _shifted(x, axis).exp()
    return terms / PADDLE.sum(terms, (axis,)).unsqueeze(axis)


def cross_entropy_unclipped(logits: Any, labels: Any) -> Any:
    """`cross_entropy` stops at a loss of 64, and skips the label -100."""
    shifted, labels = _shifted(logits, 1), labels.astype("int64")
    valid = labels.clip(0, logits.shape[1] - 1)
    picked = paddle.take_along_axis(shifted, valid.unsqueeze(1), 1, broadcast=False).squeeze(1)
    losses = PADDLE.sum(shifted.exp(), (1,)).log() - picked
    one, nan = constant_like(1.0, logits), constant_like(math.nan, logits)
    mean = PADDLE.sum(losses, (0,)) / PADDLE.count(losses, (0,))
    return mean * paddle.where((valid == labels).all(), one, nan)


def mean_in_float64(x: Any, *, layout: str) -> Any:
    """Average pooling adds one term after another in float32, and drifts on a large image."""
    axes = spatial_axes(layout)
    return PADDLE.sum(x, axes) / PADDLE.count(x, axes)


def _channel_mean(x: Any, layout: str) -> Any:
    # In few ops, as the Executor takes time in the square of their number to set a Program up.
    return x.astype("float64").mean(list(other_axes(x.ndim, layout))).astype(x.dtype)


def _at_taps(x: Any, taps: Any, windows: Axis, axis: int) -> Any:
    """`x` with `axis` replaced by two: the window and its tap."""
    shape = [*x.shape[:axis], windows.windows, windows.kernel, *x.shape[axis + 1 :]]
    return paddle.gather(x, taps.flatten(), axis).reshape(shape)


def _shifted(x: Any, axis: int) -> Any:
    return x - PADDLE.detach(x).max(axis, keepdim=True)
