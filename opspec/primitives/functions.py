"""The elementary functions."""

import math
from typing import Any, ClassVar

import numpy as np

from opspec.primitives._base import FLOATING, free_where, range_error
from opspec.primitives._pointwise import Pointwise, any_not_finite
from opspec.spec import special
from opspec.spec.dtypes import Array
from opspec.spec.fast_math import FastMath
from opspec.spec.rounding import Precision, magnitude
from opspec.spec.sharing import once

_LN2, _LN10, _ERF_SLOPE = math.log(2), math.log(10), 2 / math.sqrt(math.pi)


class Function(Pointwise):
    """Accurate to `ulps` as computed, which is in float32 at least, and two more roundings.

    slope(x, y)         the derivative, where `y` is the result
    moved(x, y)         how many roundings of the result the steps on the argument amount to
    slope_moved(x, y)   the same for the slope
    steps(x, y)         what a formula for the slope holds on the way
    fast(f, x, y)       what the declared `FastMath` adds to the result's error
    fast_slope(f, x, y) the same for the slope, beyond a root and a division
    """

    kinds = FLOATING
    ulps: ClassVar[float] = 4
    slope: Any
    moved: Any = staticmethod(lambda x, y: 0.0)
    slope_moved: Any = staticmethod(lambda x, y: 0.0)
    steps: Any = staticmethod(lambda x, y: ())
    fast: Any = staticmethod(lambda f, x, y: 0.0)
    fast_slope: Any = staticmethod(lambda f, x, y: 0.0)

    def slopes(self, y: Array, x: Array) -> tuple[Array]:
        return (once(self.slope, x, y),)

    def _relative(self, p: Precision, moved: Any) -> Any:
        return 2 * self.ulps * p.sum_u + 2 * p.u + np.expm1(np.minimum(p.u * magnitude(moved), 9))

    def error(self, p: Precision, y: Array, x: Array) -> Any:
        error = self._relative(p, self.moved(x, y)) * magnitude(y)
        if self.decays:  # what underflows in the reference too may still be a subnormal
            error = error + p.tiny / 4 * (y == 0)
        if self.terms is not None:
            error = free_where(np.isfinite(x) & (self.terms(x) > p.sum_max), error)
        return error + self.fast(p.fast, x, y) if p.fast.allowed else error

    def slope_errors(self, p: Precision, grad: Array, y: Array, x: Array) -> tuple[Any]:
        (slope,) = self.slopes(y, x)
        # A slope may come from the stored result, or from another function of this accuracy.
        relative = self._relative(p, self.moved(x, y)) + p.saved_u
        moved = relative / p.u * magnitude(self.reuses(x, y)) + self.slope_moved(x, y)
        error = self._relative(p, moved + 2) * magnitude(slope)
        steps = [np.where(np.isinf(slope), 0, step) for step in (slope, *self.steps(x, y))]
        error = error + range_error(p, slope, *steps) + self.absolute * relative
        if self.terms is not None:
            error = free_where(self.terms(x) > p.sum_max, error)
        if p.fast.allowed:
            error = error + p.fast.rsqrt * magnitude(slope) + self.fast_slope(p.fast, x, y)
        error = error + p.tiny * ((slope == 0) & (x != 0))  # the reference's has underflowed
        # At a pole the slope's sign rests on that of a zero.
        signless = np.isinf(slope) & (x == 0) & np.signbit(x)
        return (free_where(any_not_finite(x) | np.isnan(y) | signless, error),)

    reuses: Any = staticmethod(lambda x, y: 0.0)
    # Whether the slope may be `1 + y`, which has the error of a result near -1.
    absolute: ClassVar[bool] = False
    decays: ClassVar[bool] = False
    # The size of the terms that the function is a sum of, as a function of `x`.
    terms: Any = None


def _declare(name: str, meaning: str, function: Any, slope: Any, **more: Any) -> Function:
    return Function.named(name, meaning, function=function, slope=slope, **more)


def _one(x: Array, y: Array) -> float:
    return 1.0


def _near_one(x: Array, y: Array) -> Any:
    return 2 * x * x / np.abs(1 - x * x)


def _square(x: Array, y: Array) -> Any:
    return (1 + x * x,)


def _twice_x(x: Array, y: Array) -> Any:
    return 2 * x


def _bell(x: Array, y: Array) -> Any:
    return _ERF_SLOPE * np.exp(-x * x)


def _both(error: Any) -> dict[str, Any]:
    """For a function whose slope needs the same fast function."""
    return {"fast": error, "fast_slope": error}


def _fast_tangent(f: FastMath, x: Array, y: Array) -> Any:
    """A quotient of the sine and the cosine, which near a pole may have either sign."""
    room = np.abs(np.cos(x)) - f.sine(x)
    error = np.where(room > 0, f.sine(x) * (1 + magnitude(y)) / room, 0.0)
    return free_where(room <= 0, error + f.division * (magnitude(y) + error))


