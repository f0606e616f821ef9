"""Convolutions and pooling."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opspec.graph.pooling import Window, pooled
from opspec.graph.spelling import NotSpelled, cast, padded, sliced, swapped, transposed, viewed
from opspec.graph.symbols import Symbol, apply
from opspec.graph.windows import Pairs, convolution
from opspec.lowering.given import Given, Rule
from opspec_jax.recorder.equations.moves import dilated


def _convolution(a: Given) -> Symbol:
    numbers, groups = a.dimension_numbers, a.feature_group_count
    x, weight = (
        transposed(cast(tensor, a.y.dtype), spec)
        for tensor, spec in zip(a.xs, (numbers.lhs_spec, numbers.rhs_spec), strict=True)
    )
    if not 3 <= x.ndim <= 5:
        raise NotSpelled
    if a.batch_group_count > 1:  # each part of the batch becomes a group of channels
        groups = a.batch_group_count
        parts = swapped(viewed(x, (groups, -1, *x.shape[1:])), 0, 1)
        x = viewed(parts, (parts.shape[0], -1, *x.shape[2:]))
    reaches = [gap * (n - 1) for gap, n in zip(a.rhs_dilation, weight.shape[2:], strict=True)]
    if ends := _as_transposed(a, reaches):
        taps = weight.shape[2:]
        flipped = sliced(weight, dict.fromkeys(range(2, x.ndim), slice(None, None, -1)))
        by_group = swapped(viewed(flipped, (groups, -1, weight.shape[1], *taps)), 1, 2)
        weight = viewed(by_group, (x.shape[1], -1, *taps))
        attrs = {"stride": a.lhs_dilation, **ends}
    else:
        x, padding = _cropped(dilated(x, [0, 0, *(n - 1 for n in a.lhs_dilation)]), a.padding)
        attrs = {"stride": a.window_strides, "padding": padding}
    y = convolution(x, weight, None, dilation=a.rhs_dilation, groups=groups, **attrs)
    return transposed(y, np.argsort(numbers.out_spec).tolist())


def _as_transposed(a: Given, reaches: Sequence[int]) -> dict[str, Any] | None:
    """A transposed convolution's padding, if the call is one. Even padding is preferred."""
    if max(a.lhs_dilation) == 1 or max(a.window_strides) > 1:
        return None
    padding, extras = [], []
    for (low, high), reach, stride in zip(a.padding, reaches, a.lhs_dilation, strict=True):
        front, back = reach - low, reach - high
        extra = front - back if 0 <= front - back < stride else max(-back, 0)
        if front < 0 or extra >= stride:
            return None
        padding.append((front, back + extra))
        extras.append(extra)
    return {"padding": padding, "output_padding": extras}


def _cropped(x: Symbol, padding: Pairs) -> tuple[Symbol, Pairs]:
    """Negative padding of the last axes taken off, and what is left of it."""
    crops = [(min(low, 0), min(high, 0)) for low, high in padding]
    x = padded(x, [*[(0, 0)] * (x.ndim - len(padding)), *crops])
    return x, [(max(low, 0), max(high, 0)) for low, high in padding]


def _pooled(op: str, x: Symbol, neutral: float, a: Given) -> Symbol:
    x, padding = _cropped(dilated(x, [n - 1 for n in a.base_dilation], neutral), a.padding)
    if any(max(pair) >= n for pair, n in zip(padding, a.window_dimensions, strict=True)):
        x, padding = padded(x, padding, neutral), [(0, 0)] * x.ndim  # a window of only padding
    windows = map(Window, a.window_dimensions, a.window_strides, padding, a.window_dilation)
    return pooled(op, x, list(windows))


def _window_sum(a: Given) -> Symbol:
    if max(a.window_dilation, default=1) > 1:
        raise NotSpelled
    return apply("mul", _pooled("avg_pool2d", a.x, 0, a), float(math.prod(a.window_dimensions)))


RULES: dict[str, Rule] = {
    "conv_general_dilated": _convolution,
    "reduce_window_sum": _window_sum,
    "reduce_window_max": lambda a: _pooled("max_pool2d", a.x, -math.inf, a),
    "reduce_window_min": lambda a: apply(
        "neg", _pooled("max_pool2d", apply("neg", a.x), -math.inf, a)
    ),
}
