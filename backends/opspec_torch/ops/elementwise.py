import torch
import torch.nn.functional as F
from torch import Tensor

from opspec.adapter_kit.bindings import Binding, correction, unary
from opspec.trace.recording import Sighting
from opspec_torch.ops._shared import ROUNDS_ONCE


@correction
def hswish_without_overflow(x: Tensor) -> Tensor:
    """`hardswish` multiplies by 6 before it divides, so the largest inputs overflow."""
    return torch.where(x >= 3, x, F.hardswish(x))


def seen_leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Sighting:
    return Sighting("leaky_relu", (input,), {"slope": negative_slope})


def seen_elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Sighting:
    return Sighting("elu", (input,), {"alpha": alpha})


def seen_add(input: Tensor, other: object, *, alpha: float = 1) -> Sighting | None:
    return Sighting("add", (input, other)) if alpha == 1 else None


HSWISH = Binding(
    "hswish", F.hardswish, hswish_without_overflow, {(F.hardswish,): unary("hswish")}, ROUNDS_ONCE
)
RELU = Binding(
    "relu",
    torch.relu,
    recorded={(F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_): unary("relu")},
    own_halves=ROUNDS_ONCE,
)
LEAKY_RELU = Binding(
    "leaky_relu",
    lambda x, *, slope: F.leaky_relu(x, slope),
    recorded={(F.leaky_relu, F.leaky_relu_): seen_leaky_relu},
    own_halves=ROUNDS_ONCE,
)
ELU = Binding("elu", F.elu, recorded={(F.elu, F.elu_): seen_elu}, own_halves=ROUNDS_ONCE)
SIGMOID = Binding(
    "sigmoid",
    torch.sigmoid,
    recorded={(torch.sigmoid, torch.sigmoid_, Tensor.sigmoid, Tensor.sigmoid_): unary("sigmoid")},
    own_halves=ROUNDS_ONCE,
)
ADD = Binding(
    "add",
    torch.add,
    recorded={(torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__): seen_add},
    own_halves=ROUNDS_ONCE,
)
