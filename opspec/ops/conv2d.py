import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from opspec.spec import integers, limits, windows
from opspec.spec.argument_types import Amounts, Int, Ints, Tensor, TensorT
from opspec.spec.attributes import is_int
from opspec.spec.dtypes import Array
from opspec.spec.inputs import BIAS, Autocast, Input, Role
from opspec.spec.layout import channel_axis, channel_shape, channels_first, image_shape, into_layout
from opspec.spec.op import Arguments, Attrs, Op, Shape, TensorInfo
from opspec.spec.rounding import UNSPECIFIED, Precision, magnitude

# How many gathered elements the reference holds at once.
_CHUNK = 1 << 23
# max |A'| |G| |B'| of Winograd's F(4, 3) is 88 / 3 along each axis; F(2, 3) grows less.
_WINOGRAD_GROWTH = (88 / 3) ** 2
_WINOGRAD_ROUNDINGS = 12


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
        maps, layout = _Maps(x, weight, attrs), attrs["layout"]
        x, weight = integers.narrowed(weight[0].size, x, weight)
        y = maps.output(channels_first(x, layout), weight)
        return into_layout(y if bias is None else y + bias[:, None, None], layout)

    def backward(
        self, grad: Array, x: Array, weight: Array, bias: Array | None, **attrs: Any
    ) -> tuple[Any, ...]:
        maps, layout = _Maps(x, weight, attrs), attrs["layout"]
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
        maps, layout = _Maps(x, weight, attrs), attrs["layout"]
        if integers.are_exact(p, weight[0].size, x, weight) and integers.is_small(bias):
            shape = channel_shape(4, layout)
            return integers.offset_error(p, y, None if bias is None else bias.reshape(shape))
        x = channels_first(x, layout)
        offset = None if bias is None else bias[:, None, None]
        repeats = p.repeats(weight, [1, 2, 3]).reshape(-1, 1, 1)
        error = p.product_error(
            maps.output, x, weight, count=weight[0].size, repeats=repeats, offset=offset
        )
        error = error + maps.winograd_error(p, maps.output, x, weight, weight.shape[1])
        if not np.isfinite(weight).all():
            odd = 1.0 - np.isfinite(weight)
            on_padding = maps.output(np.ones_like(x), odd) < odd.sum((1, 2, 3))[:, None, None]
            error = np.where(on_padding, UNSPECIFIED, error)
        return into_layout(error, layout)

    def backward_error(
        self, p: Precision, grad: Array, x: Array, weight: Array, bias: Array | None, **attrs: Any
    ) -> tuple[Any, ...]:
        maps, layout = _Maps(x, weight, attrs), attrs["layout"]
        pairs = (maps.uses, grad, weight), (maps.positions, grad, x)
        if all(integers.are_exact(p, *pair) for pair in pairs):
            return 0.0, 0.0, 0.0
        grad, x = channels_first(grad, layout), channels_first(x, layout)
        outputs, positions = len(weight) // maps.groups, maps.positions

        repeats = p.repeats(weight, [0, 2, 3]).max()
        dx = p.product_error(maps.input_gradient, grad, weight, count=maps.uses, repeats=repeats)
        dx = dx + maps.winograd_error(p, maps.input_gradient, grad, weight, outputs)
        dx = _free_where_zeros_meet(maps.input_gradient, grad, weight, dx, maps.by_input_channel)

        repeats = np.minimum(
            p.repeats(grad, [0, 2, 3]).reshape(-1, 1, 1, 1), p.repeats(x, [0, 2, 3]).max()
        )
        dweight = p.product_error(maps.weight_gradient, grad, x, count=positions, repeats=repeats)
        dweight = dweight + maps.winograd_error(p, maps.weight_gradient, grad, x, positions)
        dweight = _free_where_zeros_meet(maps.weight_gradient, grad, x, dweight, maps.by_filter)
        return into_layout(dx, layout), dweight, p.exact_sum_error(grad, [0, 2, 3])


