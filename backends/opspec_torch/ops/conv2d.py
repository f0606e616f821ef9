from typing import Any

import torch.nn.functional as F
from torch import Tensor

from opspec.adapter_kit.bindings import Binding, correction
from opspec.adapter_kit.positions import last_axis_first
from opspec.spec.windows import Padding
from opspec.trace.recording import Sighting
from opspec_torch.ops._shared import (
    in_layout,
    is_symmetric,
    one_amount_an_axis,
    pair,
    sums_in_float32,
)

CHANNEL_BLOCK = 16  # oneDNN's widest


def stock(x: Tensor, weight: Tensor, bias: Tensor | None, **attrs: Any) -> Tensor:
    layout, padding = attrs.pop("layout"), attrs.pop("padding")
    named = padding.name in ("same", "valid")
    attrs["padding"] = padding.name if named else one_amount_an_axis(padding)
    return in_layout(lambda x: F.conv2d(x, weight, bias, **attrs), x, layout)


@correction
def conv_pads_first(x: Tensor, padding: Padding, layout: str) -> Tensor:
    """`conv2d` takes no uneven padding, and refuses "same" with a stride.

    Under wide padding, a depthwise convolution's weight gradient is wrong.
    """
    return F.pad(x, last_axis_first(padding if layout == "NCHW" else (*padding, (0, 0))))


@correction
def pointwise_samples_first(x: Tensor, stride: tuple[int, int], layout: str) -> Tensor:
    """A strided 1x1 `conv2d` of a few channels, stored last, corrupts memory in its backward pass.

    That is with oneDNN's AVX2 kernels. The gradients may be wrong, or the process may hang or die.
    """
    rows, columns = stride
    return x[:, :, ::rows, ::columns] if layout == "NCHW" else x[:, ::rows, ::columns]


@correction
def one_row_samples_first(x: Tensor, stride: int, layout: str) -> Tensor:
    """A `conv2d` of one channel, stored last, corrupts memory if its kernel of one row skips rows.

    That is with oneDNN's AVX-512 kernels. With several threads the result is wrong now and then.
    """
    return x[:, :, ::stride] if layout == "NCHW" else x[:, ::stride]


def corrected(x: Tensor, weight: Tensor, bias: Tensor | None, **attrs: Any) -> Any:
    padding, (rows, columns) = attrs["padding"], attrs["stride"]
    few = weight.shape[1] < CHANNEL_BLOCK and not x.is_cuda
    skips_rows = few and weight.shape[2] == 1 and weight.shape[3] > 1 and rows > 1
    wide = attrs["groups"] > 1 and max(map(max, padding)) > 7
    if not is_symmetric(padding) or wide or (skips_rows and any(padding[0])):
        x, padding = conv_pads_first(x, padding, attrs["layout"]), ((0, 0), (0, 0))
    attrs["padding"] = Padding((padding[0], padding[1]))
    if x.is_cuda:
        return stock(x, weight, bias, **attrs)
    pointwise = weight.shape[2] == weight.shape[3] == 1 and not any(map(any, padding))
    if pointwise and few and max(rows, columns) > 1:
        x, attrs["stride"] = pointwise_samples_first(x, attrs["stride"], attrs["layout"]), (1, 1)
    elif skips_rows:
        x, attrs["stride"] = one_row_samples_first(x, rows, attrs["layout"]), (1, columns)
    return sums_in_float32(stock, x, weight, bias, **attrs)


def seen(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Sighting:
    attrs = {"stride": pair(stride), "padding": pair(padding), "dilation": pair(dilation)}
    return Sighting("conv2d", (input, weight, bias), attrs | {"groups": groups, "layout": "NCHW"})


CONV2D = Binding(
    "conv2d", stock, corrected, {(F.conv2d,): seen}, own_halves="cuDNN sums in float32 already"
)
