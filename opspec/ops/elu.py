from typing import Any, ClassVar

import numpy as np

from opspec.ops._elementwise import Elementwise
from opspec.spec.argument_types import TensorT
from opspec.spec.attributes import finite_number
from opspec.spec.dtypes import Array
from opspec.spec.op import Arguments, Attrs, TensorInfo
from opspec.spec.rounding import Precision, magnitude
from opspec.spec.steps import Stepped, choose, either


class Elu(Elementwise):
    """`x` where it is positive and `alpha * (exp(x) - 1)` elsewhere, for any rank.

    Small negative inputs keep their digits, as with `expm1`. At 0 either slope is right.
    Unspecified: the slope at NaN.
    """

    name = "elu"
    attributes: ClassVar = {"alpha": "The result tends to `-alpha` as `x` falls."}
    rules: ClassVar = {"alpha": "alpha is a finite number"}

    def arguments(self, x: TensorT, *, alpha: float = 1.0) -> Arguments:
        return (x,), {"alpha": alpha}

    def check(self, x: TensorInfo, *, alpha: Any) -> Attrs:
        self.check_floats(x=x)
        return {"alpha": finite_number(self, "alpha", alpha)}

    def forward(self, x: Array, *, alpha: float) -> Array:
        return np.where(x > 0, x, alpha * np.expm1(x))

    def slope(self, x: Array, *, alpha: float) -> Array:
        return np.where(x > 0, 1.0, alpha * np.exp(x))

    def forward_error(self, p: Precision, y: Array, x: Array, *, alpha: float) -> Array:
        absolute = abs(alpha) * (p.flushed(x) + p.fast.expm1(x))
        return np.where(x > 0, 0.0, p.exp_error * magnitude(y) + absolute)

    def slope_error(self, p: Precision, x: Array, *, alpha: float) -> Array:
        # The slope may be taken from the output, as `y + alpha`, which makes its error absolute.
        at_kink = np.abs(x) * np.where(x < 0, min(abs(alpha), 1) or 1, 1) < p.tiny
        error = np.where(x > 0, 0.0, (p.exp_error + p.u + p.saved_u + p.fast.expm1(x)) * abs(alpha))
        return np.asarray(error + at_kink * abs(1 - alpha))

    def forward_steps(self, x: Stepped, *, alpha: float) -> Stepped:
        return choose(x.value > 0, x, x.exp(minus_one=True) * alpha)

    def backward_steps(self, grad: Stepped, x: Stepped, *, alpha: float) -> tuple[Stepped]:
        slope = either(x.exp() * alpha, (x.exp(minus_one=True) + 1.0) * alpha)
        slope = either(slope, self.forward_steps(x, alpha=alpha) + alpha)
        at_kink = np.abs(x.value) * min(abs(alpha), 1) < x.p.tiny
        return (choose(x.value > 0, grad, grad * slope).off_by(np.where(at_kink, np.nan, 0)),)


OP = Elu()
