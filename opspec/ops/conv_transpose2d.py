from collections.abc import Sequence
from typing import Any, ClassVar

from opspec.ops._convolution import Maps
from opspec.spec import attributes, integers, limits, windows
from opspec.spec.argument_types import Amounts, Int, Ints, Tensor, TensorT
from opspec.spec.dtypes import Array
from opspec.spec.inputs import BIAS, Autocast, Input, Role
from opspec.spec.layout import (
    channel_axis,
    channel_shape,
    channels_first,
    image_shape,
    into_layout,
    spatial_size,
)
from opspec.spec.op import Arguments, Attrs, Op, Shape, TensorInfo
from opspec.spec.rounding import Precision
from opspec.spec.windows import Axis, Padding, Pair


class ConvTranspose2d(Op):
    """conv2d's input gradient, plus a bias. `weight` is `(in, out / groups, kh, kw)`.

    Each input element adds its multiple of the filters, unflipped, `stride` further on than its
    neighbour. That gives `(n - 1) * stride + dilation * (k - 1) + 1` outputs along an axis.
    `output_padding` adds more at the end, and `padding` is then cut from either side. Same leaves
    `n * stride` outputs and cuts an odd element from the end. Full cuts `dilation * (k - 1)` from
    each side. Unspecified: a non-finite value times a position that is cut, or that the stride or
    dilation skips.
    """

    name = "conv_transpose2d"
    takes = (
        windows.IMAGES,
        Input("weight", "The filters, as (in, out / groups, kh, kw).", Role.PARAMETER),
        BIAS,
    )
    attributes: ClassVar = windows.WINDOW_ATTRIBUTES | {
        "stride": "The step in the result between inputs, for both axes or as (h, w).",
        "output_padding": "Further outputs at the end of each axis, for both or as (h, w).",
        "groups": "How many groups of channels are convolved apart.",
    }
    autocast = Autocast.HALF
    sums_terms = True
    rules: ClassVar = windows.WINDOW_RULES | {
        "weight": "weight is (in, out / groups, kh, kw), with no size 0",
        "groups": "groups is a positive int that divides the input channels",
        "channels": "x has weight.shape[0] channels",
        "bias": "bias is (groups * weight.shape[1],)",
        "output_padding": "output_padding is an int or a pair of them, never negative, and less "
        "than the stride or the dilation",
        "same": 'for "same", the dilated kernel and output_padding together cover the stride',
        "no-output": "the padding leaves at least one output along each axis",
        "too-large": "the result has at most 2^40 elements before the padding is cut, where an "
        "empty axis counts as size 1",
    }

    def arguments(
        self,
        x: TensorT,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        stride: Ints = 1,
        padding: Amounts | str = 0,
        output_padding: Ints = 0,
        dilation: Ints = 1,
        groups: Int = 1,
        layout: str = "NCHW",
    ) -> Arguments:
        attrs = {"stride": stride, "padding": padding, "output_padding": output_padding}
        return (x, weight, bias), attrs | {"dilation": dilation, "groups": groups, "layout": layout}

    def check(
        self, x: TensorInfo, weight: TensorInfo, bias: TensorInfo | None, groups: Any, **given: Any
    ) -> Attrs:
        self.check_floats(x=x, weight=weight, bias=bias)
        windows.check_image(self, x)
        sized = all(size is not None and size > 0 for size in weight.shape)
        self.require(len(weight.shape) == 4 and sized, "weight", weight=weight)
        attrs = self._check_windows(weight.shape[2:], **given)
        divides = attributes.is_int(groups) and groups > 0 and weight.shape[0] % groups == 0
        self.require(divides, "groups", weight=weight, groups=groups)
        layout, outputs = attrs["layout"], int(groups) * weight.shape[1]
        matches = x.shape[channel_axis(4, layout)] == weight.shape[0]
        self.require(matches, "channels", x=x, weight=weight, layout=layout)
        if bias is not None:
            self.require(bias.shape == (outputs,), "bias", weight=weight, bias=bias, groups=groups)
        uncut = [x.shape[0], outputs]
        for axis in result_axes(x.shape, weight.shape[2:], **attrs):
            farthest = max(axis.stride, axis.dilation, axis.before, axis.after, axis.span)
            self.require(farthest <= limits.MAX_AMOUNT, "too-far", weight=weight, **attrs)
            self.require(axis.size > 0, "no-output", x=x, weight=weight, **attrs)
            uncut.append(axis.before + axis.size + axis.overhang)
        self.require(limits.fits(uncut), "too-large", x=x, weight=weight, **attrs)
        return attrs | {"groups": int(groups)}

    def _check_windows(
        self,
        kernel: Shape,
        stride: Any,
        padding: Any,
        output_padding: Any,
        dilation: Any,
        layout: Any,
    ) -> Attrs:
        layout = attributes.check_layout(self, layout)
        stride = attributes.positive_pair(self, "stride", stride)
        dilation = attributes.positive_pair(self, "dilation", dilation)
        more = attributes.plain(output_padding)
        more = (more, more) if attributes.is_int(more) else more
        valid = attributes.is_int_pair(more) and all(
            0 <= more[i] < max(stride[i], dilation[i]) for i in (0, 1)
        )
        steps = {"stride": stride, "dilation": dilation}
        self.require(valid, "output_padding", output_padding=output_padding, **steps)
        more = int(more[0]), int(more[1])
        if name := windows.padding_name(self, padding):
            cuts = [_cut(name, dilation[i] * (kernel[i] - 1), stride[i], more[i]) for i in (0, 1)]
            self.require(min(cuts) >= 0, "same", kernel=kernel, output_padding=more, **steps)
            pairs = [(cut // 2, cut - cut // 2) for cut in cuts]
            padding = windows.NAMED_PADDINGS[name]((pairs[0], pairs[1]))
        else:
            padding = windows.explicit_padding(self, padding)
        return steps | {"padding": padding, "output_padding": more, "layout": layout}

    def shape(self, x: TensorInfo, weight: TensorInfo, bias: Any, **attrs: Any) -> Shape:
        size = [axis.size for axis in result_axes(x.shape, weight.shape[2:], **attrs)]
        return image_shape(x.shape[0], attrs["groups"] * weight.shape[1], size, attrs["layout"])

    def forward(self, x: Array, weight: Array, bias: Array | None, **attrs: Any) -> Array:
        maps, layout = _maps(x, weight, attrs), attrs["layout"]
        x, weight = integers.narrowed(maps.uses, x, weight)
        y = maps.input_gradient(channels_first(x, layout), weight)
        return into_layout(y if bias is None else y + bias[:, None, None], layout)

    def backward(
        self, grad: Array, x: Array, weight: Array, bias: Array | None, **attrs: Any
    ) -> tuple[Any, ...]:
        maps, layout = _maps(x, weight, attrs), attrs["layout"]
        narrow, weight = integers.narrowed(maps.taps, grad, weight)
        images = integers.narrowed(maps.positions, x, grad)
        return (
            into_layout(maps.output(channels_first(narrow, layout), weight), layout),
            maps.weight_gradient(*(channels_first(array, layout) for array in images)),
            None if bias is None else channels_first(grad, layout).sum((0, 2, 3)),
        )

    def forward_error(
        self, p: Precision, y: Array, x: Array, weight: Array, bias: Array | None, **attrs: Any
    ) -> Any:
        maps, layout = _maps(x, weight, attrs), attrs["layout"]
        if integers.are_exact(p, maps.uses, x, weight) and integers.is_small(bias):
            shape = channel_shape(4, layout)
            return integers.offset_error(p, y, None if bias is None else bias.reshape(shape))
        offset = None if bias is None else bias[:, None, None]
        error = maps.input_gradient_error(p, channels_first(x, layout), weight, offset)
        return into_layout(error, layout)

    def backward_error(
        self, p: Precision, grad: Array, x: Array, weight: Array, bias: Array | None, **attrs: Any
    ) -> tuple[Any, ...]:
        maps, layout = _maps(x, weight, attrs), attrs["layout"]
        planes = channels_first(grad, layout)
        # The bias's gradient has a term for each output, and so more than the weight's.
        terms = max(maps.positions, planes[:, 0].size)
        if integers.are_exact(p, maps.taps, grad, weight) and integers.are_exact(p, terms, grad, x):
            return 0.0, 0.0, 0.0
        return (
            into_layout(maps.output_error(p, planes, weight), layout),
            maps.weight_gradient_error(p, channels_first(x, layout), planes),
            p.exact_sum_error(planes, [0, 2, 3]),
        )


def _cut(name: str, reach: int, stride: int, more: int) -> int:
    """What a named padding takes from both ends of an axis together."""
    return {"valid": 0, "same": reach + 1 + more - stride, "full": 2 * reach}[name]


def result_axes(
    shape: Shape,
    kernel: Sequence[int],
    *,
    stride: Pair,
    padding: Padding,
    output_padding: Pair,
    dilation: Pair,
    layout: str,
    **_: Any,
) -> tuple[Axis, Axis]:
    """The windows of the convolution that takes the result back to `shape`.

    `after` is negative where the last outputs lie past every window.
    """
    size, axes = spatial_size(shape, layout), []
    for i in (0, 1):
        before, after = padding[i][0], padding[i][1] - output_padding[i]
        length = (size[i] - 1) * stride[i] + dilation[i] * (kernel[i] - 1) + 1 - before - after
        axes.append(Axis(length, kernel[i], stride[i], dilation[i], before, after, False))
    return axes[0], axes[1]


def _maps(x: Array, weight: Array, attrs: Attrs) -> Maps:
    axes = result_axes(x.shape, weight.shape[2:], **attrs)
    return Maps(len(x), weight.shape, axes, attrs["groups"])


OP = ConvTranspose2d()
