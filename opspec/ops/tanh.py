import numpy as np

from opspec.ops._elementwise import Elementwise
from opspec.spec.dtypes import Array
from opspec.spec.rounding import Precision, magnitude
from opspec.spec.sharing import once


class Tanh(Elementwise):
    """The hyperbolic tangent, for any rank. Small results keep their digits."""

    name = "tanh"
    gradient_sums_terms = True  # as `g (1 - y) + g (1 - y) y`, which autodiff may have

    def forward(self, x: Array) -> Array:
        return np.asarray(np.tanh(x))

    def slope(self, x: Array) -> Array:
        return np.asarray(1 / np.square(np.cosh(x)))

    def forward_error(self, p: Precision, y: Array, x: Array) -> Array:
        # As `t / (t + 2)` with `t = expm1(2 x)`. Rational kernels, at 5 ulp, are within that.
        return np.asarray((p.exp_error + 2 * p.u) * magnitude(y) + p.flushed(x) + p.fast.tanh(x))

    def slope_error(self, p: Precision, x: Array) -> Array:
        # Every framework takes the slope from the stored output, as `1 - y * y`.
        y = once(self.forward, x)
        stored = once(self.forward_error, p, y, x) + (p.u + p.saved_u) * magnitude(y)
        from_output = stored * (2 * magnitude(y) + stored) + 3 * p.u
        # Hand-written kernels also take `1 / cosh(x)^2`, which has the error of `cosh` twice.
        from_cosh = (2 * p.exp_error + 2 * p.u) * magnitude(once(self.slope, x))
        return np.asarray(np.maximum(from_output, from_cosh))


OP = Tanh()
