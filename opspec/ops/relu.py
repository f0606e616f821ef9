import numpy as np

from opspec.ops._elementwise import Elementwise
from opspec.spec.dtypes import Array
from opspec.spec.rounding import UNSPECIFIED, Precision


class Relu(Elementwise):
    """`max(x, 0)`, for any rank. The slope at 0 is 0. Unspecified: the slope at NaN."""

    name = "relu"

    def forward(self, x: Array) -> Array:
        return np.where(x < 0, 0.0, x)

    def slope(self, x: Array) -> Array:
        return np.where(x > 0, 1.0, 0.0)

    def forward_error(self, p: Precision, y: Array, x: Array) -> float:
        return 0.0

    def slope_error(self, p: Precision, x: Array) -> Array:
        return np.where(np.isnan(x), UNSPECIFIED, p.flushed(x) > 0)


OP = Relu()
