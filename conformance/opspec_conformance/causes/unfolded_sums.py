"""Convolutions that take one matrix product for each tap or image, and add those in a half type.

torch does so on a processor with no vector instructions for that type.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from opspec.ops._convolution import Maps
from opspec.ops.conv_transpose2d import result_axes
from opspec.spec import windows
from opspec.spec.call import Call
from opspec.spec.dtypes import FORMATS, HALVES, Array, round_to, widen
from opspec.spec.layout import channels_first, into_layout
from opspec_conformance.causes.narrow_sums import NARROW
from opspec_conformance.causes.theory import Expect, Prediction, Tensors, Theory

# Each product is itself summed in float32, so near a tie it may round either way. Rounding is
# monotonic, so three sums are kept: of the least, the exact and the greatest terms.
_ENDS = np.array([-1.0, 0.0, 1.0])


def _three(term: Array, magnitudes: Array, count: int) -> Array:
    slack = 2 * math.sqrt(count - 1) * FORMATS["float32"].u * magnitudes
    return np.asarray(term + np.multiply.outer(_ENDS, slack))


def _by_taps(maps: Maps, planes: Array, weight: Array, dtype: str, last_first: bool) -> Array:
    """`maps.input_gradient`, with each tap's share rounded and then added."""
    rows, columns = maps.axes
    padded = [axis.before + axis.size + axis.overhang for axis in maps.axes]
    totals = np.zeros((3, *maps.x_shape[:2], *padded))
    grouped = planes.reshape(len(planes), maps.groups, len(weight) // maps.groups, -1)
    magnitudes, taps = np.abs(grouped), list(np.ndindex(weight.shape[2:]))
    for row, column in reversed(taps) if last_first else taps:
        matrix = weight[:, :, row, column].reshape(maps.groups, -1, weight.shape[1]).swapaxes(1, 2)
        terms = _three(matrix @ grouped, np.abs(matrix) @ magnitudes, grouped.shape[2])
        reached = totals[..., _reach(rows, row), _reach(columns, column)]
        terms = widen(round_to(terms, dtype)).reshape(reached.shape)
        reached[...] = round_to(reached + terms, dtype)
    return totals[..., rows.before :, columns.before :][..., : rows.size, : columns.size]


def _reach(axis: windows.Axis, tap: int) -> slice:
    start = tap * axis.dilation
    return slice(start, start + (axis.windows - 1) * axis.stride + 1, axis.stride)


def _running(terms: Iterable[Array], dtype: str) -> Array:
    total = np.zeros(())
    for term in terms:
        total = widen(round_to(total + term, dtype))
    return total


def _by_images(maps: Maps, planes: Array, images: Array, dtype: str) -> Array:
    """`maps.weight_gradient`, rounded after each image."""
    one = Maps(1, maps.weight_shape, maps.axes, maps.groups)
    pairs = zip(planes[:, None], images[:, None], strict=True)
    terms = (
        _three(one.weight_gradient(*two), one.weight_gradient(*map(np.abs, two)), one.positions + 1)
        for two in pairs
    )
    return _running(terms, dtype)


def _model(last_first: bool, call: Call, actual: Tensors, expect: Expect) -> Prediction | None:
    (x, weight, bias), layout, dtype = map(widen, call.inputs), call.attrs["layout"], call.dtype
    if dtype not in HALVES or not x.size:
        return None
    is_transposed = call.op.name == "conv_transpose2d"
    axes_of = result_axes if is_transposed else windows.window_axes
    axes = axes_of(x.shape, weight.shape[2:], **call.attrs)
    maps, found = Maps(len(x), weight.shape, axes, call.attrs["groups"]), {}
    x = channels_first(x, layout)
    if is_transposed and "y" in actual:
        y = _by_taps(maps, x, weight, dtype, last_first)
        found["y"] = y if bias is None else widen(round_to(y + bias[:, None, None], dtype))
    if call.grad is not None:
        grad = channels_first(widen(call.grad), layout)
        if not is_transposed and "grad_x" in actual:
            found["grad_x"] = _by_taps(maps, grad, weight, dtype, last_first)
        if "grad_weight" in actual:
            pair = (x, grad) if is_transposed else (grad, x)
            found["grad_weight"] = _by_images(maps, *pair, dtype)
        if "grad_bias" in actual:
            sums = (_three(g.sum((1, 2)), np.abs(g).sum((1, 2)), g[0].size) for g in grad)
            found["grad_bias"] = _running((widen(round_to(x, dtype)) for x in sums), dtype)
    right = dict(expect(call))
    for name, ends in found.items():
        low, value, high = (into_layout(x, layout) if name in ("y", "grad_x") else x for x in ends)
        bound = np.nan_to_num(np.maximum(high - value, value - low), nan=0.0)
        right[name] = replace(right[name], value=value, bound=bound)
    return right


# With its channels last, an image is filled output by output, which meets the last tap first.
_THEORIES = tuple(Theory(NARROW, partial(_model, last_first)) for last_first in (False, True))
BY_OP = {"conv2d": _THEORIES, "conv_transpose2d": _THEORIES}
