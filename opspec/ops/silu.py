import numpy as np

from opspec.ops import sigmoid
from opspec.ops._elementwise import SelfGated
from opspec.spec.dtypes import Array
from opspec.spec.rounding import UNSPECIFIED, Precision, magnitude
from opspec.spec.sharing import once
from opspec.spec.steps import Stepped, either


class Silu(SelfGated):
    """`x * sigmoid(x)`, also called swish, for any rank. Small results keep their digits.

    Unspecified: the value at -inf, and the gradient at the infinities and where `grad * x`
    overflows.
    """

    name = "silu"

    def forward(self, x: Array) -> Array:
        return np.where(x == -np.inf, 0.0, x * once(sigmoid.OP.forward, x))

    def slope(self, x: Array) -> Array:
        return np.asarray(once(sigmoid.OP.forward, x) + x * once(sigmoid.OP.slope, x))

    def forward_error(self, p: Precision, y: Array, x: Array) -> Array:
        error = magnitude(x) * once(_gate_error, p, x) + p.flushed(x)
        return np.where(x == -np.inf, UNSPECIFIED, error)

    def slope_error(self, p: Precision, x: Array) -> Array:
        # As `s + x s (1 - s)`, where `1 - s` has the absolute error of `s`.
        gate, size = once(sigmoid.OP.forward, x), magnitude(x)
        terms = gate + size * once(sigmoid.OP.slope, x)
        error = once(_gate_error, p, x) * (1 + size) + 4 * p.u * terms
        return np.where(np.isinf(x), UNSPECIFIED, magnitude(error))

    def forward_steps(self, x: Stepped) -> Stepped:
        return x * sigmoid.OP.forward_steps(x)

    def backward_steps(self, grad: Stepped, x: Stepped) -> tuple[Stepped]:
        gate = sigmoid.OP.forward_steps(x)
        by_parts = grad * gate + sigmoid.OP.backward_steps(grad * x, x)[0]
        return (either(by_parts, grad * gate * (x * (-gate + 1.0) + 1.0)),)


def _gate_error(p: Precision, x: Array) -> Array:
    """That of the sigmoid as an intermediate result, which is rounded and may be flushed."""
    gate = once(sigmoid.OP.forward, x)
    error = sigmoid.OP.forward_error(p, gate, x) + p.u * magnitude(gate)
    return np.asarray(error + p.flushed(np.maximum(gate - error, 0)))


OP = Silu()
