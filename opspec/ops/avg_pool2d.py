import math
from typing import Any, ClassVar

import numpy as np

from opspec.spec import windows
from opspec.spec.argument_types import Amounts, Ints, TensorT
from opspec.spec.attributes import flag
from opspec.spec.dtypes import Array
from opspec.spec.layout import channels_first, into_layout
from opspec.spec.op import Arguments, Attrs, Op, Shape, TensorInfo
from opspec.spec.rounding import UNSPECIFIED, Precision, magnitude


class AvgPool2d(Op):
    """The mean of each window. `stride`, `padding` and `ceil_mode` are as for max_pool2d.

    With `count_include_pad` a window is divided by the number of its input and padding elements,
    and without it by that of its input elements. What ceil mode adds past the padding never
    counts. Unspecified: the gradient of a plane whose incoming gradient holds an infinity.
    """

    name = "avg_pool2d"
    takes = (windows.IMAGES,)
    attributes: ClassVar = windows.POOL_ATTRIBUTES | {
        "count_include_pad": "Whether padding counts in a window's divisor."
    }
    sums_terms = True
    rules: ClassVar = {k: v for k, v in windows.POOL_RULES.items() if k != "dilation"} | {
        "count_include_pad": "count_include_pad is True or False"
    }

    def arguments(
        self,
        x: TensorT,
        kernel: Ints,
        *,
        stride: Ints | None = None,
        padding: Amounts | str = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        layout: str = "NCHW",
    ) -> Arguments:
        attrs = {"kernel": kernel, "stride": stride, "padding": padding, "ceil_mode": ceil_mode}
        return (x,), attrs | {"count_include_pad": count_include_pad, "layout": layout}

    def check(self, x: TensorInfo, *, count_include_pad: Any, **given: Any) -> Attrs:
        attrs = {k: v for k, v in windows.check_pool(self, x, **given).items() if k != "dilation"}
        return attrs | {"count_include_pad": flag(self, "count_include_pad", count_include_pad)}

    def shape(self, x: TensorInfo, **attrs: Any) -> Shape:
        return windows.pooled_shape(x, **attrs)

    def forward(self, x: Array, **attrs: Any) -> Array:
        axes, layout = windows.window_axes(x.shape, **attrs), attrs["layout"]
        totals = windows.gather(channels_first(x, layout), axes).sum((4, 5))
        return into_layout(totals / divisors(axes, attrs["count_include_pad"], np.arange), layout)

    def backward(self, grad: Array, x: Array, **attrs: Any) -> tuple[Array]:
        axes, layout = windows.window_axes(x.shape, **attrs), attrs["layout"]
        share = channels_first(grad, layout) / divisors(axes, attrs["count_include_pad"], np.arange)
        return (into_layout(windows.spread(share, axes), layout),)

    def forward_error(self, p: Precision, y: Array, x: Array, **attrs: Any) -> Array:
        count, mean_size = math.prod(attrs["kernel"]), self.forward(magnitude(x), **attrs)
        # The terms may be scaled before they are summed, or the sum after.
        error = (count + 2) * p.sum_u * mean_size + (2 * p.u + p.fast.division) * magnitude(y)
        return p.unless_overflow(mean_size * count, error + self.forward(p.flushed(x), **attrs))

    def backward_error(self, p: Precision, grad: Array, x: Array, **attrs: Any) -> tuple[Array]:
        count = math.prod(-(-k // s) for k, s in zip(attrs["kernel"], attrs["stride"], strict=True))
        total = self.backward(magnitude(grad), x, **attrs)[0]
        # Each window's share may be rounded, or flushed, before the shares are added.
        error = (count * p.sum_u + 2 * p.u + p.fast.division) * total + count * p.tiny * (total > 0)
        planes = (2, 3) if attrs["layout"] == "NCHW" else (1, 2)
        return (np.where(np.isinf(grad).any(planes, keepdims=True), UNSPECIFIED, error),)


def divisors(axes: tuple[windows.Axis, windows.Axis], count_include_pad: bool, arange: Any) -> Any:
    """What each window is divided by, as (rows, columns). `arange` may be any framework's."""
    counts = []
    for axis in axes:
        start = arange(axis.windows) * axis.stride - axis.before
        low, high = (-axis.before, axis.size + axis.after) if count_include_pad else (0, axis.size)
        counts.append((start + axis.kernel).clip(low, high) - start.clip(low, high))
    return counts[0][:, None] * counts[1][None, :]


OP = AvgPool2d()
