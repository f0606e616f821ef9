"""The `jax` backend: JAX's own ops, corrected where they miss the spec."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax

from opspec.adapter_kit.adapting import refusing
from opspec.ops.avg_pool2d import divisors
from opspec.spec.windows import window_axes
from opspec_jax import abn, corrections
from opspec_jax.backend.base import one_kernel
from opspec_jax.stock import StockJax, window_arguments

_MOST_GROUPS = 4096  # that the stock convolution is given


class JaxBackend(StockJax):
    name = "jax"

    @one_kernel
    def conv2d(self, x: Any, weight: Any, bias: Any, **attrs: Any) -> Any:
        conv = super().conv2d
        if attrs["groups"] > (1 if x.dtype == jnp.float64 else _MOST_GROUPS):
            conv = partial(corrections.conv_group_by_group, conv)
        return corrections.sums_in_float32(conv, x, weight, bias, **attrs)

    @one_kernel
    def pad(self, x: Any, *, widths: Any, mode: str, value: float) -> Any:
        if mode == "constant":
            return super().pad(x, widths=widths, mode=mode, value=value)
        return corrections.sums_in_float32(corrections.pad_by_index, x, widths=widths, mode=mode)

    @one_kernel
    def max_pool2d(self, x: Any, **attrs: Any) -> Any:
        return corrections.sums_in_float32(corrections.pool_by_index, x, **attrs)

    @one_kernel
    def avg_pool2d(self, x: Any, **attrs: Any) -> Any:
        counts = divisors(window_axes(x.shape, **attrs), attrs["count_include_pad"], jnp.arange)
        counts = counts if attrs["layout"] == "NCHW" else counts[:, :, None]
        window = window_arguments(x, attrs)
        return corrections.sums_in_float32(
            lambda x: lax.reduce_window(x, 0.0, lax.add, **window) / counts.astype(x.dtype), x
        )

    @one_kernel
    def batch_norm(self, *arrays: Any, **attrs: Any) -> Any:
        return corrections.two_pass_variance(*arrays, **attrs)

    @one_kernel
    def inplace_abn(self, *arrays: Any, **attrs: Any) -> Any:
        return abn.inplace_abn(*arrays, **attrs)

    @one_kernel
    def softmax(self, x: Any, *, axis: int) -> Any:
        return corrections.sums_in_float32(super().softmax, x, axis=axis)

    @one_kernel
    def linear(self, x: Any, weight: Any, bias: Any) -> Any:
        return corrections.sums_in_float32(super().linear, x, weight, bias)

    @one_kernel
    def cross_entropy(self, logits: Any, labels: Any) -> Any:
        stock = super().cross_entropy
        return corrections.sums_in_float32(
            lambda logits: corrections.bad_label_gives_nan(stock, logits, labels), logits
        )


@refusing(NotImplementedError, ValueError, TypeError)
class RawJaxBackend(StockJax):
    name = "jax-raw"
