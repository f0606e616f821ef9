"""layer_norm, rms_norm and group_norm composed from a framework's elementary ops.

They take tensors of one type. Of the sizes, only the batch's may be unknown, as -1.
"""

from typing import Any

from opspec.adapter_kit.composed import Arrays, inverse_std, per_channel


def mean(xp: Arrays, x: Any, axes: tuple[int, ...]) -> Any:
    """The axes stay, with size 1."""
    kept = [1 if axis in axes else x.shape[axis] for axis in range(len(x.shape))]
    return (xp.sum(x, axes) / xp.count(x, axes)).reshape(kept)


def roughly_centred(xp: Arrays, x: Any, axes: tuple[int, ...]) -> Any:
    """`x` less a constant near its mean, which changes neither a norm nor its gradient."""
    return x - mean(xp, xp.detach(x), axes)


def over_root_mean_square(xp: Arrays, x: Any, axes: tuple[int, ...], eps: float) -> Any:
    return x * inverse_std(xp, mean(xp, x * x, axes), eps)


def standardised(xp: Arrays, x: Any, axes: tuple[int, ...], eps: float) -> Any:
    """The second pass removes the first one's error, so a constant group centres on exactly 0."""
    x = roughly_centred(xp, x, axes)
    return over_root_mean_square(xp, x - mean(xp, x, axes), axes, eps)


def scaled(unit: Any, weight: Any, bias: Any = None) -> Any:
    y = unit if weight is None else unit * weight
    return y if bias is None else y + bias


def scaled_by_channel(unit: Any, weight: Any, bias: Any, layout: str) -> Any:
    return scaled(unit, *[v if v is None else per_channel(v, unit, layout) for v in (weight, bias)])


def trailing_axes(x: Any, axis: int) -> tuple[int, ...]:
    return tuple(range(axis, len(x.shape)))


def in_groups(x: Any, groups: int, layout: str) -> tuple[Any, tuple[int, ...]]:
    """`x` with its channels split into two axes, and the axes of one group."""
    shape, rank = list(x.shape), len(x.shape)
    if layout == "NCHW":
        split = [shape[0], groups, shape[1] // groups, *shape[2:]]
        return x.reshape(split), tuple(range(2, rank + 1))
    return x.reshape([*shape[:-1], groups, shape[-1] // groups]), (*range(1, rank - 1), rank)


def layer_norm(xp: Arrays, x: Any, weight: Any, bias: Any, *, axis: int, eps: float) -> Any:
    return scaled(standardised(xp, x, trailing_axes(x, axis), eps), weight, bias)


def rms_norm(xp: Arrays, x: Any, weight: Any, *, axis: int, eps: float) -> Any:
    return scaled(over_root_mean_square(xp, x, trailing_axes(x, axis), eps), weight)


def group_norm(
    xp: Arrays, x: Any, weight: Any, bias: Any, *, groups: int, eps: float, layout: str
) -> Any:
    split, axes = in_groups(x, groups, layout)
    unit = standardised(xp, split, axes, eps).reshape(list(x.shape))
    return scaled_by_channel(unit, weight, bias, layout)
