"""torch's own ops, with the spec's arguments translated and nothing corrected."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from opspec import Unsupported
from opspec.adapter_kit.adapting import in_layout, is_symmetric, last_axis_first
from opspec.spec.layout import spatial_axes
from opspec_torch.backend.base import TorchRuntime

_PAD_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def _one_amount_an_axis(padding: Any) -> list[int]:
    if not is_symmetric(padding):
        raise Unsupported("torch takes one padding amount for each axis")
    return [padding[0][0], padding[1][0]]


class StockTorch(TorchRuntime):
    def hswish(self, x: Tensor) -> Tensor:
        return functional.hardswish(x)

    def conv2d(self, x: Tensor, weight: Tensor, bias: Any, **attrs: Any) -> Any:
        layout, padding = attrs.pop("layout"), attrs.pop("padding")
        named = padding.name in ("same", "valid")
        attrs["padding"] = padding.name if named else _one_amount_an_axis(padding)
        return in_layout(lambda x: functional.conv2d(x, weight, bias, **attrs), x, layout)

    def pad(self, x: Tensor, *, widths: Any, mode: str, value: float) -> Tensor:
        if mode == "constant":
            return functional.pad(x, last_axis_first(widths), value=value)
        if any(pair != (0, 0) for pair in widths[:2]):
            raise Unsupported(f"torch's {mode} mode leaves the first two axes alone")
        return functional.pad(x, last_axis_first(widths[2:]), _PAD_MODES[mode])

    def max_pool2d(self, x: Tensor, *, kernel: Any, padding: Any, layout: str, **attrs: Any) -> Any:
        attrs["padding"] = _one_amount_an_axis(padding)
        return in_layout(lambda x: functional.max_pool2d(x, kernel, **attrs), x, layout)

    def batch_norm(
        self, x: Tensor, weight: Any, bias: Any, *running: Any, **attrs: Any
    ) -> tuple[Any, ...]:
        layout, unbiased = attrs.pop("layout"), attrs.pop("unbiased")
        if not unbiased and attrs["training"] and running[0] is not None:
            raise Unsupported("torch stores only the unbiased variance")
        mean, var = (None if old is None else old.clone() for old in running)
        y = in_layout(
            lambda x: functional.batch_norm(x, mean, var, weight, bias, **attrs), x, layout
        )
        return y, mean, var

    def relu(self, x: Tensor) -> Tensor:
        return torch.relu(x)

    def leaky_relu(self, x: Tensor, *, slope: float) -> Tensor:
        return functional.leaky_relu(x, slope)

    def elu(self, x: Tensor, *, alpha: float) -> Tensor:
        return functional.elu(x, alpha)

    def sigmoid(self, x: Tensor) -> Tensor:
        return torch.sigmoid(x)

    def softmax(self, x: Tensor, *, axis: int) -> Tensor:
        return torch.softmax(x, axis)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def reshape(self, x: Tensor, *, shape: Any) -> Tensor:
        return x.reshape(shape)

    def linear(self, x: Tensor, weight: Tensor, bias: Any) -> Tensor:
        return functional.linear(x, weight, bias)

    def global_avg_pool2d(self, x: Tensor, *, layout: str) -> Tensor:
        return x.mean(spatial_axes(layout))

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits, labels.long())
