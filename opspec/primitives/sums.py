"""Sums, means and variances. Floating sums are held in float32 at least, in any order."""

from typing import Any, ClassVar

import numpy as np

from opspec.primitives._base import FLOATING, free_where
from opspec.primitives._reducing import Axes, Reduction, Scan, count_of, total
from opspec.spec.argument_types import Ints, TensorT
from opspec.spec.attributes import finite_number
from opspec.spec.dtypes import Array
from opspec.spec.op import Arguments, Attrs, TensorInfo
from opspec.spec.rounding import Precision, magnitude


class Sum(Reduction):
    """The sum. Integers wrap around, and on booleans it is `any`."""

    name = "sum"
    sums_terms = True

    def reduce(self, x: Array, axes: Axes) -> Any:
        return x.sum(axes, x.dtype, keepdims=True)

    def reduce_error(self, p: Precision, y: Array, x: Array, axes: Axes) -> Any:
        return p.exact_sum_error(x, axes).reshape(y.shape) if count_of(x.shape, axes) > 1 else 0.0

    def spread(self, grad: Array, x: Array, axes: Axes) -> Array:
        return grad


def _mean(x: Array, axes: Axes) -> Array:
    return total(x, axes) / np.float64(count_of(x.shape, axes))


def _mean_error(p: Precision, x: Array, axes: Axes) -> Any:
    """Before any rounding to a half type. The terms may be scaled first, or the sum after."""
    scaled = _mean(2 * p.sum_u * magnitude(x) + p.flushed(x), axes)
    count = np.float64(count_of(x.shape, axes))
    flushed = total(magnitude(x) * (np.abs(x) < count * p.sum_tiny), axes)
    return (p.sum_error(x, axes) + flushed) / count + scaled


class Mean(Reduction):
    """The mean, which is NaN over no elements."""

    name, kinds = "mean", FLOATING
    sums_terms = True
    reduce = staticmethod(_mean)

    def reduce_error(self, p: Precision, y: Array, x: Array, axes: Axes) -> Any:
        return _mean_error(p, x, axes) + (2 * p.u + p.fast.division) * magnitude(y)

    def spread(self, grad: Array, x: Array, axes: Axes) -> Array:
        return grad / np.float64(count_of(x.shape, axes))

    def spread_error(self, p: Precision, grad: Array, x: Array, axes: Axes) -> Any:
        return self.spread((2 * p.u + p.fast.division) * magnitude(grad), x, axes)


class Variance(Reduction):
    """The sum of squared deviations from the mean, over `count - correction`.

    Unspecified: a divisor that is not positive.
    """

    name, kinds = "variance", FLOATING
    attributes: ClassVar = Reduction.attributes | {"correction": "1 gives the unbiased estimate."}
    rules: ClassVar = Reduction.rules | {"correction": "correction is a finite number"}
    sums_terms = True

    def arguments(
        self, x: TensorT, *, axes: Ints | None = None, keepdims: bool = False, correction: float = 0
    ) -> Arguments:
        return (x,), {"axes": axes, "keepdims": keepdims, "correction": correction}

    def check(self, x: TensorInfo, **attrs: Any) -> Attrs:
        correction = finite_number(self, "correction", attrs["correction"])
        return super().check(x, **attrs) | {"correction": correction}

    def _divisor(self, x: Array, axes: Axes, correction: float) -> Any:
        return np.float64(max(count_of(x.shape, axes) - correction, 0))

    def reduce(self, x: Array, axes: Axes, correction: float) -> Any:
        return total(np.square(x - _mean(x, axes)), axes) / self._divisor(x, axes, correction)

    def reduce_error(self, p: Precision, y: Array, x: Array, axes: Axes, correction: float) -> Any:
        mean, drift = _mean(x, axes), _mean_error(p, x, axes)
        deviations, divisor = magnitude(x - mean), self._divisor(x, axes, correction)
        squares = np.square(deviations)
        # A running mean's error counts at first order, as in Welford's update. Rounding the
        # finished mean moves all deviations alike, which counts at second order.
        shift = drift + 3 * p.u * magnitude(mean) + p.flushed(mean)
        moved = 2 * deviations * (drift + p.flushed(x)) + np.square(shift + p.flushed(x))
        error = total(moved * (1 + 8 * p.u) + p.flushed(squares), axes) + p.sum_error(squares, axes)
        error = error / divisor + (6 * p.u + p.fast.division) * magnitude(y)
        return free_where(
            (divisor == 0) | np.isinf(drift) | (total(squares, axes) > p.sum_max), error
        )

    def spread(self, grad: Array, x: Array, axes: Axes, correction: float) -> Any:
        return 2 * grad * (x - _mean(x, axes)) / self._divisor(x, axes, correction)

    def spread_error(
        self, p: Precision, grad: Array, x: Array, axes: Axes, correction: float
    ) -> Any:
        mean, divisor = _mean(x, axes), self._divisor(x, axes, correction)
        deviations = magnitude(x - mean)
        # Autodiff also subtracts the mean of the rounded terms, which is 0 only if they are exact.
        shift = _mean_error(p, x, axes) + 3 * p.u * magnitude(mean) + p.flushed(mean)
        own = (6 * p.u + p.fast.division) * deviations + p.flushed(x) + p.flushed(deviations)
        moved = 2 * shift + own + _mean(own, axes) + _mean_error(p, x - mean, axes)
        scale = magnitude(grad) / divisor
        error = 2 * scale * moved + 2 * p.flushed(scale) * deviations
        error = error + 2 * p.tiny * (scale * deviations < p.tiny) * (scale > 0)
        large = np.max(deviations, axes, keepdims=True, initial=0) * np.fmax(scale, 1) > p.max / 2
        return free_where((divisor == 0) | ~np.isfinite(grad + mean) | large, error)


class CumSum(Scan):
    """Running sums along the axis, each with its own element. Integers wrap around."""

    name = "cumsum"
    sums_terms = True

    def forward(self, x: Array, *, axis: int) -> Array:
        return np.cumsum(x, axis, x.dtype)

    def backward(self, grad: Array, x: Array, *, axis: int) -> tuple[Array]:
        return (np.flip(np.cumsum(np.flip(grad, axis), axis), axis),)

    def error(self, p: Precision, y: Array, x: Array, *, axis: int) -> Any:
        # The worst case of any order: one row has too many sums to judge each one's repeats.
        size, additions = np.cumsum(magnitude(x), axis), np.maximum(np.cumsum(x != 0, axis) - 1, 0)
        error = additions * (p.sum_u * size + p.sum_tiny) + np.cumsum(p.flushed(x), axis)
        return p.unless_overflow(size, np.where(p.is_exact(size, x), 0.0, error))

    def backward_error(self, p: Precision, grad: Array, x: Array, *, axis: int) -> tuple[Array]:
        return (np.flip(self.error(p, grad, np.flip(grad, axis), axis=axis), axis),)


DECLARED = (Sum(), Mean(), Variance(), CumSum())
