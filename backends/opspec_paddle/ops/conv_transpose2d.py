from typing import Any

import paddle.nn.functional as F
from paddle import Tensor

from opspec.adapter_kit.bindings import Binding, correction
from opspec.adapter_kit.composed import per_channel
from opspec.spec.windows import Padding
from opspec.trace.recording import Sighting
from opspec_paddle.ops._shared import seen_padding, stock_padding
from opspec_paddle.ops.pad import pad_by_index


def stock(*tensors: Tensor | None, padding: Padding, layout: str, **attrs: Any) -> Tensor:
    # Paddle's "SAME" is another padding, so it gets the amounts.
    amounts = stock_padding(Padding(padding))
    return F.conv2d_transpose(*tensors, padding=amounts, data_format=layout, **attrs)


@correction
def transposed_conv_pads_last(x: Tensor, weight: Tensor, bias: Tensor | None, **attrs: Any) -> Any:
    """`conv2d_transpose` raises if `output_padding` reaches the stride."""
    layout = attrs["layout"]
    plain: dict[str, Any] = {"padding": Padding(((0, 0), (0, 0))), "output_padding": 0}
    ends = zip(attrs["padding"], attrs["output_padding"], strict=True)
    spatial = [(-before, more - after) for (before, after), more in ends]
    widths = ((0, 0), (0, 0), *spatial) if layout == "NCHW" else ((0, 0), *spatial, (0, 0))
    y = stock(x, weight, None, **attrs | plain)
    # In two steps, as the cut may reach into what is added.
    for part in (max, min):
        some = tuple((part(before, 0), part(after, 0)) for before, after in widths)
        y = pad_by_index(y, widths=some, mode="constant", value=0.0)
    return y if bias is None else y + per_channel(bias, y, layout)


def corrected(*tensors: Any, **attrs: Any) -> Any:
    stride, more = attrs["stride"], attrs["output_padding"]
    fits = more[0] < stride[0] and more[1] < stride[1]
    return (stock if fits else transposed_conv_pads_last)(*tensors, **attrs)


def seen(x: Tensor, weight: Tensor, *given: Any) -> Sighting | None:
    stride, padding, more, size, algorithm, groups, dilation, layout = given
    if size or algorithm == "SAME":  # the recorder works the amounts out from the result
        return None
    attrs = {"stride": stride, "padding": seen_padding(padding, algorithm), "groups": groups}
    attrs |= {"output_padding": more or 0, "dilation": dilation, "layout": layout}
    return Sighting("conv_transpose2d", (x, weight, None), attrs)


_RECORDED = {("conv2d_transpose", "depthwise_conv2d_transpose"): seen}
CONV_TRANSPOSE2D = Binding("conv_transpose2d", stock, corrected, _RECORDED)
