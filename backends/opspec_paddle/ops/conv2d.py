from typing import Any

import paddle.nn.functional as F
from paddle import Tensor

from opspec.adapter_kit.bindings import Binding, correction
from opspec.spec.windows import Padding
from opspec.trace.recording import Sighting
from opspec_paddle.ops._shared import seen_padding, stock_padding


def stock(*tensors: Tensor | None, padding: Padding, layout: str, **attrs: Any) -> Tensor:
    return F.conv2d(*tensors, padding=stock_padding(padding), data_format=layout, **attrs)


@correction
def padding_spelled_out(*tensors: Tensor | None, padding: Padding, **attrs: Any) -> Tensor:
    """`conv2d` drops the dilation when the padding is named "same"."""
    return stock(*tensors, padding=Padding(padding), **attrs)


def seen(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    padding_algorithm: str = "EXPLICIT",
    dilation: Any = 1,
    groups: int = 1,
    data_format: str = "NCHW",
    *_: object,
    **__: object,
) -> Sighting:
    """The function behind the convolution layers. It adds the bias with a second kernel."""
    attrs = {"stride": stride, "padding": seen_padding(padding, padding_algorithm)}
    attrs |= {"dilation": dilation, "groups": groups, "layout": data_format}
    return Sighting("conv2d", (x, weight, bias), attrs)


def seen_depthwise(x: Tensor, weight: Tensor, *attrs: Any) -> Sighting:
    stride, padding, algorithm, groups, dilation, layout = attrs
    return seen(x, weight, None, stride, padding, algorithm, dilation, groups, layout)


_RECORDED = {
    ("nn.functional.conv._conv_nd",): seen,
    ("conv2d",): lambda x, weight, *attrs: seen(x, weight, None, *attrs),
    ("depthwise_conv2d",): seen_depthwise,
}
CONV2D = Binding("conv2d", stock, padding_spelled_out, _RECORDED)
