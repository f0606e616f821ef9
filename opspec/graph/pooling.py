"""Pool or resize over any axes, by the ops that work on planes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opspec.graph.spelling import transposed, viewed
from opspec.graph.symbols import Symbol, apply


class Window(NamedTuple):
    """Along one axis. The defaults leave it as it is."""

    kernel: int = 1
    stride: int = 1
    padding: tuple[int, int] = (0, 0)
    dilation: int = 1


def pooled(op: str, x: Symbol, windows: Sequence[Window], **attrs: Any) -> Symbol:
    """The op "max_pool2d" or "avg_pool2d" with a window for each axis."""

    def pool(planes: Symbol, axes: Sequence[int | None]) -> Symbol:
        both = [Window() if axis is None else windows[axis] for axis in axes]
        kernel, stride, padding, dilation = zip(*both, strict=True)
        gaps = {} if dilation == (1, 1) else {"dilation": dilation}
        return apply(op, planes, kernel, stride=stride, padding=padding, **gaps, **attrs)

    return by_planes(x, [axis for axis, one in enumerate(windows) if one != Window()], pool)


def by_planes(
    x: Symbol, axes: Sequence[int], function: Callable[[Symbol, Sequence[int | None]], Symbol]
) -> Symbol:
    """A function of (batch, channels, height, width), applied to `axes` two at a time.

    It is told which two, with None for one that is made up. The last axes go first, so that the
    first maximum in row-major order still wins.
    """
    while axes:
        axes, plane = axes[:-2], axes[-2:]
        order, lacks = [*(n for n in range(x.ndim) if n not in plane), *plane], 2 - len(plane)
        x = transposed(x, order)
        before, sizes = x.shape[: -len(plane)], x.shape[-len(plane) :]
        planes = viewed(x, (math.prod(before[:1]), math.prod(before[1:]), *[1] * lacks, *sizes))
        y = function(planes, [*[None] * lacks, *plane])
        x = transposed(viewed(y, (*before, *y.shape[2 + lacks :])), np.argsort(order).tolist())
    return x
