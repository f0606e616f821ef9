"""What a convolution may lose by way of a transform: Winograd's, or Fourier's.

A transform mixes the elements of a plane, so a small result beside large ones errs as they do.
Each bound here is therefore one number for each plane of the result.
"""

import functools
import math
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from opspec.spec.dtypes import Array
from opspec.spec.rounding import UNSPECIFIED, Precision, magnitude
from opspec.spec.windows import Axis

# max |A'| |G| |B'| of Winograd's F(4, 3) is 88 / 3 along each axis; F(2, 3) grows less.
_WINOGRAD_GROWTH = (88 / 3) ** 2
_WINOGRAD_ROUNDINGS = 12
# With infinity, the first 3, 5 or 7 are where the usual tiles of 4, 6 and 8 are interpolated.
_POINTS = (0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5)
_TILES = (4, 6, 8)
# Three transforms, each along two axes, each a sum of a tile's length.
_LARGE_TILE_ROUNDINGS = 3 * 2 * max(_TILES)
# For each doubling of its length, an FFT rounds a twiddle factor, a product and two sums.
_BUTTERFLY_ROUNDINGS = 4
# A short plane may be padded to a kernel's fixed tile.
_SHORTEST_FFT = 32


class Result(Enum):
    OUTPUT = auto()
    INPUT_GRADIENT = auto()
    WEIGHT_GRADIENT = auto()


class Product(NamedTuple):
    """One of a convolution's three maps, with its operands."""

    result: Result
    whole: Callable[[Array, Array], Array]
    planes: Callable[[Array, Array], Array]  # the same, given one number for each plane
    left: Array
    right: Array
    terms: int  # the most that are summed between the transforms


def error(p: Precision, product: Product, axes: tuple[Axis, Axis], repeats: Any) -> Any:
    """The most that any declared method adds to the error of the direct sum."""
    kernel = max(axis.kernel for axis in axes)
    plain = all(axis.stride == axis.dilation == 1 for axis in axes)
    fitting = (
        ("winograd", plain and kernel == 3, _winograd),
        ("winograd-large", 1 < kernel < max(_TILES), _large_tiles),
        ("fft", True, _fourier),
    )
    methods = [method for name, fits, method in fitting if fits and name in p.accuracy]
    if not methods:
        return 0.0
    if not (np.isfinite(product.left).all() and np.isfinite(product.right).all()):
        return UNSPECIFIED
    return functools.reduce(np.maximum, (method(p, product, axes, repeats) for method in methods))


def _winograd(p: Precision, product: Product, axes: tuple[Axis, Axis], repeats: Any) -> Array:
    """Each term errs as the largest of its plane."""
    peaks = [np.broadcast_to(_peak(array), array.shape) for array in (product.left, product.right)]
    total = _WINOGRAD_GROWTH * product.whole(*peaks).max((2, 3), keepdims=True)
    factor = p.sum_factor(product.terms, 0.0) + _WINOGRAD_ROUNDINGS * p.sum_u
    return p.unless_overflow(total, factor * total)


def _large_tiles(p: Precision, product: Product, axes: tuple[Axis, Axis], repeats: Any) -> Array:
    """Each of a tile's products is a sum over the channels, or the tiles, with its own roundings.

    A transformed image is at most its row's total times the plane's peak, and a transformed filter
    its row's length times the filter's, by Cauchy-Schwarz. In the weight's gradient each tile of
    the incoming one is a filter, and `t` tiles' lengths add up to `sqrt(t)` times the plane's.
    """
    over_tiles = product.result is Result.WEIGHT_GRADIENT
    norms = (_length, _peak) if over_tiles else (_peak, _length)
    total = product.planes(norms[0](product.left), norms[1](product.right))
    factor = 0.0
    for tile in (tile for tile in _TILES if tile > max(axis.kernel for axis in axes)):
        growth = math.prod(_growth(product.result, axis.kernel, tile) for axis in axes)
        tiles = math.prod(_tiles_along(axis, tile) for axis in axes) if over_tiles else 1
        count = len(product.left) * tiles if over_tiles else product.terms
        summing = p.sum_factor(count + _LARGE_TILE_ROUNDINGS, repeats)
        factor = np.maximum(factor, growth * math.sqrt(tiles) * summing)
    # However the three matrices share a scale, none has a row whose total is over 64.
    return _within_range(p, product, factor * total, 64.0**2)


