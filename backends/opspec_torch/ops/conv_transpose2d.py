from typing import Any

import torch.nn.functional as F
from torch import Tensor

from opspec.adapter_kit.bindings import Binding, correction
from opspec.adapter_kit.positions import last_axis_first
from opspec.spec.windows import Padding, Pair
from opspec.trace.recording import Sighting
from opspec_torch.ops._shared import (
    in_layout,
    is_symmetric,
    one_amount_an_axis,
    pair,
    sums_in_float32,
)
from opspec_torch.ops.conv2d import CHANNEL_BLOCK


def stock(x: Tensor, weight: Tensor, bias: Tensor | None, **attrs: Any) -> Tensor:
    layout, attrs["padding"] = attrs.pop("layout"), one_amount_an_axis(attrs["padding"])
    return in_layout(lambda x: F.conv_transpose2d(x, weight, bias, **attrs), x, layout)


@correction
def transposed_conv_cuts_last(*tensors: Any, padding: Padding, layout: str, **attrs: Any) -> Tensor:
    """`conv_transpose2d` takes no uneven padding."""
    y = stock(*tensors, padding=Padding(((0, 0), (0, 0))), layout=layout, **attrs)
    cuts: list[Pair] = [(-before, -after) for before, after in padding]
    return F.pad(y, last_axis_first(cuts if layout == "NCHW" else (*cuts, (0, 0))))


@correction
def transposed_conv_spreads_first(x: Tensor, axis: int, stride: int, more: int) -> Tensor:
    """The gradients of `conv_transpose2d` run those strided `conv2d` kernels that corrupt memory.

    Along a kernel axis of 1, zeros between the inputs take the stride's place.
    """
    after = (0, 0) * (x.dim() - axis - 1)
    spread = F.pad(x.unsqueeze(axis + 1), (*after, 0, stride - 1)).flatten(axis, axis + 1)
    return F.pad(spread, (*after, 0, more + 1 - stride))


def corrected(x: Tensor, weight: Tensor, bias: Tensor | None, **attrs: Any) -> Any:
    kernel = stock if is_symmetric(attrs["padding"]) else transposed_conv_cuts_last
    if x.is_cuda:
        return kernel(x, weight, bias, **attrs)
    if weight.shape[1] < CHANNEL_BLOCK and weight.shape[2] == 1:
        stride, more = list(attrs["stride"]), list(attrs["output_padding"])
        for i in (0, 1):
            if weight.shape[2 + i] == 1 and stride[i] > 1:
                axis = attrs["layout"].index("HW"[i])
                x = transposed_conv_spreads_first(x, axis, stride[i], more[i])
                stride[i], more[i] = 1, 0
        attrs |= {"stride": tuple(stride), "output_padding": tuple(more)}
    return sums_in_float32(kernel, x, weight, bias, **attrs)


def seen(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Sighting | None:
    if input.dim() != 4:
        return None
    attrs = {"stride": pair(stride), "padding": pair(padding), "dilation": pair(dilation)}
    attrs |= {"output_padding": pair(output_padding), "groups": groups, "layout": "NCHW"}
    return Sighting("conv_transpose2d", (input, weight, bias), attrs)


CONV_TRANSPOSE2D = Binding(
    "conv_transpose2d",
    stock,
    corrected,
    {(F.conv_transpose2d,): seen},
    own_halves="cuDNN sums in float32 already",
)
