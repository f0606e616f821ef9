import numpy as np

from opspec.ops._elementwise import Elementwise
from opspec.spec.dtypes import Array
from opspec.spec.rounding import Precision, magnitude


class Sigmoid(Elementwise):
    """`1 / (1 + exp(-x))`, for any rank. Small results keep their digits."""

    name = "sigmoid"

    def forward(self, x: Array) -> Array:
        small = np.exp(-np.abs(x))
        return np.asarray(np.maximum(small, x >= 0) / (1 + small))

    def slope(self, x: Array) -> Array:
        small = np.exp(-np.abs(x))
        return np.asarray(small / np.square(1 + small))

    def forward_error(self, p: Precision, y: Array, x: Array) -> Array:
        moved_input = 2 * p.u * magnitude(x * self.slope(x))
        return np.asarray((p.exp_error + 2 * p.u) * magnitude(y) + moved_input + p.sum_tiny)

    def slope_error(self, p: Precision, x: Array) -> Array:
        # Every framework takes the slope from the stored output, as `y * (1 - y)`.
        y = self.forward(x)
        return np.asarray(self.forward_error(p, y, x) + 3 * p.u * magnitude(y) + p.tiny)


OP = Sigmoid()
