from typing import Any, ClassVar

import numpy as np

from opspec.ops._elementwise import Elementwise
from opspec.spec.argument_types import TensorT
from opspec.spec.attributes import finite_number
from opspec.spec.dtypes import Array
from opspec.spec.op import Arguments, Attrs, TensorInfo
from opspec.spec.rounding import UNSPECIFIED, Precision, magnitude


class LeakyRelu(Elementwise):
    """`x` where it is positive and `slope * x` elsewhere, for any rank.

    At 0 either slope is right, as the frameworks differ there. Unspecified: the slope at NaN, and
    the value at -inf when `slope` is 0.
    """

    name = "leaky_relu"
    attributes: ClassVar = {"slope": "The factor for negative inputs."}
    rules: ClassVar = {"slope": "slope is a finite number"}

    def arguments(self, x: TensorT, *, slope: float = 0.01) -> Arguments:
        return (x,), {"slope": slope}

    def check(self, x: TensorInfo, *, slope: Any) -> Attrs:
        self.check_floats(x=x)
        return {"slope": finite_number(self, "slope", slope)}

    def forward(self, x: Array, *, slope: float) -> Array:
        return np.where(x > 0, x, slope * x)

    def slope(self, x: Array, *, slope: float) -> Array:
        return np.where(x > 0, 1.0, slope)

    def forward_error(self, p: Precision, y: Array, x: Array, *, slope: float) -> Array:
        # `slope` itself may be rounded to the type.
        error = np.where(x > 0, 0.0, 2 * p.u * magnitude(y) + abs(slope) * p.flushed(x))
        return np.where(np.isinf(x) & np.isnan(y), UNSPECIFIED, error)

    def slope_error(self, p: Precision, x: Array, *, slope: float) -> Array:
        # A backward pass that reads the sign from `y` sees 0 where `slope * x` underflows.
        at_kink = np.abs(x) * np.where(x < 0, min(abs(slope), 1) or 1, 1) < p.tiny
        error = np.where(x > 0, 0.0, 2 * p.u * abs(slope)) + at_kink * abs(1 - slope)
        return np.where(np.isnan(x), UNSPECIFIED, error)


OP = LeakyRelu()
