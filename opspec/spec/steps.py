"""Arithmetic that follows the errors of a kernel which rounds every step to a half type.

An op writes its formula on `Stepped` values, and the tests of a whole tensor read off how far
rounding can take the result. docs/halves.md has the derivation.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opspec.spec.dtypes import Array, round_to
from opspec.spec.rounding import Precision

FALSE_ALARM = 1e-9
# A sum of independent, bounded errors passes this many standard deviations with that chance.
DEVIATIONS = math.sqrt(2 * math.log(2 / FALSE_ALARM))
# Of an error that is uniform between -1 and 1.
_UNIFORM = 1 / math.sqrt(3)
# As many as bfloat16 has significands, so values that are merely close count as repeats too.
_CLASS_BITS = 7


@dataclass(frozen=True)
class Stepped:
    """Exact values, and the three parts of their error. NaN stands where nothing is known.

    `fixed` bounds what may have one sign everywhere. `own` is the standard deviation of the rest.
    `shared` is `own` with each rounding's variance scaled by the share of elements that have it.
    """

    p: Precision
    value: Any
    fixed: Any = 0.0
    own: Any = 0.0
    shared: Any = 0.0
    roundings: frozenset[object] = frozenset()

    @property
    def reach(self) -> Any:
        """The size of a large error, for second-order terms."""
        return self.fixed + 3 * self.own

    def rounded(
        self, crowd: Any = 0.0, at_most: Any = np.inf, even_if_exact: bool = False
    ) -> "Stepped":
        """After one more rounding, which at least the share `crowd` of the elements may share."""
        p, value = self.p, np.asarray(self.value, np.float64)
        height, reach = np.abs(value), self.reach
        size = np.minimum(p.u * height, at_most)
        flushed = np.where(height - 2 * reach < p.tiny, np.minimum(height + reach, p.tiny), 0.0)
        if not even_if_exact and np.any(untouched := reach == 0):
            size = np.where(untouched & (round_to(value, p.dtype) == value), 0.0, size)
        spread = _UNIFORM * np.sqrt(np.maximum(_crowd(value), crowd))
        # Where so many share a rounding, its worst case is the smaller allowance.
        worst = np.where(DEVIATIONS * spread > 1, size, 0.0)
        size = size - worst
        return Stepped(
            p,
            value,
            self.fixed + worst + flushed,
            _in_quadrature(self.own, _UNIFORM * size),
            _in_quadrature(self.shared, spread * size),
            self.roundings | {object()},
        )

    def through(self, value: Any, slope: Any) -> "Stepped":
        """A function of these values that adds no error."""
        gain = np.abs(slope)
        parts = (self.fixed * gain, self.own * gain, self.shared * gain)
        return Stepped(self.p, value, *parts, self.roundings)

    def off_by(self, error: Any) -> "Stepped":
        return replace(self, fixed=self.fixed + error)

    def apart(self) -> "Stepped":
        """For a second use in which these errors can only cancel those of the first."""
        return replace(self, roundings=frozenset())

    def __neg__(self) -> "Stepped":
        return replace(self, value=-self.value)

    def __add__(self, other: "Stepped | float") -> "Stepped":
        if isinstance(other, Stepped):
            # Adding one number to values on the type's grid loses the same digits each time.
            crowd = np.maximum(_crowd(self.value), _crowd(other.value))
        else:
            crowd, lost = 0.0, abs(float(round_to(other, self.p.dtype)) - other)
            other = Stepped(self.p, other, lost)
        total = self.value + other.value
        smaller = np.minimum(np.abs(self.value) + self.reach, np.abs(other.value) + other.reach)
        absorbed = smaller < 4 * self.p.u * np.abs(total)
        return self.plus_unrounded(other).rounded(np.maximum(crowd, absorbed), smaller)

    def plus_unrounded(self, other: "Stepped") -> "Stepped":
        return _joined(self.value + other.value, self, other)

    def __sub__(self, other: "Stepped") -> "Stepped":
        return self + -other

    def __mul__(self, other: "Stepped | float") -> "Stepped":
        if not isinstance(other, Stepped):
            product = self.through(self.value * other, other)
            if abs(math.frexp(other)[0]) in (0, 0.5):
                return product.off_by(self.p.flushed(product.value))
            other = Stepped(self.p, other, abs(other) * _constant_error(other, self.p.dtype))
        value = self.value * other.value
        product = _joined(value, self.through(value, other.value), other.through(value, self.value))
        absorbed = self._near_a_power_of_two() | other._near_a_power_of_two()
        return product.off_by(self.reach * other.reach).rounded(absorbed)

    def _near_a_power_of_two(self) -> Any:
        return np.abs(np.abs(np.frexp(self.value)[0]) - 0.75) > 0.25 - self.p.u

    def _curved(self, value: Any, slope: Any, scale: Any) -> "Stepped":
        """A smooth function whose slope changes by its own size over a distance of `scale`."""
        bend = self.reach / np.abs(scale)
        return self.through(value, np.where(bend < 0.25, slope * (1 + 2 * bend), np.nan)).rounded()

    def reciprocal(self) -> "Stepped":
        return self._curved(1 / self.value, 1 / np.square(self.value), self.value)

    def sqrt(self) -> "Stepped":
        return self._curved(np.sqrt(self.value), 0.5 / np.sqrt(self.value), self.value)

    def exp(self, minus_one: bool = False) -> "Stepped":
        """By way of `exp2`, whose argument is a rounded product, and with two roundings."""
        argument = (self * math.log2(math.e)).through(self.value, math.log(2))
        power = np.exp(self.value)
        result = argument._curved(np.expm1(self.value) if minus_one else power, power, 1.0)
        # Far below 0 the argument's error is large, but the result is next to nothing.
        far = Stepped(self.p, result.value, np.exp(self.value + 2 * argument.reach))
        result = choose(np.isnan(result.own) & (self.value < 0), far, result).rounded()
        result = result.off_by(self.p.fast.expm1(self.value))
        # As each element's bound allows, `exp` may bottom out in the subnormals and not at 0.
        return result.off_by(self.p.sum_tiny * (power < self.p.sum_tiny))

    def log(self) -> "Stepped":
        """By way of `log2`."""
        exponent = self._curved(np.log2(self.value), math.log2(math.e) / self.value, self.value)
        return (exponent * math.log(2)).off_by(self.p.fast.log(self.value))

    def sum(self, axes: Sequence[int]) -> "Stepped":
        """Held in float32, then rounded. The summed axes stay, with size 1."""

        def total(part: Any) -> Any:
            return np.broadcast_to(part, self.value.shape).sum(tuple(axes), keepdims=True)

        count, own = math.prod(self.value.shape[axis] for axis in axes), total(self.own)
        fixed = total(self.fixed) + self.p.sum_error(self.value, axes)
        shared = np.minimum(np.sqrt(count * total(np.square(self.shared))), own)
        return Stepped(self.p, total(self.value), fixed, own, shared, self.roundings).rounded()

    def mean(self, axes: Sequence[int]) -> "Stepped":
        """The terms may be scaled before they are summed, or the sum after."""
        count = math.prod(self.value.shape[axis] for axis in axes)
        return (self * (1 / count)).sum(axes).rounded()

    def reshape(self, shape: Sequence[int]) -> "Stepped":
        arrays = np.broadcast_arrays(self.value, *self._parts)
        value, fixed, own, shared = (array.reshape(shape) for array in arrays)
        return Stepped(self.p, value, fixed, own, shared, self.roundings)

    def take(self, indices: Array, axis: int) -> "Stepped":
        """An element that is taken several times shares its roundings with its copies."""
        arrays = np.broadcast_arrays(self.value, *self._parts)
        value, fixed, own, shared = (array.take(indices, axis) for array in arrays)
        gain = math.sqrt(max(np.bincount(indices).max() * arrays[0].size / max(value.size, 1), 1))
        return Stepped(self.p, value, fixed, own, np.minimum(gain * shared, own), self.roundings)

    @property
    def _parts(self) -> tuple[Any, Any, Any]:
        return self.fixed, self.own, self.shared


def given(p: Precision, array: Array) -> Stepped:
    """An input, which a kernel may flush, or round if it is of a wider type."""
    return Stepped(p, array).rounded()


def either(first: Stepped, second: Stepped) -> Stepped:
    """Whichever of two routes to the same values a kernel takes."""
    return _paired(np.maximum, first.value, first, second)


def choose(condition: Any, first: Stepped, second: Stepped) -> Stepped:
    value = np.where(condition, first.value, second.value)
    return _paired(lambda a, b: np.where(condition, a, b), value, first, second)


def _paired(join: Callable[[Any, Any], Any], value: Any, a: Stepped, b: Stepped) -> Stepped:
    fixed, own, shared = map(join, a._parts, b._parts)
    return Stepped(a.p, value, fixed, own, shared, a.roundings | b.roundings)


def _joined(value: Any, a: Stepped, b: Stepped) -> Stepped:
    """Both errors together. Those with a rounding in common may add up in full."""
    join = np.add if a.roundings & b.roundings else _in_quadrature
    own, shared = join(a.own, b.own), join(a.shared, b.shared)
    return Stepped(a.p, value, a.fixed + b.fixed, own, shared, a.roundings | b.roundings)


def _in_quadrature(first: Any, second: Any) -> Any:
    return np.sqrt(first * first + second * second)


def _crowd(values: Any) -> Any:
    """For each value, the share of all that have its leading digits, and so may round alike."""
    classes = np.asarray(values, np.float64).view(np.int64) >> (52 - _CLASS_BITS)
    classes &= (1 << _CLASS_BITS) - 1
    return (np.bincount(np.ravel(classes)) / np.size(classes))[classes]


def _constant_error(factor: float, dtype: str) -> float:
    """Relative, whether a kernel multiplies by the factor or divides by its reciprocal."""
    divisor = round_to(1 / factor, dtype).astype(np.float64)
    held = np.array([round_to(factor, dtype), 1 / divisor, round_to(1 / divisor, dtype)], float)
    return float(np.abs(held[np.isfinite(held) & (held != 0)] / factor - 1).max(initial=0))
