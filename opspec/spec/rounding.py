"""The pieces from which each op derives its error bound. docs/judging.md has the reasoning."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opspec.spec.dtypes import FORMATS, Array, round_to, summing_dtype
from opspec.spec.fast_math import FastMath

UNSPECIFIED = math.inf
ROUNDS_ONCE = "rounds-once"
FAST_MATH = "fast-math"
# Convolutions by way of a transform, which mixes the elements of a plane.
TRANSFORMS = ("winograd", "winograd-large", "fft")
ACCURACIES = (ROUNDS_ONCE, "tf32", *TRANSFORMS, FAST_MATH)
# Asks for a bound that is no wider than the usual one, and cheaper. No backend declares it.
LEAN = "lean"

# TF32 keeps ten fraction bits, and hardware may truncate rather than round.
_TF32_ERROR = 2.0**-10
_REPEAT_SAMPLE = 256


@dataclass(frozen=True)
class Precision:
    """The arithmetic that a correct backend may use for inputs of `dtype`."""

    dtype: str
    accuracy: tuple[str, ...] = ()

    @property
    def is_lean(self) -> bool:
        return LEAN in self.accuracy

    @property
    def u(self) -> float:
        """The unit roundoff of a kernel's steps."""
        return self.sum_u if ROUNDS_ONCE in self.accuracy else self.saved_u

    @property
    def saved_u(self) -> float:
        """That of the stored output, from which a backward pass may start."""
        return FORMATS[self.dtype].u

    @property
    def tiny(self) -> float:
        return FORMATS[self.dtype].tiny

    @property
    def max(self) -> float:
        return FORMATS[self.dtype].max

    @property
    def exp_error(self) -> float:
        """The relative error of `exp`, `expm1` or `log`: 4 ulp as computed, and two roundings."""
        return 8 * self.sum_u + 2 * self.u

    @property
    def fast(self) -> FastMath:
        """What to add to the error of each elementary function: nothing, unless declared."""
        return FastMath(FAST_MATH in self.accuracy and self.dtype != "float64")

    @property
    def sum_u(self) -> float:
        # No backend may declare "narrow-sums". It serves to recognise that fault.
        narrow = "narrow-sums" in self.accuracy
        return FORMATS[self.dtype if narrow else summing_dtype(self.dtype)].u

    @property
    def sum_tiny(self) -> float:
        return FORMATS[summing_dtype(self.dtype)].tiny

    @property
    def sum_max(self) -> float:
        return FORMATS[summing_dtype(self.dtype)].max

    def flushed(self, values: Array) -> Array:
        """How much each value changes if subnormals flush to zero."""
        return np.zeros(np.shape(values)) if self.is_lean else _below(np.abs(values), self.tiny)

    def stored(self, values: Array) -> Array:
        """The error of holding an intermediate result in `dtype`: none if it fits exactly."""
        fits = round_to(values, self.dtype).astype(np.float64) == values
        return np.where(fits, 0.0, self.u * magnitude(values))

    def repeats(self, terms: Array, axes: Sequence[int]) -> Array:
        """For each sum over `axes`, the chance that two of its terms round the same way.

        Terms closer than the rounding step of the running sum all err in one direction, so
        their errors add up instead of cancelling. Estimated on a fixed sample of the terms.
        """
        kept = [axis for axis in range(terms.ndim) if axis not in axes]
        shape = [1 if axis in axes else size for axis, size in enumerate(terms.shape)]
        count = math.prod(terms.shape[axis] for axis in axes)
        if self.is_lean:
            return np.zeros(shape)
        if count < 15 or terms.size == 0:  # the worst case is the smaller factor anyway
            return np.ones(shape)
        rows = finite(terms.transpose(*kept, *axes).reshape(-1, count))
        # From every term, as the sample would miss a single huge one that absorbs the rest.
        step = (np.abs(rows) * (self.sum_u / 2)).sum(axis=1, keepdims=True)
        sample = rows if count <= _REPEAT_SAMPLE else rows.take(_sample_of(count), axis=1)
        bins = np.rint(sample / step)
        bins[sample == 0] = np.nan  # zeros add no error, and NaN equals nothing
        bins.sort(axis=1)
        position = np.arange(1, bins.shape[1], dtype=np.int16)
        run_start = np.maximum.accumulate((bins[:, 1:] != bins[:, :-1]) * position, 1)
        pairs = (position - run_start).sum(axis=1)
        return np.reshape(pairs / math.comb(bins.shape[1], 2), shape)

    def sum_factor(self, count: Any, repeats: Any) -> Any:
        """The error of a sum of `count` terms in any order, relative to their total magnitude."""
        return self.sum_u * np.minimum(count + 1, 4 * np.sqrt(count) + count * np.sqrt(repeats))

    def sum_error(self, terms: Array, axes: Sequence[int]) -> Array:
        """The error of summing `terms` over `axes`, which stay as axes of size 1."""
        count = math.prod(terms.shape[axis] for axis in axes)
        total = magnitude(terms).sum(axis=tuple(axes), keepdims=True)
        return self.unless_overflow(
            total, self.sum_factor(count, self.repeats(terms, axes)) * total
        )

    def exact_sum_error(self, terms: Array, axes: Sequence[int]) -> Array:
        """`sum_error` without the summed axes, for a plain sum, which is exact on integers."""
        total = magnitude(terms).sum(axis=tuple(axes), keepdims=True)
        error = self.sum_error(terms, axes) + self.flushed(terms).sum(tuple(axes), keepdims=True)
        return np.where(self.is_exact(total, terms), 0.0, error).squeeze(tuple(axes))

    def is_exact(self, total: Array, *operands: Array) -> Array:
        """Where every order of summation gives the same bits: integers that the sum can hold."""
        if not all(map(_holds_integers, operands)):
            return np.zeros((), bool)
        return total * self.sum_u <= 1

    def unless_overflow(self, total: Array, error: Any) -> Array:
        """`error`, or unspecified where the terms overflow the summing type in magnitude."""
        fits = total * (1 + 64 * self.sum_u) < self.sum_max
        if np.shape(error) == fits.shape and fits.all():
            return np.asarray(error)
        return np.where(fits, error, UNSPECIFIED)

    def product_error(
        self,
        product: Callable[[Array, Array], Array],
        left: Array,
        right: Array,
        *,
        count: int,
        repeats: Any,
        offset: Array | None = None,
    ) -> Array:
        """The error of `product(left, right) + offset`, each element a sum of `count` products."""
        operands = [left, right]
        sizes = magnitude(left), magnitude(right)
        total = product(*sizes)
        error = np.zeros_like(total)
        relaxed = "tf32" in self.accuracy and self.dtype == "float32"
        if relaxed:
            error += (2 * _TF32_ERROR + _TF32_ERROR**2) * total
        if offset is not None:
            operands.append(offset)
            total, count = total + magnitude(offset), count + 1
            error += self.flushed(offset)
        error += self.sum_factor(count, repeats) * total + (total > 0) * (count * self.sum_tiny)
        # Beside a huge operand, a running sum can drop the smallest ones' products whole. The
        # worst case of any order caps that, for sums that the huge one has no part in.
        if not self.is_lean:
            steps = [2 * self.sum_u * size.max(initial=0) for size in sizes]
            for lost in _products_below(product, sizes, steps):
                error += np.minimum(lost, count * self.sum_u * total)
            for flushed in _products_below(product, sizes, (self.tiny, self.tiny)):
                error += flushed
        if not relaxed or all((magnitude(x) <= 1 / _TF32_ERROR).all() for x in operands):
            np.copyto(error, 0.0, where=self.is_exact(total, *operands))
        if offset is not None and self.u > self.sum_u:
            # cuDNN rounds the products' sum to the half type before the bias is added.
            error += self.stored(product(finite(left), finite(right)))
        return self.unless_overflow(total, error)

    def routing_error(self, route: Callable[[Array], Array], grad: Array) -> Array:
        """The error of a gradient that only adds up elements of `grad`, as `route` does."""
        total = route(magnitude(grad))
        if self.is_exact(total, grad).all():
            return np.zeros_like(total)
        count = route(np.ones_like(grad))
        error = np.maximum(count - 1, 0) * self.sum_u * total + route(self.flushed(grad))
        return self.unless_overflow(total, np.where(self.is_exact(total, grad), 0.0, error))

    def slope_error(self, grad: Array, slope: Array, slope_error: Any) -> Array:
        """The error of `grad * slope`. A non-finite `grad` on a slope that may be 0 is free."""
        error = magnitude(grad) * slope_error + self.flushed(grad) * magnitude(slope)
        free = ~np.isfinite(grad) & (np.abs(slope) <= slope_error + self.tiny)
        return np.where(free | np.isnan(slope), UNSPECIFIED, error)