def _fast_tangent_slope(f: FastMath, x: Array, y: Array) -> Any:
    error = _fast_tangent(f, x, y)
    return error * (2 * magnitude(y) + error) + 2 * f.sine(x)


_EXP = _both(lambda f, x, y: f.exp(x) * magnitude(y)) | {"decays": True}
_EXPM1 = _both(lambda f, x, y: f.expm1(x))
_HYPERBOLIC = _both(lambda f, x, y: f.exp(x) * magnitude(np.cosh(x)))
_HYPERBOLIC["terms"] = lambda x: np.exp(np.abs(x))
_SINE = _both(lambda f, x, y: f.sine(x))
_TANGENT = {"fast": _fast_tangent, "fast_slope": _fast_tangent_slope}
_LOG, _LOG2, _LOG10 = (
    {"fast": lambda f, x, y, base=base: f.log(x) / base} for base in (1, _LN2, _LN10)
)
_LOG1P = {"fast": lambda f, x, y: f.log(1 + x)}
_SQRT = {"fast": lambda f, x, y: f.sqrt * magnitude(y)}
_RSQRT = {
    "fast": lambda f, x, y: f.rsqrt * magnitude(y),
    "fast_slope": lambda f, x, y: f.rsqrt * magnitude(y / x),  # it may be the result's cube
}

DECLARED = (
    _declare("exp", "`e ** x`.", np.exp, lambda x, y: y, reuses=_one, **_EXP),
    _declare(
        "exp2", "`2 ** x`.", np.exp2, lambda x, y: _LN2 * y, moved=_twice_x, reuses=_one, **_EXP
    ),
    _declare("expm1", "`exp(x) - 1`.", np.expm1, lambda x, y: np.exp(x), absolute=True, **_EXPM1),
    _declare("log", "The natural logarithm.", np.log, lambda x, y: 1 / x, **_LOG),
    _declare("log2", "The logarithm to base 2.", np.log2, lambda x, y: 1 / x / _LN2, **_LOG2),
    _declare("log10", "The logarithm to base 10.", np.log10, lambda x, y: 1 / x / _LN10, **_LOG10),
    _declare("log1p", "`log(1 + x)`.", np.log1p, lambda x, y: 1 / (1 + x), **_LOG1P),
    _declare("sqrt", "The square root.", np.sqrt, lambda x, y: 0.5 / y, **_SQRT),
    _declare(
        "rsqrt", "`1 / sqrt(x)`.", lambda x: 1 / np.sqrt(x), lambda x, y: -0.5 * y / x, **_RSQRT
    ),
    _declare("sin", "The sine.", np.sin, lambda x, y: np.cos(x), **_SINE),
    _declare("cos", "The cosine.", np.cos, lambda x, y: -np.sin(x), **_SINE),
    _declare("tan", "The tangent.", np.tan, lambda x, y: 1 + y * y, ulps=5, **_TANGENT),
    _declare(
        "asin",
        "The inverse sine.",
        np.arcsin,
        lambda x, y: ((1 - x) * (1 + x)) ** -0.5,
        slope_moved=_near_one,
    ),
    _declare(
        "acos",
        "The inverse cosine.",
        np.arccos,
        lambda x, y: -(((1 - x) * (1 + x)) ** -0.5),
        slope_moved=_near_one,
    ),
    _declare(
        "atan",
        "The inverse tangent.",
        np.arctan,
        lambda x, y: 1 / (1 + x * x),
        ulps=5,
        steps=_square,
    ),
    _declare("sinh", "The hyperbolic sine.", np.sinh, lambda x, y: np.cosh(x), **_HYPERBOLIC),
    _declare("cosh", "The hyperbolic cosine.", np.cosh, lambda x, y: np.sinh(x), **_HYPERBOLIC),
    _declare(
        "asinh", "The inverse of sinh.", np.arcsinh, lambda x, y: 1 / np.hypot(x, 1), steps=_square
    ),
    _declare(
        "acosh",
        "The inverse of cosh.",
        np.arccosh,
        lambda x, y: 1 / np.sqrt(x - 1) / np.sqrt(x + 1),
        slope_moved=_near_one,
        steps=_square,
    ),
    _declare(
        "atanh",
        "The inverse of tanh.",
        np.arctanh,
        lambda x, y: 1 / ((1 - x) * (1 + x)),
        ulps=5,
        slope_moved=_near_one,
    ),
    _declare(
        "erf", "The error function.", special.erf, _bell, ulps=16, slope_moved=lambda x, y: x * x
    ),
    _declare(
        "erfc",
        "`1 - erf(x)`.",
        special.erfc,
        lambda x, y: -_bell(x, y),
        decays=True,
        ulps=16,
        slope_moved=lambda x, y: x * x,
    ),
)
