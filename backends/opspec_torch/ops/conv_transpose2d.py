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


def stock(x: Tensor, weight: Tensor, bias: Tensor | None, **attrs: Any) -> Tensor:
    layout, attrs["padding"] = attrs.pop("layout"), one_amount_an_axis(attrs["padding"])
    return in_layout(lambda x: F.conv_transpose2d(x, weight, bias, **attrs), x, layout)


@correction
def transposed_conv_cuts_last(*tensors: Any, padding: Padding, layout: str, **attrs: Any) -> Tensor:
    """`conv_transpose2d` takes no uneven padding."""
    y = stock(*tensors, padding=Padding(((0, 0), (0, 0))), layout=layout, **attrs)
    cuts: list[Pair] = [(-before, -after) for before, after in padding]
    return F.pad(y, last_axis_first(cuts if layout == "NCHW" else (*cuts, (0, 0))))


def corrected(x: Tensor, weight: Tensor, bias: Tensor | None, **attrs: Any) -> Any:
    kernel = stock if is_symmetric(attrs["padding"]) else transposed_conv_cuts_last
    if x.is_cuda:
        return kernel(x, weight, bias, **attrs)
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
