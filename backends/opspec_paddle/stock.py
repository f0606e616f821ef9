"""Paddle's own ops, with the spec's arguments translated and nothing corrected."""

from typing import Any

import paddle
from paddle.nn import functional

from opspec import Unsupported
from opspec.adapter_kit.adapting import last_axis_first
from opspec.spec.layout import channel_axis, spatial_axes
from opspec_paddle.backend.base import PaddleRuntime

_PAD_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def stock_padding(padding: Any) -> Any:
    if padding.name in ("same", "valid"):
        return padding.name.upper()
    (top, bottom), (left, right) = padding
    return [top, left] if (top, left) == (bottom, right) else [top, bottom, left, right]


def data_format(rank: int, layout: str) -> str:
    spatial = ("", "L", "HW", "DHW")[rank - 2]
    return f"NC{spatial}" if layout == "NCHW" else f"N{spatial}C"


class StockPaddle(PaddleRuntime):
    def hswish(self, x: Any) -> Any:
        return functional.hardswish(x)

    def conv2d(self, x: Any, weight: Any, bias: Any, **attrs: Any) -> Any:
        padding, layout = stock_padding(attrs.pop("padding")), attrs.pop("layout")
        return functional.conv2d(x, weight, bias, padding=padding, data_format=layout, **attrs)

    def pad(self, x: Any, *, widths: Any, mode: str, value: float) -> Any:
        if mode == "constant":
            return functional.pad(x, [amount for pair in widths for amount in pair], value=value)
        if any(pair != (0, 0) for pair in widths[:2]) or not 3 <= x.ndim <= 5:
            raise Unsupported(f"Paddle's {mode} mode pads only the spatial axes of rank 3 to 5")
        amounts, layout = last_axis_first(widths[2:]), data_format(x.ndim, "NCHW")
        return functional.pad(x, amounts, _PAD_MODES[mode], data_format=layout)

    def max_pool2d(self, x: Any, *, kernel: Any, dilation: Any, **attrs: Any) -> Any:
        if dilation != (1, 1):
            raise Unsupported("Paddle's max_pool2d has no dilation")
        padding, layout = stock_padding(attrs.pop("padding")), attrs.pop("layout")
        return functional.max_pool2d(x, kernel, padding=padding, data_format=layout, **attrs)

    def batch_norm(self, x: Any, weight: Any, bias: Any, *running: Any, **attrs: Any) -> Any:
        channels = x.shape[channel_axis(x.ndim, attrs["layout"])]
        # The op needs statistics, and updates them in place.
        mean, variance = (
            paddle.zeros([channels], x.dtype) if old is None else paddle.assign(old)
            for old in running
        )
        y, mean, variance, *_ = paddle._C_ops.batch_norm(
            *(x, mean, variance, weight, bias),
            not attrs["training"],
            1 - attrs["momentum"],
            attrs["eps"],
            attrs["layout"],
            not attrs["training"],
            False,
        )
        if running[0] is None or not attrs["training"]:
            return y, *running
        mean.stop_gradient = variance.stop_gradient = True
        return y, mean, variance

    def relu(self, x: Any) -> Any:
        return functional.relu(x)

    def leaky_relu(self, x: Any, *, slope: float) -> Any:
        return functional.leaky_relu(x, slope)

    def elu(self, x: Any, *, alpha: float) -> Any:
        return functional.elu(x, alpha)

    def sigmoid(self, x: Any) -> Any:
        return functional.sigmoid(x)

    def softmax(self, x: Any, *, axis: int) -> Any:
        return functional.softmax(x, axis)

    def add(self, x: Any, y: Any) -> Any:
        return paddle.add(x, y)

    def reshape(self, x: Any, *, shape: Any) -> Any:
        return paddle.reshape(x, list(shape))

    def linear(self, x: Any, weight: Any, bias: Any) -> Any:
        y = paddle.matmul(x, weight, transpose_y=True)
        return y if bias is None else paddle.add(y, bias)

    def global_avg_pool2d(self, x: Any, *, layout: str) -> Any:
        pooled = functional.adaptive_avg_pool2d(x, 1, data_format=layout)
        return pooled.squeeze(list(spatial_axes(layout)))

    def cross_entropy(self, logits: Any, labels: Any) -> Any:
        return functional.cross_entropy(logits, labels.astype("int64"))
