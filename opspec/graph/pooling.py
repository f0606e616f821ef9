"""Pooling over any axes, by the ops that pool planes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from opspec.graph.spelling import transposed, viewed
from opspec.graph.symbols import Symbol, apply


class Window(NamedTuple):
    """Along one axis. The defaults leave it as it is."""

    kernel: int = 1
    stride: int = 1
    padding: tuple[int, int] = (0, 0)
    dilation: int = 1


def pooled(op: str, x: Symbol, windows: Sequence[Window], **attrs: Any) -> Symbol:
    """The op "max_pool2d" or "avg_pool2d" with a window for each axis.

    The last axes go first, so that the first maximum in row-major order still wins.
    """
    axes = [axis for axis, window in enumerate(windows) if window != Window()]
    while axes:
        axes, plane = axes[:-2], axes[-2:]
        x = _over_plane(op, x, plane, [windows[axis] for axis in plane], attrs)
    return x


def _over_plane(
    op: str, x: Symbol, plane: list[int], windows: list[Window], attrs: dict[str, Any]
) -> Symbol:
    others = [axis for axis in range(x.ndim) if axis not in plane]
    moved, lacks = transposed(x, [*others, *plane]), 2 - len(plane)
    before, sizes = moved.shape[: len(others)], moved.shape[len(others) :]
    planes = viewed(moved, (math.prod(before[:1]), math.prod(before[1:]), *[1] * lacks, *sizes))
    kernel, stride, padding, dilation = zip(*[Window()] * lacks, *windows, strict=True)
    if dilation != (1, 1):
        attrs = attrs | {"dilation": dilation}
    y = apply(op, planes, kernel, stride=stride, padding=padding, **attrs)
    y = viewed(y, (*before, *y.shape[2 + lacks :]))
    return transposed(y, [[*others, *plane].index(axis) for axis in range(x.ndim)])
