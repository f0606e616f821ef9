"""Quotients and remainders."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from opspec.primitives._base import (
    FLOATING,
    NUMERIC,
    flush,
    free_where,
    held_in,
    number_error,
    range_error,
)
from opspec.primitives._pointwise import Binary, any_not_finite
from opspec.spec.dtypes import Array, summing_dtype
from opspec.spec.op import Attrs
from opspec.spec.rounding import Precision, magnitude


class _Dividing(Binary):
    def may_invert(self, x: Array, y: Array) -> bool:
        """Whether a compiler may invert the divisor once, and multiply."""
        return y.ndim == 0 or y.size < np.broadcast(x, y).size

    def readings(self, p: Precision, *arrays: Any) -> Iterator[tuple[Any, ...]]:
        for x, y in super().readings(p, *arrays):
            yield x, y
            if y.dtype == np.float64 and self.may_invert(x, y):
                for dtype in sorted({p.dtype, summing_dtype(p.dtype)}):
                    yield x, np.asarray(1 / held_in(1 / y, dtype))
                if p.flushed(1 / y).any():
                    yield x, np.asarray(1 / flush(p, 1 / y))


class Div(_Dividing):
    """`x / y`. A divisor that is broadcast, or divides a number, may be inverted first."""

    name, kinds = "div", FLOATING
    function = np.divide

    def may_invert(self, x: Array, y: Array) -> bool:
        return x.ndim == 0 or super().may_invert(x, y)

    def slopes(self, result: Array, x: Array, y: Array) -> tuple[Array, Array]:
        return 1 / y, -result / y

    def _relative(self, p: Precision, x: Array, y: Array) -> Any:
        # GPU compilers divide to 2 ulp by default.
        error = 4 * p.sum_u + p.u * self.may_invert(x, y) + number_error(p, x) + number_error(p, y)
        if p.fast.allowed:  # a reciprocal that is subnormal may be 0
            return error + p.fast.division + (np.abs(y) > 1 / p.sum_tiny)
        return error

    def error(self, p: Precision, result: Array, x: Array, y: Array) -> Any:
        return self._relative(p, x, y) * magnitude(result)

    def slope_errors(self, p: Precision, grad: Array, result: Array, x: Array, y: Array) -> Any:
        by_x, by_y = self.slopes(result, x, y)
        relative = self._relative(p, x, y)
        # Frameworks take it from the stored quotient, or as `grad * x / y^2` in any order.
        steps = (result, by_y, y * y, 1 / (y * y), grad * x, grad * result, grad / y, grad / y / y)
        error = (2 * relative + 3 * p.u + p.saved_u) * magnitude(by_y)
        error = free_where(any_not_finite(x, y), error + range_error(p, by_y, *steps))
        return relative * magnitude(by_x), error


class _Whole(_Dividing):
    """What rests on the quotient as a whole number, which a kernel may round before it cuts."""

    kinds = NUMERIC
    floors: ClassVar[bool]

    def whole(self, x: Array, y: Array, quotient_in: str | None = None) -> Any:
        if quotient_in is not None:
            return (np.floor if self.floors else np.trunc)(held_in(x / y, quotient_in))
        if self.floors:
            return np.floor_divide(x, y)
        if x.dtype.kind == "f":
            return np.where(np.isinf(x), x / y, np.rint((x - np.fmod(x, y)) / y))
        return np.floor_divide(x - np.fmod(x, y), y)

    def whole_error(self, p: Precision, x: Array, y: Array) -> Any:
        """Two roundings cannot move a small quotient to another whole number."""
        size = magnitude(x / y)
        error = np.where(size * p.u > 1 / 8, (3 * p.u + 4 * p.sum_u) * size + 1, 0.0)
        return free_where((y == 0) | np.isinf(x) | (magnitude(x) + magnitude(y) > p.max), error)

    def undefined(self, x: Array, y: Array) -> Any:
        overflows = (x == np.iinfo(x.dtype).min) & (y == -1) if x.dtype.kind == "i" else False
        return (y == 0) | overflows

    def conventions(self, p: Precision, name: str, got: Array, x: Array, y: Array) -> list[Attrs]:
        dtypes = sorted({p.dtype, summing_dtype(p.dtype)}) if x.dtype == np.float64 else []
        return [{}, *({"quotient_in": dtype} for dtype in dtypes)]


class Quotient(_Whole):
    selects = True

    def function(self, x: Array, y: Array, **choice: Any) -> Any:
        return self.whole(x, y, **choice)

    def error(self, p: Precision, result: Array, x: Array, y: Array, **choice: Any) -> Any:
        return self.whole_error(p, x, y)


class Remainder(_Whole):
    def function(self, x: Array, y: Array, **choice: Any) -> Any:
        return np.mod(x, y) if self.floors else np.fmod(x, y)

    def slopes(self, result: Array, x: Array, y: Array, **choice: Any) -> tuple[float, Array]:
        return 1.0, -self.whole(x, y, **choice)

    def error(self, p: Precision, result: Array, x: Array, y: Array, **choice: Any) -> Any:
        # Vector libraries give up where the quotient overflows.
        return free_where(np.isfinite(x) & (y != 0) & (np.abs(x / y) > p.sum_max), 0.0)

    def slope_errors(self, p: Precision, grad: Array, result: Array, x: Array, y: Array) -> Any:
        odd = any_not_finite(result, y)
        by_y = free_where(odd | (np.abs(x / y) > p.max / 2), self.whole_error(p, x, y))
        return free_where(odd, 0.0), by_y


_BY_ZERO = "Unspecified: a divisor of 0."
DECLARED = (
    Div(),
    Quotient.named("floor_div", f"`x / y`, rounded down. {_BY_ZERO}", floors=True),
    Quotient.named("trunc_div", f"`x / y`, rounded toward zero. {_BY_ZERO}", floors=False),
    Remainder.named("mod", "The remainder of `floor_div`, with the sign of `y`.", floors=True),
    Remainder.named("fmod", "The remainder of `trunc_div`, with the sign of `x`.", floors=False),
)
