import numpy as np

from opspec.ops._elementwise import Elementwise
from opspec.spec.dtypes import Array
from opspec.spec.rounding import UNSPECIFIED, Precision, magnitude
from opspec.spec.steps import Stepped, choose, either


class HSwish(Elementwise):
    """`x * clip(x + 3, 0, 6) / 6`, for any rank.

    It is `x` for `x >= 3`, with no overflow on the way, and 0 for `x <= -3`. The slope is 0 at -3
    and 1 at 3. Unspecified: the value at -inf, and the slope at NaN and at the infinities.
    """

    name = "hswish"
    gradient_sums_terms = True  # the product rule's two, whose signs differ below 0

    def forward(self, x: Array) -> Array:
        return np.where(x <= -3, 0.0, x * (np.clip(x + 3, 0, 6) / 6))

    def slope(self, x: Array) -> Array:
        return np.where(x <= -3, 0.0, np.where(x >= 3, 1.0, x / 3 + 0.5))

    def forward_error(self, p: Precision, y: Array, x: Array) -> Array:
        # The gate, in [0, 1], takes up to four roundings however it is written.
        error = np.where(x < -3 * (1 + 4 * p.u), 0.0, (4 * p.u + p.fast.division) * magnitude(x))
        return np.where(x == -np.inf, UNSPECIFIED, error)

    def slope_error(self, p: Precision, x: Array) -> Array:
        # Beside a kink, but not on it, `x + 3` may round onto the other side.
        beside_kink = (np.abs(np.abs(x) - 3) <= 12 * p.u) & (np.abs(x) != 3)
        error = np.where(x <= -3, 0.0, 6 * p.u + 2 * p.fast.division) + np.where(
            beside_kink, 0.5 + 12 * p.u, 0.0
        )
        return np.where(np.isfinite(x), error, UNSPECIFIED)

    def forward_steps(self, x: Stepped) -> Stepped:
        return x * _gate(x)

    def backward_steps(self, grad: Stepped, x: Stepped) -> tuple[Stepped]:
        flat = Stepped(x.p, 0.0)
        inner = choose(np.abs(x.value) < 3, grad * x * (1 / 6), flat)
        by_parts = grad * _gate(x) + inner
        slope = either(x * (1 / 3) + 0.5, (x * 2.0 + 3.0) * (1 / 6))
        gradient = either(by_parts, grad * choose(np.abs(x.value) < 3, slope, flat))
        return (gradient.off_by(np.where(np.abs(np.abs(x.value) - 3) <= 12 * x.p.u, np.nan, 0)),)


def _gate(x: Stepped) -> Stepped:
    """Past a kink a kernel may still multiply 6 by its rounded sixth."""
    inside = choose(np.abs(x.value) < 3, x, Stepped(x.p, 3 * np.sign(x.value)))
    return either((inside + 3.0) * (1 / 6), inside * (1 / 6) + 0.5).rounded()


OP = HSwish()