def _tiles_along(axis: Axis, tile: int) -> int:
    """A strided call may be computed at stride 1, and a dilated one phase by phase."""
    outputs = tile + 1 - axis.kernel if axis.kernel > 1 else 1
    dense = (axis.windows - 1) * axis.stride + 1
    return min(axis.dilation * math.ceil(dense / axis.dilation / outputs), dense)


@functools.cache
def _growth(result: Result, kernel: int, tile: int) -> float:
    """Along one axis, the root sum of squares of the tile's products as they reach a result."""
    if kernel == 1:
        return 1.0
    points = np.array(_POINTS[: tile - 1])

    def evaluation(length: int) -> Array:
        return np.vstack([np.vander(points, length, increasing=True), np.eye(length)[-1]])

    # The convolution is sum_j (outputs[j] . y) (filters[j] . weight) (inputs[j] . x).
    outputs, filters = evaluation(tile + 1 - kernel), evaluation(kernel)
    inputs = np.linalg.inv(evaluation(tile)).T

    def reaching(results: Array, by_peak: Array, by_length: Array) -> Array:
        sizes = np.abs(by_peak).sum(1) * np.linalg.norm(by_length, axis=1)
        return np.asarray(np.linalg.norm(results * sizes[:, None], axis=0))

    if result is Result.WEIGHT_GRADIENT:
        return float(reaching(filters, inputs, outputs).max())
    forward = float(reaching(outputs, inputs, filters).max())
    if result is Result.OUTPUT:
        return forward
    # By the flipped filter, or by the transposed steps, whose tiles overlap.
    parts, step = reaching(inputs, outputs, filters), tile + 1 - kernel
    return max(forward, *(float(np.linalg.norm(parts[i::step])) for i in range(step)))


def _fourier(p: Precision, product: Product, axes: tuple[Axis, Axis], repeats: Any) -> Array:
    """Each stage of an FFT is unitary, so its roundings are relative to the plane's length.

    By Cauchy-Schwarz they move an element by that share of the two planes' lengths multiplied. A
    filter amplifies no frequency by more than its total, and the errors spread over the image as
    its values do. So there the image's peak times the filter's total is enough, which does not
    grow with the image.
    """
    points = math.prod(
        max(2 * (axis.before + axis.size + axis.overhang), _SHORTEST_FFT) for axis in axes
    )
    norms = (_length, _length) if product.result is Result.WEIGHT_GRADIENT else (_peak, _total)
    total = product.planes(norms[0](product.left), norms[1](product.right))
    transforms = p.sum_factor(3 * _BUTTERFLY_ROUNDINGS * math.log2(points), 0.0)
    # A complex product has two terms in each part.
    factor = transforms + p.sum_factor(2 * product.terms, repeats)
    return _within_range(p, product, factor * total, points)


def _within_range(p: Precision, product: Product, error: Array, gain: float) -> Array:
    """Allow for a value that overflows or is flushed, where a transform scales by up to `gain`."""
    left, right = _total(product.left), _total(product.right)
    both = product.planes(left, right)
    either = product.planes(left + 1, right + 1) - both
    flushed = np.where(both > 0, gain * p.sum_tiny * either, 0.0)
    return p.unless_overflow(gain * (both + either), error + flushed)


def _peak(array: Array) -> Array:
    return np.asarray(magnitude(array).max((2, 3), keepdims=True))


def _total(array: Array) -> Array:
    return np.asarray(magnitude(array).sum((2, 3), keepdims=True))


def _length(array: Array) -> Array:
    peak = np.maximum(_peak(array), np.finfo(np.float64).tiny)  # the squares may be out of range
    return np.asarray(peak * np.sqrt(np.square(array / peak).sum((2, 3), keepdims=True)))
