import math
from typing import Any, ClassVar

import numpy as np

from opspec.ops import sigmoid
from opspec.ops._elementwise import SelfGated
from opspec.spec.argument_types import TensorT
from opspec.spec.attributes import choice
from opspec.spec.dtypes import Array
from opspec.spec.op import Arguments, Attrs, TensorInfo
from opspec.spec.rounding import UNSPECIFIED, Precision, finite, magnitude
from opspec.spec.sharing import once
from opspec.spec.special import erfc

_SCALE, _CUBIC = math.sqrt(2 / math.pi), 0.044715
# The gate is 0 or 1 past this in float64, and the powers of `x` cannot overflow before it.
_FLAT = 40.0


class Gelu(SelfGated):
    """`x * (1 + erf(x / sqrt(2))) / 2`, for any rank.

    With `approximate="tanh"`, `tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))` takes the place of `erf`.
    The sum may cancel, so far below 0 the result is accurate only beside `x`. Unspecified: the
    value at -inf, and the gradient at the infinities, where `grad * x` overflows, and in the tanh
    form where `x^2` does.
    """

    name = "gelu"
    attributes: ClassVar = {"approximate": '"none" for the error function, or "tanh".'}
    rules: ClassVar = {"approximate": 'approximate is "none" or "tanh"'}

    def arguments(self, x: TensorT, *, approximate: str = "none") -> Arguments:
        return (x,), {"approximate": approximate}

    def check(self, x: TensorInfo, *, approximate: Any) -> Attrs:
        self.check_floats(x=x)
        return {"approximate": choice(self, "approximate", approximate, {k: k for k in _GATES})}

    def forward(self, x: Array, *, approximate: str) -> Array:
        return np.where(x == -np.inf, 0.0, x * once(_GATES[approximate], x).value)

    def slope(self, x: Array, *, approximate: str) -> Array:
        gate = once(_GATES[approximate], x)
        return np.asarray(gate.value + gate.x * gate.slope)

    def forward_error(self, p: Precision, y: Array, x: Array, *, approximate: str) -> Array:
        error = magnitude(x) * once(once(_GATES[approximate], x).error, p) + p.u * magnitude(y)
        # `x / 2` may be flushed before it meets the sum.
        return np.where(x == -np.inf, UNSPECIFIED, error + 2 * p.flushed(x / 2))

    def slope_error(self, p: Precision, x: Array, *, approximate: str) -> Array:
        gate = once(_GATES[approximate], x)
        error = once(gate.error, p) + 3 * p.u * finite(gate.value) + gate.second_term_error(p, x)
        return np.where(np.isinf(x), UNSPECIFIED, error)


class _Gate:
    """The factor on `x`, which is `(1 + S(a)) / 2` for an odd function `S`, and its slope."""

    x: Array
    value: Array
    slope: Array
    # How many roundings the argument `a` has.
    roundings: int

    def function_error(self, p: Precision) -> Any:
        """The absolute error of `S` as computed, before it is rounded to a half type."""
        # Vectorised `erf` and `tanh` are accurate beside 1 only. OpenCL allows 16 ulp.
        return 16 * p.sum_u

    def error(self, p: Precision) -> Array:
        moved = self.roundings * p.u * magnitude(self.x * self.slope)
        tail = finite(np.minimum(self.value, 1 - self.value)) + moved
        # Roundings of `S` and the sum, or of a sigmoid's three steps. None passes 0 or 1.
        rounded = np.minimum(p.u * (0.5 + 4 * finite(self.value)), 4 * tail)
        return np.asarray(moved + rounded + self.function_error(p) / 2)

    def second_term_error(self, p: Precision, x: Array) -> Array:
        """That of `x * slope`, in the product rule."""
        raise NotImplementedError


class _ErfGate(_Gate):
    roundings = 3

    def __init__(self, x: Array) -> None:
        self.x = np.clip(x, -_FLAT, _FLAT)
        self.value = erfc(self.x * -math.sqrt(0.5)) / 2
        self.slope = np.exp(self.x * self.x / -2) * (_SCALE / 2)

    def function_error(self, p: Precision) -> Any:
        # The usual polynomial is in a reciprocal, and is multiplied by an exponential.
        return super().function_error(p) + p.fast.expm1(self.x * self.x / -2) + 4 * p.fast.division

    def second_term_error(self, p: Precision, x: Array) -> Array:
        exponent = self.x * self.x / 2
        relative = p.exp_error + p.fast.exp(exponent) + np.expm1(p.u * (7 + 7 * exponent))
        lowest = np.where(self.slope < 4 * p.tiny, self.slope, 0.0) + p.sum_tiny
        return np.asarray(magnitude(x) * finite(relative * self.slope + lowest))


class _TanhGate(_Gate):
    roundings = 7

    def __init__(self, x: Array) -> None:
        self.x = np.clip(x, -_FLAT, _FLAT)
        self.argument = tanh_argument(self.x)
        doubled = 2 * self.argument
        self.value = sigmoid.OP.forward(doubled)
        self.slope = 2 * sigmoid.OP.slope(doubled) * _argument_slope(self.x)

    def function_error(self, p: Precision) -> Any:
        return super().function_error(p) + p.fast.tanh(self.argument)

    def second_term_error(self, p: Precision, x: Array) -> Array:
        # `(1 - S^2) / 4` has the gate's absolute error, and that of rounding the square.
        tail, error = finite(np.minimum(self.value, 1 - self.value)), once(self.error, p)
        absolute = error * (1 + error) + np.minimum(p.u / 2, 2 * (tail + error))
        inner = magnitude(x) * _argument_slope(finite(x))
        total = 2 * inner * absolute + 12 * p.u * magnitude(self.x * self.slope)
        return p.unless_overflow(4 * np.square(finite(x)), total)


def tanh_argument(x: Array) -> Array:
    return np.asarray(_SCALE * x * (1 + _CUBIC * x * x))


def _argument_slope(x: Array) -> Array:
    return np.asarray(_SCALE * (1 + 3 * _CUBIC * x * x))


_GATES: dict[str, type[_ErfGate] | type[_TanhGate]] = {"none": _ErfGate, "tanh": _TanhGate}

OP = Gelu()
