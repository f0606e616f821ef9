import torch
import torch.nn.functional as F
from torch import Tensor

from opspec import Unsupported
from opspec.adapter_kit.bindings import Binding, correction, unary
from opspec.trace.recording import Sighting
from opspec_torch.ops._shared import ROUNDS_ONCE


@correction
def gelu_without_overflow(x: Tensor, *, approximate: str) -> Tensor:
    """With AVX-512, `gelu` multiplies by `1 + erf` and then halves, so huge inputs overflow."""
    return torch.where(x > 10, x, F.gelu(x, approximate=approximate))


def stock_hardsigmoid(x: Tensor, *, slope: float, offset: float) -> Tensor:
    if (slope, offset) != (1 / 6, 0.5):
        raise Unsupported("torch's hardsigmoid has the slope 1/6 and the offset 1/2")
    return F.hardsigmoid(x)


@correction
def hardsigmoid_of_any_slope(x: Tensor, *, slope: float, offset: float) -> Tensor:
    """`hardsigmoid` has one slope, which its gradient holds in float32 even for float64."""
    return (x * slope + offset).clamp(0, 1)


def seen_gelu(input: Tensor, approximate: str = "none") -> Sighting:
    return Sighting("gelu", (input,), {"approximate": approximate})


GELU = Binding("gelu", F.gelu, gelu_without_overflow, {(F.gelu,): seen_gelu}, ROUNDS_ONCE)
SILU = Binding("silu", F.silu, recorded={(F.silu,): unary("silu")}, own_halves=ROUNDS_ONCE)
TANH = Binding(
    "tanh",
    torch.tanh,
    recorded={(torch.tanh, torch.tanh_, Tensor.tanh, Tensor.tanh_): unary("tanh")},
    own_halves=ROUNDS_ONCE,
)
HARDSIGMOID = Binding(
    "hardsigmoid",
    stock_hardsigmoid,
    hardsigmoid_of_any_slope,
    {(F.hardsigmoid,): unary("hardsigmoid")},
)
