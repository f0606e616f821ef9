"""Convolution and pooling over one to three axes, with channels first, in the spec's terms."""

import functools
from collections.abc import Sequence

import numpy as np

from opspec.graph.spelling import (
    arithmetic,
    chosen,
    padded,
    sliced,
    swapped,
    viewed,
    with_axis,
    without_axis,
)
from opspec.graph.symbols import Symbol, apply, constant

Pairs = Sequence[tuple[int, int]]
# For each result along one axis: the positions that it reduces, and what their sum is divided by.
Windows = Sequence[tuple[Sequence[int], int]]


def convolution(
    x: Symbol,
    weight: Symbol,
    bias: Symbol | None,
    *,
    stride: Sequence[int],
    padding: Pairs,
    dilation: Sequence[int],
    groups: int,
    output_padding: Sequence[int] | None = None,
) -> Symbol:
    """With an `output_padding`, the transposed one."""
    if x.ndim == 5:
        y = _over_depth(x, weight, stride, padding, dilation, groups, output_padding)
        return y if bias is None else arithmetic("add", y.dtype, y, viewed(bias, (-1, 1, 1, 1)))
    lacks = 4 - x.ndim
    if lacks:
        x, weight = with_axis(x, 2), with_axis(weight, 2)
    attrs = {
        "stride": (*[1] * lacks, *stride),
        "padding": (*[(0, 0)] * lacks, *padding),
        "dilation": (*[1] * lacks, *dilation),
        "groups": groups,
    }
    if output_padding is None:
        y = apply("conv2d", x, weight, bias, **attrs)
    else:
        extra = (*[0] * lacks, *output_padding)
        y = apply("conv_transpose2d", x, weight, bias, output_padding=extra, **attrs)
    return without_axis(y, 2) if lacks else y


def _over_depth(
    x: Symbol,
    weight: Symbol,
    stride: Sequence[int],
    padding: Pairs,
    dilation: Sequence[int],
    groups: int,
    output_padding: Sequence[int] | None,
) -> Symbol:
    """A sum of plane convolutions, one for each tap along the depth."""
    taps, step, (front, back) = weight.shape[2], stride[0], padding[0]
    reach, others = dilation[0] * (taps - 1), [(0, 0)] * 2
    if output_padding is not None:  # spread the planes out, and run the taps backwards
        spread = padded(with_axis(x, 3), [(0, 0), *others, (0, step - 1), *others])
        x = viewed(spread, (*x.shape[:2], x.shape[2] * step, *x.shape[3:]))
        front, back = reach - front, reach - back + output_padding[0] - (step - 1)
        weight, step = sliced(weight, {2: slice(None, None, -1)}), 1
    x = swapped(padded(x, [*others, (front, back), *others]), 1, 2)
    depth = (x.shape[1] - reach - 1) // step + 1
    terms = []
    for tap in range(taps):
        first = tap * dilation[0]
        planes = sliced(x, {1: slice(first, first + (depth - 1) * step + 1, step)})
        terms.append(
            convolution(
                viewed(planes, (x.shape[0] * depth, *x.shape[2:])),
                without_axis(sliced(weight, {2: slice(tap, tap + 1)}), 2),
                None,
                stride=stride[1:],
                padding=padding[1:],
                dilation=dilation[1:],
                groups=groups,
                output_padding=output_padding and output_padding[1:],
            )
        )
    y = functools.reduce(functools.partial(apply, "add"), terms)
    return swapped(viewed(y, (x.shape[0], depth, *y.shape[1:])), 1, 2)


def adaptive_windows(size: int, count: int) -> Windows:
    spans = [range(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
    return [(span, len(span)) for span in spans]


def sliding_windows(
    size: int,
    count: int,
    kernel: int,
    stride: int,
    padding: tuple[int, int],
    dilation: int = 1,
    count_include_pad: bool = False,
) -> Windows:
    found = []
    for start in range(-padding[0], count * stride - padding[0], stride):
        taps = range(start, min(start + kernel * dilation, size + padding[1]), dilation)
        inside = [tap for tap in taps if 0 <= tap < size]
        found.append((inside, len(taps if count_include_pad else inside)))
    return found


def pooled(x: Symbol, reduce: str, windows: Sequence[Windows]) -> Symbol:
    """The "max", "sum" or "mean" of windows over the last axes, one axis after another."""
    divisors = np.ones(())
    for axis, along in enumerate(windows, x.ndim - len(windows)):
        taps = np.full((len(along), max(len(inside) for inside, _ in along)), -1)
        for row, (inside, _) in zip(taps, along, strict=True):
            row[: len(inside)] = inside
        x = apply("take", x, constant(taps), axis=axis)
        if (taps < 0).any():
            real = (taps >= 0).reshape(taps.shape + (1,) * (x.ndim - axis - 2))
            x = chosen(constant(real), x, -np.inf if reduce == "max" else 0.0, x.dtype)
        x = apply("max" if reduce == "max" else "sum", x, axes=(axis + 1,))
        divisors = np.multiply.outer(divisors, [divisor for _, divisor in along])
    return apply("div", x, constant(divisors, x.dtype)) if reduce == "mean" else x


def adaptively_pooled(x: Symbol, reduce: str, sizes: Sequence[int]) -> Symbol:
    """The "max" or "mean" that leaves these sizes on the last axes. One op, if it can be."""
    pairs = list(zip(x.shape[-len(sizes) :], sizes, strict=True))
    if (
        len(sizes) == 2
        and x.ndim == 4
        and all(0 < count <= n and n % count == 0 for n, count in pairs)
    ):
        op = "max_pool2d" if reduce == "max" else "avg_pool2d"
        return apply(op, x, [size // count for size, count in pairs])
    return pooled(x, reduce, [adaptive_windows(*pair) for pair in pairs])
