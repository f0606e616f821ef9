"""Products of many factors, in any order. Each step may be rounded to the tensor's type."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opspec.primitives._base import free_where
from opspec.primitives._reducing import Axes, Reduction, Scan, count_of, total
from opspec.spec.dtypes import Array
from opspec.spec.rounding import Precision, magnitude

# Applies `np.add` or `np.multiply` to the factors of each product.
Fold = Callable[[np.ufunc, Array], Array]


def product_error(p: Precision, y: Array, x: Array, fold: Fold, more: int = 0) -> Any:
    """The error of `y = fold(np.multiply, x)`, with `more` roundings than its own."""
    size = np.abs(x)
    inexact = fold(np.add, 1.0 * (np.frexp(size)[0] > 0.5))  # powers of two cost nothing
    growth = np.expm1(np.minimum((inexact * (inexact > 1) + more) * p.u, 9))
    # No partial product lies outside these two.
    largest = fold(np.multiply, np.fmax(size, 1)) * (1 + growth)
    smallest = fold(np.multiply, np.where((size > 0) & (size < 1), size, 1))
    lost = np.minimum(p.tiny * largest, np.fmax(magnitude(y), p.tiny * p.u * inexact * largest))
    error = growth * magnitude(y) + np.where((smallest < 2 * p.tiny) & (y != 0), lost, 0.0)
    has_nan = fold(np.add, 1.0 * np.isnan(x)) > 0
    return np.where(has_nan, 0.0, free_where(largest > p.max, error))


def others_product(x: Array, fold: Fold) -> Array:
    """For each factor, the product of the others. `fold` answers for each factor's group."""
    zeros, rest = fold(np.add, 1.0 * (x == 0)), np.where(x == 0, 1.0, x)
    return np.where(zeros > (x == 0), 0.0, fold(np.multiply, rest) / rest)


def others_error(p: Precision, grad: Array, x: Array, fold: Fold) -> Any:
    """The error of `grad * others_product(x)`, which may be the whole product over one factor."""
    rest = np.where(x == 0, 1.0, x)
    whole = fold(np.multiply, rest)
    error = product_error(p, whole, rest, fold, more=3) + p.flushed(grad * whole) / np.abs(grad)
    smallest = fold(np.multiply, np.fmin(np.abs(rest), 1))
    lost = p.flushed(grad) + (smallest * abs(grad) < p.tiny) * abs(grad)
    error = (np.abs(grad) * np.nan_to_num(error, posinf=np.inf) + lost * abs(whole)) / np.abs(rest)
    large = fold(np.multiply, np.fmax(np.abs(x), 1)) * np.fmax(np.abs(grad), 1) > p.max / 2
    error = np.where(fold(np.add, 1.0 * (x == 0)) > (x == 0), 0.0, error)
    if p.dtype == "float64":  # the reference divides the whole product, which underflows as well
        error = free_where(smallest < p.tiny, error)
    return free_where(large | ~np.isfinite(grad + whole), error)


def _over(axes: Axes) -> Fold:
    return lambda ufunc, x: np.asarray(ufunc.reduce(x, axes, x.dtype, keepdims=True))


class Prod(Reduction):
    """The product. Unspecified: one that overflows in some order. Integers wrap around."""

    name = "prod"

    def reduce(self, x: Array, axes: Axes) -> Array:
        return _over(axes)(np.multiply, x)

    def reduce_error(self, p: Precision, y: Array, x: Array, axes: Axes) -> Any:
        return product_error(p, y, x, _over(axes))

    def spread(self, grad: Array, x: Array, axes: Axes) -> Array:
        return grad * others_product(x, _over(axes))

    def spread_error(self, p: Precision, grad: Array, x: Array, axes: Axes) -> Any:
        return others_error(p, grad, x, _over(axes))


class CumProd(Scan):
    """Running products along the axis, each with its own element, and each as `prod`."""

    name = "cumprod"
    gradient_sums_terms = True

    def forward(self, x: Array, *, axis: int) -> Array:
        return np.cumprod(x, axis, x.dtype)

    def backward(self, grad: Array, x: Array, *, axis: int) -> tuple[Array]:
        x, sums = np.moveaxis(x, axis, 0), np.moveaxis(grad, axis, 0).copy()
        # `sums[i] += x[i + 1] * sums[i + 1]` from the end, by doubling, and with no division.
        factors, reach = x[1:], 1
        while reach < len(x):
            sums[:-reach] += factors * sums[reach:]
            factors, reach = factors[:-reach] * factors[reach:], 2 * reach
        sums[1:] *= np.cumprod(x[:-1], 0)
        return (np.moveaxis(sums, 0, axis),)

    def error(self, p: Precision, y: Array, x: Array, *, axis: int) -> Any:
        return product_error(p, y, x, lambda ufunc, values: ufunc.accumulate(values, axis))

    def backward_error(self, p: Precision, grad: Array, x: Array, *, axis: int) -> tuple[Any]:
        size, scale, count = magnitude(x), magnitude(grad), count_of(x.shape, (axis,))
        growth = np.expm1(min((count + 2) * (p.u + p.sum_u), 9))
        # A term is lost whole if some of its factors may underflow together.
        smallest = np.cumprod(np.where((size > 0) & (size < 1), size, 1), axis)
        lost = smallest * np.fmin(scale, 1) < 2 * p.tiny
        (error,) = self.backward(scale * np.where(lost, 1 + growth, growth), size, axis=axis)
        largest = _over((axis,))(np.multiply, np.fmax(size, 1)) * np.fmax(total(scale, (axis,)), 1)
        odd = ~np.isfinite(total(x + grad, (axis,))) | (largest * (1 + growth) > p.max)
        return (free_where(odd, error),)


DECLARED = (Prod(), CumProd())