class _Maps:
    """The three bilinear maps of one convolution, on channels-first arrays."""

    def __init__(self, x: Array, weight: Array, attrs: Attrs) -> None:
        self.axes = windows.window_axes(x.shape, weight.shape[2:], **attrs)
        self.groups: int = attrs["groups"]
        self.x_shape = channels_first(x, attrs["layout"]).shape
        self.weight_shape = weight.shape
        self.size = (self.axes[0].windows, self.axes[1].windows)
        # The most products in an element of the input's gradient, and of the weight's.
        self.uses = len(weight) // self.groups * math.prod(weight.shape[2:])
        self.positions = self.x_shape[0] * math.prod(self.size)

    def _batches(self) -> Iterator[slice]:
        taps = self.groups * math.prod(self.weight_shape[1:]) * math.prod(self.size)
        step = max(_CHUNK // taps, 1)
        return (slice(start, start + step) for start in range(0, self.x_shape[0], step))

    def _columns(self, x: Array) -> Array:
        """(groups, taps, batch * positions)"""
        taps = windows.gather(x, self.axes).transpose(1, 4, 5, 0, 2, 3)
        return taps.reshape(self.groups, math.prod(self.weight_shape[1:]), -1)

    def _grouped(self, array: Array) -> Array:
        """(groups, out / groups, everything else)"""
        return array.reshape(self.groups, self.weight_shape[0] // self.groups, -1)

    def output(self, x: Array, weight: Array) -> Array:
        y = np.empty((len(x), len(weight), *self.size))
        for batch in self._batches():
            part = self._grouped(weight) @ self._columns(x[batch])
            y[batch] = part.reshape(len(weight), -1, *self.size).swapaxes(0, 1)
        return y

    def input_gradient(self, grad: Array, weight: Array) -> Array:
        dx = np.empty(self.x_shape)
        for batch in self._batches():
            taps = self._grouped(weight).swapaxes(1, 2) @ self._grouped(grad[batch].swapaxes(0, 1))
            taps = taps.reshape(self.x_shape[1], *weight.shape[2:], -1, *self.size)
            dx[batch] = windows.scatter(taps.transpose(3, 0, 4, 5, 1, 2), self.axes)
        return dx

    def weight_gradient(self, grad: Array, x: Array) -> Array:
        total = np.zeros(self.weight_shape)
        for batch in self._batches():
            part = self._grouped(grad[batch].swapaxes(0, 1)) @ self._columns(x[batch]).swapaxes(
                1, 2
            )
            total += part.reshape(self.weight_shape)
        return total

    def by_input_channel(self, grad: Array, weight: Array) -> Array:
        """For two masks, the planes of the input gradient that either one reaches."""
        taps = weight.reshape(self.groups, -1, *weight.shape[1:]).any((1, 3, 4)).reshape(1, -1)
        planes = grad.any((2, 3)).reshape(len(grad), self.groups, len(weight) // self.groups)
        # Zero-stuffed taps exist only under dilation; otherwise the gradient stays in its window.
        dilated = any(axis.dilation > 1 for axis in self.axes)
        reached = taps | (np.repeat(planes.any(2), weight.shape[1], axis=1) & dilated)
        return np.asarray(reached[..., None, None])

    def by_filter(self, grad: Array, x: Array) -> Array:
        """For two masks, the filters of the weight gradient that either one reaches."""
        channels = x.any((0, 2, 3)).reshape(self.groups, -1)
        channels = np.repeat(channels, self.weight_shape[0] // self.groups, axis=0)
        return np.asarray((channels | np.reshape(grad.any((0, 2, 3)), (-1, 1)))[..., None, None])

    def winograd_error(
        self, p: Precision, product: Callable[..., Array], left: Array, right: Array, count: int
    ) -> Any:
        """Winograd's transforms mix a whole tile, so each term errs as the largest of its plane."""
        plain = all(axis.stride == axis.dilation == 1 for axis in self.axes)
        if "winograd" not in p.accuracy or not plain or max(self.weight_shape[2:]) != 3:
            return 0.0
        if not (np.isfinite(left).all() and np.isfinite(right).all()):
            return UNSPECIFIED
        peaks = [
            np.broadcast_to(magnitude(array).max((2, 3), keepdims=True), array.shape)
            for array in (left, right)
        ]
        total = _WINOGRAD_GROWTH * product(*peaks).max((2, 3), keepdims=True)
        factor = p.sum_factor(count, 0.0) + _WINOGRAD_ROUNDINGS * p.sum_u
        return p.unless_overflow(total, factor * total)


def _free_where_zeros_meet(
    product: Callable[..., Array],
    left: Array,
    right: Array,
    error: Array,
    reach: Callable[[Array, Array], Array],
) -> Array:
    """Mark a gradient unspecified where a non-finite value may meet a padded or stuffed zero."""
    odd_left, odd_right = ~np.isfinite(left), ~np.isfinite(right)
    if not (odd_left.any() or odd_right.any()):
        return error
    real_nan = product(1.0 * np.isnan(left), np.ones(right.shape)) > 0
    real_nan |= product(np.ones(left.shape), 1.0 * np.isnan(right)) > 0
    return np.where(reach(odd_left, odd_right) & ~real_nan, UNSPECIFIED, error)


OP = Conv2d()
