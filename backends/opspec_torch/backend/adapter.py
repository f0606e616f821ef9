"""The `torch` backend: torch's own ops, corrected where they miss the spec."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opspec.adapter_kit import composed
from opspec.adapter_kit.adapting import in_layout, is_symmetric, last_axis_first, refusing
from opspec.ops.avg_pool2d import divisors
from opspec.spec.windows import Padding, window_axes
from opspec_torch import abn, corrections
from opspec_torch.backend.arrays import TORCH
from opspec_torch.stock import StockTorch


class TorchBackend(StockTorch):
    name = "torch"

    def hswish(self, x: Tensor) -> Tensor:
        return corrections.hswish_without_overflow(x)

    def conv2d(self, x: Tensor, weight: Tensor, bias: Any, **attrs: Any) -> Any:
        padding = attrs["padding"]
        if not is_symmetric(padding) or (attrs["groups"] > 1 and max(map(max, padding)) > 7):
            x, padding = corrections.conv_pads_first(x, padding, attrs["layout"]), ((0, 0), (0, 0))
        attrs["padding"] = Padding((padding[0], padding[1]))
        if x.is_cuda:  # cuDNN holds its sums in float32 already
            return super().conv2d(x, weight, bias, **attrs)
        return corrections.sums_in_float32(super().conv2d, x, weight, bias, **attrs)

    def pad(self, x: Tensor, *, widths: Any, mode: str, value: float) -> Any:
        if mode == "constant":
            value = corrections.pad_value_overflows(value, x)
            return super().pad(x, widths=widths, mode=mode, value=value)
        within = all(max(pair) < size for pair, size in zip(widths, x.shape, strict=True))
        if within and 3 <= x.dim() <= 5 and widths[:2] == ((0, 0), (0, 0)):
            return corrections.sums_in_float32(
                super().pad, x, widths=widths, mode=mode, value=value
            )
        return corrections.sums_in_float32(corrections.pad_by_index, x, widths=widths, mode=mode)

    def max_pool2d(self, x: Tensor, **attrs: Any) -> Any:
        axes = window_axes(x.shape, **attrs)
        modest = all(a.before == a.after <= (a.kernel // 2 if a.dilation == 1 else 0) for a in axes)
        if modest:
            return corrections.sums_in_float32(super().max_pool2d, x, **attrs)
        return corrections.sums_in_float32(
            lambda x: in_layout(
                lambda x: corrections.pool_takes_any_padding(x, axes), x, attrs["layout"]
            ),
            x,
        )

    def avg_pool2d(self, x: Tensor, *, layout: str, **attrs: Any) -> Any:
        axes = window_axes(x.shape, layout=layout, **attrs)
        counts = divisors(
            axes, attrs["count_include_pad"], lambda n: torch.arange(n, device=x.device)
        )

        def pool(x: Tensor) -> Any:
            # The padding is spelled out, as the stock op takes none that is uneven or wide.
            x = functional.pad(x, last_axis_first([(a.before, a.overhang) for a in axes]))
            return (
                functional.avg_pool2d(x, attrs["kernel"], attrs["stride"], divisor_override=1)
                / counts
            )

        return corrections.sums_in_float32(lambda x: in_layout(pool, x, layout), x)

    def batch_norm(
        self, x: Tensor, weight: Any, bias: Any, *running: Any, **attrs: Any
    ) -> tuple[Any, ...]:
        if x.numel() == 0:  # torch's kernel leaves an empty batch's gradients unset
            return tuple(composed.batch_norm(TORCH, x, weight, bias, *running, **attrs))
        wide, training, layout = TORCH.widen(x), attrs["training"], attrs["layout"]
        if training:
            wide, mean, variance = corrections.batch_norm_centres_first(wide, layout)
            given, old = [None, None], (running[0], running[1])
            running = composed.running_statistics(TORCH, x, old, (mean, variance), **attrs)
        else:
            given = [TORCH.widen(statistic).detach() for statistic in running]
        vectors = map(corrections.batch_norm_takes_dense_vectors, (weight, bias, *given))
        arguments: Any = (*vectors, training, 0.0, attrs["eps"], True)
        y = in_layout(lambda x: torch.batch_norm(x, *arguments), wide, layout)
        return y.to(x.dtype), *running

    def inplace_abn(self, *tensors: Any, **attrs: Any) -> tuple[Any, ...]:
        return abn.inplace_abn(*tensors, **attrs)

    def linear(self, x: Tensor, weight: Tensor, bias: Any) -> Any:
        return corrections.sums_in_float32(super().linear, x, weight, bias)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Any:
        stock = super().cross_entropy
        return corrections.sums_in_float32(
            lambda logits: corrections.bad_label_gives_nan(stock, logits, labels), logits
        )


@refusing(RuntimeError, ValueError)
class RawTorchBackend(StockTorch):
    name = "torch-raw"
