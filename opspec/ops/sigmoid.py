import numpy as np

from opspec.ops._elementwise import Elementwise
from opspec.spec.dtypes import Array
from opspec.spec.rounding import Precision, magnitude
from opspec.spec.steps import Stepped, choose, either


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
        relative = p.exp_error + 2 * p.u + p.fast.exp(x) * (1 - y) + p.fast.division
        return np.asarray(magnitude(relative * y) + moved_input + p.sum_tiny + p.fast.sigmoid)

    def slope_error(self, p: Precision, x: Array) -> Array:
        # Every framework takes the slope from the stored output, as `y * (1 - y)`.
        y = self.forward(x)
        return np.asarray(
            self.forward_error(p, y, x) + (2 * p.u + p.saved_u) * magnitude(y) + p.tiny
        )

    def forward_steps(self, x: Stepped) -> Stepped:
        size = x.through(-np.abs(x.value), 1)
        small = size.exp()
        upper = (small + 1.0).reciprocal()
        lower = either(small * upper.apart(), ((-size).exp() + 1.0).reciprocal())
        return choose(x.value < 0, lower, upper.rounded())

    def backward_steps(self, grad: Stepped, x: Stepped) -> tuple[Stepped]:
        y = self.forward_steps(x)
        scaled = grad * y
        return (either(scaled * (-y + 1.0), scaled - scaled * y),)


OP = Sigmoid()
