"""The `paddle` backend: Paddle's own ops, corrected where they miss the spec."""

import math
from collections.abc import Callable
from typing import Any

import paddle
from paddle.nn import functional

from opspec.adapter_kit.adapting import refusing
from opspec.ops import OPS
from opspec.ops.avg_pool2d import divisors
from opspec.runtime.frameworks import constant_like
from opspec.spec.layout import image_shape
from opspec.spec.windows import window_axes
from opspec_paddle import abn, corrections
from opspec_paddle.backend.arrays import dtype_name, zero_from
from opspec_paddle.stock import StockPaddle


def _empty(shape: Any, fill: float, *tensors: Any) -> Any:
    """The result for an empty tensor, on which the corrections' reductions would fail."""
    return corrections.half_in_float32(
        lambda *wide: paddle.full(shape, fill, wide[0].dtype) + zero_from(*wide), *tensors
    )


class PaddleBackend(StockPaddle):
    name = "paddle"

    def _run(self, op: str, kernel: Callable[..., Any], /, *tensors: Any, **attrs: Any) -> Any:
        """Run `kernel` with the corrections that every op needs: half types and empty tensors."""
        infos = [None if tensor is None else self.describe(tensor) for tensor in tensors]
        shape = OPS[op].shape(*infos, **attrs)
        if 0 not in shape and 0 not in tensors[0].shape:
            return corrections.half_in_float32(kernel, *tensors, **attrs)
        return _empty(shape, attrs.get("value", math.nan), *tensors)

    def hswish(self, x: Any) -> Any:
        stock = super().hswish
        return self._run("hswish", lambda x: corrections.hswish_without_overflow(stock, x), x)

    def conv2d(self, x: Any, weight: Any, bias: Any, **attrs: Any) -> Any:
        attrs["padding"] = corrections.padding_spelled_out(attrs["padding"])
        return self._run("conv2d", super().conv2d, x, weight, bias, **attrs)

    def pad(self, x: Any, **attrs: Any) -> Any:
        return self._run("pad", corrections.pad_by_index, x, **attrs)

    def max_pool2d(self, x: Any, **attrs: Any) -> Any:
        return self._run("max_pool2d", corrections.pool_by_index, x, **attrs)

    def avg_pool2d(self, x: Any, **attrs: Any) -> Any:
        def pool(x: Any, *, layout: str, **attrs: Any) -> Any:
            # Whole windows on spelled-out padding, which the stock op divides correctly.
            axes, none = window_axes(x.shape, layout=layout, **attrs), (0, 0)
            pairs = [(axis.before, axis.overhang) for axis in axes]
            widths = image_shape(none, none, pairs, layout)
            x = corrections.pad_by_index(x, widths=widths, mode="constant", value=0.0)
            counts = divisors(axes, attrs["count_include_pad"], paddle.arange).astype(x.dtype)
            counts = counts if layout == "NCHW" else counts.unsqueeze(2)
            if dtype_name(x) == "float64":
                return corrections.window_sums_by_index(x, axes, layout) / counts
            y = functional.avg_pool2d(x, attrs["kernel"], attrs["stride"], data_format=layout)
            return y * (constant_like(float(math.prod(attrs["kernel"])), y) / counts)

        return self._run("avg_pool2d", pool, x, **attrs)

    def batch_norm(self, x: Any, weight: Any, bias: Any, *running: Any, **attrs: Any) -> Any:
        if 0 in x.shape:
            return _empty(x.shape, 0.0, x, weight, bias), *running
        if attrs["training"] and attrs["eps"] <= 1e-3 and dtype_name(x) != "float64":
            stock = super().batch_norm
            return corrections.batch_norm_centres_first(stock, x, weight, bias, *running, **attrs)
        return corrections.batch_norm_composed(x, weight, bias, *running, **attrs)

    def inplace_abn(self, x: Any, weight: Any, bias: Any, *running: Any, **attrs: Any) -> Any:
        if 0 in x.shape:
            return _empty(x.shape, 0.0, x, weight, bias), *running
        return abn.inplace_abn(x, weight, bias, *running, **attrs)

    def relu(self, x: Any) -> Any:
        stock = super().relu
        return self._run("relu", lambda x: corrections.relu_keeps_nan(stock, x), x)

    def leaky_relu(self, x: Any, **attrs: Any) -> Any:
        return self._run("leaky_relu", super().leaky_relu, x, **attrs)

    def elu(self, x: Any, **attrs: Any) -> Any:
        return self._run("elu", corrections.elu_by_expm1, x, **attrs)

    def sigmoid(self, x: Any) -> Any:
        return self._run("sigmoid", super().sigmoid, x)

    def softmax(self, x: Any, **attrs: Any) -> Any:
        return self._run("softmax", corrections.softmax_unclipped, x, **attrs)

    def add(self, x: Any, y: Any) -> Any:
        return self._run("add", super().add, x, y)

    def reshape(self, x: Any, **attrs: Any) -> Any:
        return self._run("reshape", super().reshape, x, **attrs)

    def linear(self, x: Any, weight: Any, bias: Any) -> Any:
        return self._run("linear", super().linear, x, weight, bias)

    def global_avg_pool2d(self, x: Any, **attrs: Any) -> Any:
        return self._run("global_avg_pool2d", corrections.mean_in_float64, x, **attrs)

    def cross_entropy(self, logits: Any, labels: Any) -> Any:
        return self._run(
            "cross_entropy",
            lambda logits, _: corrections.cross_entropy_unclipped(logits, labels),
            logits,
            None,
        )


@refusing(RuntimeError, ValueError, TypeError, AssertionError)
class RawPaddleBackend(StockPaddle):
    name = "paddle-raw"
