import jax
import jax.numpy as jnp
from jax import Array

from opspec import Unsupported
from opspec.adapter_kit.bindings import Binding, correction
from opspec_jax.ops._shared import SUMS_NOTHING


def stock_hardsigmoid(x: Array, *, slope: float, offset: float) -> Array:
    if (slope, offset) != (1 / 6, 0.5):
        raise Unsupported("JAX's hard_sigmoid has the slope 1/6 and the offset 1/2")
    return jax.nn.hard_sigmoid(x)


@correction
def hardsigmoid_of_any_slope(x: Array, *, slope: float, offset: float) -> Array:
    """`hard_sigmoid` has one slope."""
    line = x * slope + offset
    return jnp.where(line <= 0, 0, jnp.where(line >= 1, 1, line))


GELU = Binding("gelu", lambda x, *, approximate: jax.nn.gelu(x, approximate == "tanh"))
SILU = Binding("silu", jax.nn.silu)
TANH = Binding("tanh", jnp.tanh, own_halves=SUMS_NOTHING)
HARDSIGMOID = Binding(
    "hardsigmoid", stock_hardsigmoid, hardsigmoid_of_any_slope, own_halves=SUMS_NOTHING
)
