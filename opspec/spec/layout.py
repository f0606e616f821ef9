"""Where the channel axis lies, for tensors of any framework."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opspec.spec.dtypes import Array


def channel_axis(rank: int, layout: str) -> int:
    return 1 if layout == "NCHW" else rank - 1


def other_axes(rank: int, layout: str) -> tuple[int, ...]:
    """The axes that a per-channel statistic is taken over."""
    # No generator here: Paddle's bytecode translator crashes on one.
    return (0, *range(2, rank)) if layout == "NCHW" else tuple(range(rank - 1))


def channel_shape(rank: int, layout: str) -> tuple[int, ...]:
    """The shape in which a per-channel vector broadcasts against the tensor."""
    axis = channel_axis(rank, layout)
    return (1,) * axis + (-1,) + (1,) * (rank - 1 - axis)


def spatial_axes(layout: str) -> tuple[int, int]:
    return (2, 3) if layout == "NCHW" else (1, 2)


def spatial_size(shape: Sequence[Any], layout: str) -> tuple[int, int]:
    height, width = spatial_axes(layout)
    return shape[height], shape[width]


def image_shape(batch: Any, channels: Any, size: Sequence[Any], layout: str) -> tuple[Any, ...]:
    return (batch, channels, *size) if layout == "NCHW" else (batch, *size, channels)


def channels_first(array: Array, layout: str) -> Array:
    return array if layout == "NCHW" else np.moveaxis(array, -1, 1)


def into_layout(array: Array, layout: str) -> Array:
    """The inverse of `channels_first`."""
    return array if layout == "NCHW" else np.moveaxis(array, 1, -1)
