import jax

from opspec.adapter_kit.bindings import Binding
from opspec_jax.ops._shared import SUMS_NOTHING

HSWISH = Binding("hswish", jax.nn.hard_swish, own_halves=SUMS_NOTHING)
RELU = Binding("relu", jax.nn.relu, own_halves=SUMS_NOTHING)
LEAKY_RELU = Binding(
    "leaky_relu", lambda x, *, slope: jax.nn.leaky_relu(x, slope), own_halves=SUMS_NOTHING
)
ELU = Binding("elu", lambda x, *, alpha: jax.nn.elu(x, alpha), own_halves=SUMS_NOTHING)
SIGMOID = Binding("sigmoid", jax.nn.sigmoid, own_halves=SUMS_NOTHING)
ADD = Binding("add", lambda x, y: x + y, own_halves="it rounds once")
RESHAPE = Binding("reshape", lambda x, *, shape: x.reshape(shape), own_halves=SUMS_NOTHING)
