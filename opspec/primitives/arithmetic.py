"""Sums, products and powers of two operands. Integers wrap around."""

from typing import Any

import numpy as np

from opspec.primitives._base import (
    FLOATING,
    NUMERIC,
    free_where,
    number_error,
    range_error,
)
from opspec.primitives._pointwise import Binary, any_not_finite
from opspec.spec.dtypes import Array
from opspec.spec.rounding import Precision, magnitude


class Add(Binary):
    """`x + y`, correctly rounded. On booleans it is "or"."""

    name = "broadcast_add"
    commutes = True
    function = np.add

    def slopes(self, result: Array, x: Array, y: Array) -> tuple[float, float]:
        return 1.0, 1.0

    def error(self, p: Precision, result: Array, *operands: Array) -> Any:
        return sum(number_error(p, x) * magnitude(x) for x in operands if x.ndim == 0)


class Sub(Add):
    """`x - y`, correctly rounded."""

    name, kinds = "sub", NUMERIC
    commutes = False
    function: Any = np.subtract

    def slopes(self, result: Array, x: Array, y: Array) -> tuple[float, float]:
        return 1.0, -1.0


class Mul(Binary):
    """`x * y`, correctly rounded. On booleans it is "and"."""

    name = "mul"
    commutes = True
    function = np.multiply

    def slopes(self, result: Array, x: Array, y: Array) -> tuple[Array, Array]:
        return y, x

    def error(self, p: Precision, result: Array, x: Array, y: Array) -> Any:
        moved = number_error(p, x) + number_error(p, y)
        return moved and (moved + p.sum_u) * magnitude(result)

    def slope_errors(self, p: Precision, grad: Array, result: Array, x: Array, y: Array) -> Any:
        return [(moved := number_error(p, z)) and (moved + p.sum_u) * abs(z) for z in (y, x)]


class Pow(Binary):
    """`x ** y`, as C's `pow`. Unspecified: a negative power of an integer."""

    name, kinds = "pow", NUMERIC

    def function(self, x: Array, y: Array) -> Any:
        # An array of exponents keeps NumPy from taking `sqrt` for a power of one half.
        x, y = np.broadcast_arrays(x, y if y.dtype.kind == "f" else np.maximum(y, 0))
        if y.size and y.flat[0] in (1, 2) and (y == y.flat[0]).all():  # exact, and much faster
            return x * x if y.flat[0] == 2 else x.copy()
        return np.power(x, y.copy())

    def undefined(self, x: Array, y: Array) -> Any:
        return y < 0

    def slopes(self, result: Array, x: Array, y: Array) -> tuple[Array, Array]:
        by_base = np.where(y == 0, 0.0, y * self.function(x, y - 1))
        return by_base, np.where((x == 0) & (y >= 0), 0.0, result * np.log(x))

    def _relative(self, p: Precision, x: Array, y: Array) -> Any:
        """One whole exponent for all may be worked off by products, each of them rounded."""
        products = abs(float(y)) if y.ndim == 0 and float(y).is_integer() else 0.0
        return p.exp_error + np.expm1(min(products * p.u, 1.0)) + p.fast.power(x, y)

    def error(self, p: Precision, result: Array, x: Array, y: Array) -> Any:
        error = self._relative(p, x, y) * magnitude(result)
        if y.ndim == 0 and y < 0:  # the reciprocal of a positive power
            error = error + np.where(x == 0, 0.0, range_error(p, result, np.fmax(abs(result), 1)))
        if y.ndim == 0 and abs(y) == 0.5:  # `sqrt` differs from `pow` on these two
            error = free_where(np.signbit(x) & ((x == 0) | np.isinf(x)), error)
        return error

    def slope_errors(self, p: Precision, grad: Array, result: Array, x: Array, y: Array) -> Any:
        by_base, by_exponent = self.slopes(result, x, y)
        logarithm, lower = magnitude(np.log(np.abs(x))), by_base / np.where(y == 0, 1, y)
        # `y - 1` is rounded, and the power magnifies that.
        moved = np.expm1(p.stored(y - 1) * logarithm) + self._relative(p, x, y) + 2 * p.u
        moved = moved + p.fast.power(x, y - 1)
        base = moved * magnitude(by_base) + range_error(p, by_base, lower, by_base, grad * y)
        exponent = (self._relative(p, x, y) + p.exp_error + 2 * p.saved_u) * magnitude(by_exponent)
        exponent = exponent + range_error(p, by_exponent, result, by_exponent, grad * result)
        exponent = exponent + p.fast.log(np.abs(x)) * magnitude(result)
        odd = any_not_finite(x, y, result)
        # Rounding a large `y - 1` changes its parity, and so the sign of a negative base's power.
        signless = (x < 0) & (p.stored(y - 1) > 0)
        return free_where(odd | signless | ((x == 0) & (y < 1)), base), free_where(odd, exponent)


class Atan2(Binary):
    """The angle of the point whose ordinate is `x` and whose abscissa is `y`."""

    name, kinds = "atan2", FLOATING
    function = np.arctan2

    def slopes(self, result: Array, x: Array, y: Array) -> tuple[Array, Array]:
        radius = np.hypot(x, y)
        return y / radius / radius, -x / radius / radius

    def error(self, p: Precision, result: Array, x: Array, y: Array) -> Any:
        return (12 * p.sum_u + 2 * p.u) * magnitude(result)  # OpenCL's 6 ulp

    def slope_errors(self, p: Precision, grad: Array, result: Array, x: Array, y: Array) -> Any:
        square = x * x + y * y
        # Either square may flush, which matters if the other is not much larger.
        relative = 5 * p.u + 4 * p.sum_u + 2 * (p.flushed(x * x) + p.flushed(y * y)) / square
        return [
            relative * magnitude(slope)
            + range_error(p, slope, square, 1 / square, slope, grad * other, grad / square)
            for slope, other in zip(self.slopes(result, x, y), (y, x), strict=True)
        ]


DECLARED = (Add(), Sub(), Mul(), Pow(), Atan2())
