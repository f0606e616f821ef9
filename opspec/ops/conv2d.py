from typing import Any, ClassVar

from opspec.ops._convolution import Maps
from opspec.spec import integers, limits, windows
from opspec.spec.argument_types import Amounts, Int, Ints, Tensor, TensorT
from opspec.spec.attributes import is_int
from opspec.spec.dtypes import Array
from opspec.spec.inputs import BIAS, Autocast, Input, Role
from opspec.spec.layout import channel_axis, channel_shape, channels_first, image_shape, into_layout
from opspec.spec.op import Arguments, Attrs, Op, Shape, TensorInfo
from opspec.spec.rounding import Precision


class Conv2d(Op):
    """Cross-correlation. `weight` is `(out, in / groups, kh, kw)` in either layout.

    `padding` is an int, `(h, w)`, `((top, bottom), (left, right))`, `"valid"`, `"same"` or
    `"full"`. Same gives `ceil(n / stride)` outputs, counts dilation and puts an odd element at the
    end. Full pads `dilation * (k - 1)` on each side. Unspecified: a non-finite value times padding,
    or times a position that the stride or dilation skips in a gradient.
    """

    name = "conv2d"
    takes = (
        windows.IMAGES,
        Input("weight", "The filters, as (out, in / groups, kh, kw).", Role.PARAMETER),
        BIAS,
    )
    attributes: ClassVar = windows.WINDOW_ATTRIBUTES | {
        "groups": "How many groups of channels are convolved apart."
    }
    autocast = Autocast.HALF
    sums_terms = True
    rules: ClassVar = windows.WINDOW_RULES | {
        "weight": "weight is (out, in / groups, kh, kw), with no size 0",
        "groups": "groups is a positive int that divides the output channels",
        "channels": "x has groups * weight.shape[1] channels",
        "bias": "bias is (out,)",
        "kernel-fits": "the dilated kernel is no larger than the padded input",
    }

    def arguments(
        self,
        x: TensorT,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        stride: Ints = 1,
        padding: Amounts | str = 0,
        dilation: Ints = 1,
        groups: Int = 1,
        layout: str = "NCHW",
    ) -> Arguments:
        attrs = {"stride": stride, "padding": padding, "dilation": dilation}
        return (x, weight, bias), attrs | {"groups": groups, "layout": layout}

    def check(
        self, x: TensorInfo, weight: TensorInfo, bias: TensorInfo | None, groups: Any, **given: Any
    ) -> Attrs:
        self.check_floats(x=x, weight=weight, bias=bias)
        windows.check_image(self, x)
        sized = all(size is not None and size > 0 for size in weight.shape)
        self.require(len(weight.shape) == 4 and sized, "weight", weight=weight)
        attrs = windows.check_windows(self, x, weight.shape[2:], **given)
        divides = is_int(groups) and groups > 0 and weight.shape[0] % groups == 0
        self.require(divides, "groups", weight=weight, groups=groups)
        layout = attrs["layout"]
        matches = x.shape[channel_axis(4, layout)] == groups * weight.shape[1]
        self.require(matches, "channels", x=x, weight=weight, groups=groups, layout=layout)
        if bias is not None:
            self.require(bias.shape == weight.shape[:1], "bias", weight=weight, bias=bias)
        result = [x.shape[0], weight.shape[0]]
        for axis in windows.window_axes(x.shape, weight.shape[2:], **attrs):
            self.require(axis.windows > 0, "kernel-fits", x=x, weight=weight, **attrs)
            result.append(axis.windows)
        self.require(limits.fits(result), "too-large", x=x, weight=weight, **attrs)
        return attrs | {"groups": int(groups)}

    def shape(self, x: TensorInfo, weight: TensorInfo, bias: Any, **attrs: Any) -> Shape:
        size = [axis.windows for axis in windows.window_axes(x.shape, weight.shape[2:], **attrs)]
        return image_shape(x.shape[0], weight.shape[0], size, attrs["layout"])

    def forward(self, x: Array, weight: Array, bias: Array | None, **attrs: Any) -> Array:
        maps, layout = _maps(x, weight, attrs), attrs["layout"]
        x, weight = integers.narrowed(weight[0].size, x, weight)
        y = maps.output(channels_first(x, layout), weight)
        return into_layout(y if bias is None else y + bias[:, None, None], layout)

    def backward(
        self, grad: Array, x: Array, weight: Array, bias: Array | None, **attrs: Any
    ) -> tuple[Any, ...]:
        maps, layout = _maps(x, weight, attrs), attrs["layout"]
        narrow, weight = integers.narrowed(maps.uses, grad, weight)
        images = integers.narrowed(maps.positions, grad, x)
        return (
            into_layout(maps.input_gradient(channels_first(narrow, layout), weight), layout),
            maps.weight_gradient(*(channels_first(array, layout) for array in images)),
            None if bias is None else channels_first(grad, layout).sum((0, 2, 3)),
        )

    def forward_error(
        self, p: Precision, y: Array, x: Array, weight: Array, bias: Array | None, **attrs: Any
    ) -> Any:
        maps, layout = _maps(x, weight, attrs), attrs["layout"]
        if integers.are_exact(p, weight[0].size, x, weight) and integers.is_small(bias):
            shape = channel_shape(4, layout)
            return integers.offset_error(p, y, None if bias is None else bias.reshape(shape))
        offset = None if bias is None else bias[:, None, None]
        return into_layout(maps.output_error(p, channels_first(x, layout), weight, offset), layout)

    def backward_error(
        self, p: Precision, grad: Array, x: Array, weight: Array, bias: Array | None, **attrs: Any
    ) -> tuple[Any, ...]:
        maps, layout = _maps(x, weight, attrs), attrs["layout"]
        pairs = (maps.uses, grad, weight), (maps.positions, grad, x)
        if all(integers.are_exact(p, *pair) for pair in pairs):
            return 0.0, 0.0, 0.0
        grad, x = channels_first(grad, layout), channels_first(x, layout)
        return (
            into_layout(maps.input_gradient_error(p, grad, weight), layout),
            maps.weight_gradient_error(p, grad, x),
            p.exact_sum_error(grad, [0, 2, 3]),
        )


def _maps(x: Array, weight: Array, attrs: Attrs) -> Maps:
    axes = windows.window_axes(x.shape, weight.shape[2:], **attrs)
    return Maps(len(x), weight.shape, axes, attrs["groups"])


OP = Conv2d()
