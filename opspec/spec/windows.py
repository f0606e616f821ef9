"""The geometry of sliding windows, which convolution and pooling share."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opspec.spec import attributes, limits
from opspec.spec.dtypes import Array
from opspec.spec.inputs import Input
from opspec.spec.layout import channel_axis, image_shape, spatial_size
from opspec.spec.op import Attrs, Op, Shape, TensorInfo

Pair = tuple[int, int]

IMAGES = Input("x", "A batch of images, of rank 4.")
WINDOW_ATTRIBUTES = attributes.LAYOUT_ATTRIBUTE | {
    "stride": "The step between windows, for both axes or as (h, w).",
    "padding": 'An int, (h, w), ((top, bottom), (left, right)), "valid", "same" or "full".',
    "dilation": "The step between a window's elements, for both axes or as (h, w).",
}
POOL_ATTRIBUTES = WINDOW_ATTRIBUTES | {
    "kernel": "The window's size, for both axes or as (h, w).",
    "stride": "The step between windows, for both axes or as (h, w). None means `kernel`.",
    "ceil_mode": "Whether a last window may reach past the padding.",
}

IMAGE_RULES = {
    **attributes.LAYOUT_RULE,
    "image": "x has rank 4, and only its batch axis may be empty or unknown",
}
WINDOW_RULES = {
    **IMAGE_RULES,
    "stride": "stride is a positive int or a pair of them",
    "dilation": "dilation is a positive int or a pair of them",
    "padding": 'padding is an int, (h, w), ((top, bottom), (left, right)), "valid", "same" or '
    '"full", and never negative',
    "flat-padding": "four padding amounts are written ((top, bottom), (left, right)), because "
    "frameworks read a flat list in different orders",
    "too-far": "a stride, a dilation, a padding and the span of a window are each at most 2^30",
    "too-large": "the padded input and the result each have at most 2^40 elements, where an empty "
    "axis counts as size 1",
}
POOL_RULES = {
    **WINDOW_RULES,
    "kernel": "kernel is a positive int or a pair of them",
    "ceil_mode": "ceil_mode is True or False",
    "no-window": "at least one window fits the padded input",
    "empty-window": "every window holds an input element",
}


class Padding(tuple[Pair, Pair]):
    """((top, bottom), (left, right)). `name` is the mode that the caller asked for, if any."""

    __slots__ = ()
    name: ClassVar[str | None] = None


# The name lives on a class so that a padding stays a plain, hashable, traceable tuple.
class _Valid(Padding):
    name = "valid"


class _Same(Padding):
    name = "same"


class _Full(Padding):
    name = "full"


NAMED_PADDINGS = {"valid": _Valid, "same": _Same, "full": _Full}


class Axis(NamedTuple):
    """The windows along one spatial axis."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    ceil_mode: bool

    @property
    def span(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def windows(self) -> int:
        room = self.before + self.size + self.after - self.span
        if not self.ceil_mode:
            return room // self.stride + 1
        count = -(-room // self.stride) + 1
        return count - 1 if (count - 1) * self.stride >= self.before + self.size else count

    @property
    def overhang(self) -> int:
        """The padding after the input that the last window really reaches."""
        return max((self.windows - 1) * self.stride + self.span - self.before - self.size, 0)

    def has_empty_window(self) -> bool:
        if (self.windows - 1) * self.stride >= self.before + self.size or self.before >= self.span:
            return True
        if self.dilation <= self.size:
            return False
        # The taps are further apart than the input is long, so a window can step over it.
        # Among more starts than the input has elements the offsets repeat, if none does.
        starts = range(-self.before, 0, self.stride)[: min(self.windows, self.size + 1)]
        return any(start % self.dilation >= self.size for start in starts)


def window_axes(
    shape: Sequence[Any],
    kernel: Sequence[int],
    *,
    stride: Pair,
    padding: Sequence[Pair],
    dilation: Pair = (1, 1),
    layout: str = "NCHW",
    ceil_mode: bool = False,
    **_: Any,
) -> tuple[Axis, Axis]:
    """The height and width axes for a tensor of `shape` and an op's attributes."""
    size = spatial_size(shape, layout)
    rows, columns = (
        Axis(size[i], kernel[i], stride[i], dilation[i], padding[i][0], padding[i][1], ceil_mode)
        for i in (0, 1)
    )
    return rows, columns


def check_image(op: Op, x: TensorInfo) -> None:
    sized = len(x.shape) == 4 and all(size is not None and size > 0 for size in x.shape[1:])
    op.require(sized, "image", x=x)


def padding_name(op: Op, padding: Any) -> str | None:
    """The mode that a padding asks for, or None if it gives amounts."""
    if not isinstance(padding, str):
        return padding.name if isinstance(padding, Padding) else None
    op.require(padding.lower() in NAMED_PADDINGS, "padding", padding=padding)
    return padding.lower()


def check_windows(
    op: Op, x: TensorInfo, kernel: Shape, stride: Any, padding: Any, dilation: Any, layout: Any
) -> Attrs:
    layout = attributes.check_layout(op, layout)
    stride = attributes.positive_pair(op, "stride", stride)
    dilation = attributes.positive_pair(op, "dilation", dilation)
    if name := padding_name(op, padding):
        size = spatial_size(x.shape, layout)
        pairs = [_named_amounts(name, size[i], kernel[i], stride[i], dilation[i]) for i in (0, 1)]
        padding = NAMED_PADDINGS[name]((pairs[0], pairs[1]))
    else:
        padding = explicit_padding(op, padding)
    attrs = {"stride": stride, "padding": padding, "dilation": dilation, "layout": layout}
    padded = [x.shape[0], x.shape[channel_axis(4, layout)]]
    for axis in window_axes(x.shape, kernel, **attrs):
        farthest = max(axis.stride, axis.dilation, axis.before, axis.after, axis.span)
        op.require(farthest <= limits.MAX_AMOUNT, "too-far", kernel=kernel, **attrs)
        padded.append(axis.before + axis.size + axis.after)
    op.require(limits.fits(padded), "too-large", x=x, **attrs)
    return attrs


def check_pool(
    op: Op,
    x: TensorInfo,
    *,
    kernel: Any,
    stride: Any,
    padding: Any,
    ceil_mode: Any,
    layout: Any,
    dilation: Any = 1,
) -> Attrs:
    op.check_floats(x=x)
    check_image(op, x)
    kernel = attributes.positive_pair(op, "kernel", kernel)
    stride = kernel if stride is None else stride
    attrs = {
        "kernel": kernel,
        **check_windows(op, x, kernel, stride, padding, dilation, layout),
        "ceil_mode": attributes.flag(op, "ceil_mode", ceil_mode),
    }
    for axis in window_axes(x.shape, **attrs):
        op.require(axis.windows > 0, "no-window", x=x, **attrs)
        op.require(not axis.has_empty_window(), "empty-window", x=x, **attrs)
    return attrs


def pooled_shape(x: TensorInfo, *, layout: str, **attrs: Any) -> Shape:
    size = [axis.windows for axis in window_axes(x.shape, layout=layout, **attrs)]
    return image_shape(x.shape[0], x.shape[channel_axis(4, layout)], size, layout)


def _named_amounts(name: str, size: int, kernel: int, stride: int, dilation: int) -> Pair:
    reach = dilation * (kernel - 1)
    if name == "same":
        total = max((-(-size // stride) - 1) * stride + reach + 1 - size, 0)
        return total // 2, total - total // 2
    return (reach, reach) if name == "full" else (0, 0)


def explicit_padding(op: Op, given: Any) -> Padding:
    value = (given, given) if attributes.is_int(given) else attributes.plain(given)
    flat = attributes.is_sequence(value, 4) and all(attributes.is_int(item) for item in value)
    op.require(not flat, "flat-padding", padding=given)
    op.require(attributes.is_sequence(value, 2), "padding", padding=given)
    pairs = [(item, item) if attributes.is_int(item) else item for item in value]
    valid = all(attributes.is_int_pair(pair) and min(pair) >= 0 for pair in pairs)
    op.require(valid, "padding", padding=given)
    (top, bottom), (left, right) = pairs
    return Padding(((int(top), int(bottom)), (int(left), int(right))))


def gather(x: Array, axes: tuple[Axis, Axis], fill: float = 0) -> Array:
    """A view (N, C, rows, columns, kh, kw) of the windows over a channels-first array."""
    rows, columns = axes
    size = [axis.before + axis.size + axis.overhang for axis in axes]
    if size != list(x.shape[2:]):
        inside, x = x, np.full_like(x, fill, shape=(*x.shape[:2], *size))
        x[:, :, rows.before :, columns.before :][:, :, : rows.size, : columns.size] = inside
    image, channel, down, across = x.strides
    starts = down * rows.stride, across * columns.stride
    taps = down * rows.dilation, across * columns.dilation
    shape = (*x.shape[:2], rows.windows, columns.windows, rows.kernel, columns.kernel)
    return as_strided(x, shape, (image, channel, *starts, *taps), writeable=False)


def scatter(taps: Array, axes: tuple[Axis, Axis]) -> Array:
    """The transpose of `gather`: add each tap to the input element that it covers."""
    by_row = _scatter_axis(taps.transpose(2, 4, 3, 5, 0, 1), axes[0])
    by_column = _scatter_axis(by_row.transpose(1, 2, 0, 3, 4), axes[1])
    return by_column.transpose(2, 3, 1, 0)


def spread(values: Array, axes: tuple[Axis, Axis]) -> Array:
    """Add each window's value to every input element of the window."""
    shape = (*values.shape, axes[0].kernel, axes[1].kernel)
    return scatter(np.broadcast_to(values[..., None, None], shape), axes)


def _scatter_axis(taps: Array, axis: Axis) -> Array:
    """Fold the leading (window, tap) axes into one, looping over whichever is shorter."""
    total = np.zeros_like(taps, shape=(axis.before + axis.size + axis.overhang, *taps.shape[2:]))
    if axis.kernel <= axis.windows:
        for tap in range(axis.kernel):
            total[tap * axis.dilation :: axis.stride][: axis.windows] += taps[:, tap]
    else:
        for window in range(axis.windows):
            total[window * axis.stride :: axis.dilation][: axis.kernel] += taps[window]
    return total[axis.before : axis.before + axis.size]
