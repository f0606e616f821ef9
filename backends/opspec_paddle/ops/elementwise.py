import paddle
import paddle.nn.functional as F
from paddle import Tensor

from opspec.adapter_kit.bindings import Binding, correction, unary
from opspec.runtime.frameworks import constant_like
from opspec.trace.recording import Sighting
from opspec_paddle.backend.arrays import PADDLE
from opspec_paddle.ops._shared import as_received


@correction
def hswish_without_overflow(x: Tensor) -> Tensor:
    """`hardswish` multiplies by 6 before it divides, so the largest inputs overflow."""
    middle = paddle.where(x.abs() < 3, x, constant_like(0.0, x))
    return paddle.where((x >= 3) | x.isnan(), x, F.hardswish(middle))


@correction
def relu_keeps_nan(x: Tensor) -> Tensor:
    """`relu` turns NaN into 0."""
    return paddle.where(x.isnan(), x, F.relu(x))


@correction
def elu_by_expm1(x: Tensor, *, alpha: float) -> Tensor:
    """`elu` computes `exp(x) - 1`, which loses every digit of a small input."""
    negative = paddle.where(x > 0, constant_like(0.0, x), x)
    # The value is expm1's and the gradient exp's, since expm1's gradient cancels.
    growth = negative.exp()
    lowered = paddle.expm1(PADDLE.detach(negative)) + (growth - PADDLE.detach(growth))
    return paddle.where(x > 0, x, lowered * constant_like(alpha, x))


def seen_leaky_relu(x: Tensor, slope: float) -> Sighting:
    return Sighting("leaky_relu", (x,), {"slope": slope})


def seen_elu(x: Tensor, alpha: float) -> Sighting:
    return Sighting("elu", (x,), {"alpha": as_received(alpha, x)})


def seen_add(x: Tensor, y: object, out: Tensor | None = None) -> Sighting:
    return Sighting("add", (x, y))


HSWISH = Binding(
    "hswish", F.hardswish, hswish_without_overflow, {("hardswish", "hardswish_"): unary("hswish")}
)
RELU = Binding("relu", F.relu, relu_keeps_nan, {("relu", "relu_"): unary("relu")})
LEAKY_RELU = Binding(
    "leaky_relu",
    lambda x, *, slope: F.leaky_relu(x, slope),
    recorded={("leaky_relu", "leaky_relu_"): seen_leaky_relu},
)
ELU = Binding("elu", F.elu, elu_by_expm1, {("elu", "elu_"): seen_elu})
SIGMOID = Binding("sigmoid", F.sigmoid, recorded={("sigmoid", "sigmoid_"): unary("sigmoid")})
ADD = Binding("add", paddle.add, recorded={("add", "add_", "Tensor.__add__"): seen_add})
