"""Paddings and windows in the terms of the frameworks' functions."""

from collections.abc import Sequence
from typing import Any

from opspec.spec.windows import Axis

Widths = Sequence[tuple[int, int]]  # (before, after) for each axis


def last_axis_first(pairs: Widths) -> list[int]:
    """The flat order that many frameworks' `pad` takes."""
    return [amount for pair in reversed(pairs) for amount in pair]


def taps_inside(window: Any, axis: Axis) -> tuple[Any, Any]:
    """The first and last input positions that each window covers, for integer tensors."""
    start = window * axis.stride - axis.before
    first = start + ((-start).clip(0) + axis.dilation - 1) // axis.dilation * axis.dilation
    last = first + (axis.size - 1 - first) // axis.dilation * axis.dilation
    return first, last