def judged_how(accuracy: Sequence[str]) -> list[str]:
    """What a report says of these declarations, after the word "judged"."""
    wider = sorted(set(accuracy) - {ROUNDS_ONCE})
    strict = f"as {ROUNDS_ONCE}: half types must be computed in float32 and rounded once"
    notes = [f"by the wider bounds of {' and '.join(wider)}"] * bool(wider)
    return notes + [strict] * (ROUNDS_ONCE in accuracy)


def _below(size: Array, limit: float) -> Array:
    return np.where(size < limit, size, 0.0)


def _products_below(
    product: Callable[[Array, Array], Array], sizes: tuple[Array, Array], limits: Sequence[float]
) -> Iterator[Array]:
    """For each operand that has elements under its limit, what those add to the product."""
    for side, (size, limit) in enumerate(zip(sizes, limits, strict=True)):
        if ((size < limit) & (size > 0)).any():
            operands = list(sizes)
            operands[side] = _below(size, limit)
            yield product(*operands)


def _holds_integers(values: Array) -> bool:
    """NaN and the infinities count too. The first few values usually settle it."""
    parts = (values.flat[:8], values)
    return not any((np.abs(np.rint(part) - part) > 0).any() for part in parts)


@functools.lru_cache(maxsize=256)
def _sample_of(count: int) -> Array:
    return np.random.default_rng(0).choice(count, _REPEAT_SAMPLE, replace=False)


def finite(values: Array) -> Array:
    """`values` with 0 in place of NaN and the infinities, which have no rounding error."""
    known = np.isfinite(values)
    return np.asarray(values) if known.all() else np.where(known, values, 0.0)


def magnitude(values: Array) -> Array:
    return np.asarray(np.abs(finite(values)))
