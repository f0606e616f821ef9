from typing import Any

import paddle.nn.functional as F
from paddle import Tensor

from opspec.adapter_kit.bindings import Binding
from opspec.spec.windows import Padding
from opspec_paddle.ops._shared import stock_padding


def stock(*tensors: Tensor | None, padding: Padding, layout: str, **attrs: Any) -> Tensor:
    # Paddle's "SAME" is another padding, so it gets the amounts.
    amounts = stock_padding(Padding(padding))
    return F.conv2d_transpose(*tensors, padding=amounts, data_format=layout, **attrs)


CONV_TRANSPOSE2D = Binding("conv_transpose2d", stock)
