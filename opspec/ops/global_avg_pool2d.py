import math
from typing import Any, ClassVar

import numpy as np

from opspec.spec.argument_types import TensorT
from opspec.spec.attributes import LAYOUT_ATTRIBUTE, check_layout
from opspec.spec.dtypes import Array
from opspec.spec.layout import channel_axis, spatial_axes, spatial_size
from opspec.spec.op import Arguments, Attrs, Op, Shape, TensorInfo
from opspec.spec.rounding import Precision, magnitude
from opspec.spec.windows import IMAGE_RULES, IMAGES, check_image


class GlobalAvgPool2d(Op):
    """The mean over height and width. Returns `(N, C)`."""

    name = "global_avg_pool2d"
    takes = (IMAGES,)
    attributes: ClassVar = LAYOUT_ATTRIBUTE
    sums_terms = True
    rules: ClassVar = IMAGE_RULES

    def arguments(self, x: TensorT, *, layout: str = "NCHW") -> Arguments:
        return (x,), {"layout": layout}

    def check(self, x: TensorInfo, *, layout: Any) -> Attrs:
        self.check_floats(x=x)
        check_image(self, x)
        return {"layout": check_layout(self, layout)}

    def shape(self, x: TensorInfo, *, layout: str) -> Shape:
        return x.shape[0], x.shape[channel_axis(4, layout)]

    def forward(self, x: Array, *, layout: str) -> Array:
        return np.asarray(x.mean(spatial_axes(layout)))

    def backward(self, grad: Array, x: Array, *, layout: str) -> tuple[Array]:
        share = grad / math.prod(spatial_size(x.shape, layout))
        return (np.broadcast_to(np.expand_dims(share, spatial_axes(layout)), x.shape),)

    def forward_error(self, p: Precision, y: Array, x: Array, *, layout: str) -> Array:
        axes = spatial_axes(layout)
        summed = p.sum_error(x, axes).squeeze(axes) / math.prod(spatial_size(x.shape, layout))
        # The terms may be scaled before they are summed, or the sum after.
        scaled = self.forward(2 * p.sum_u * magnitude(x) + p.flushed(x), layout=layout)
        return np.asarray(summed + scaled + (2 * p.u + p.fast.division) * magnitude(y))

    def backward_error(self, p: Precision, grad: Array, x: Array, *, layout: str) -> tuple[Array]:
        return self.backward((2 * p.u + p.fast.division) * magnitude(grad), x, layout=layout)


OP = GlobalAvgPool2d()
