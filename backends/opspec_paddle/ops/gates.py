import paddle
import paddle.nn.functional as F
from paddle import Tensor

from opspec.adapter_kit.bindings import Binding, Translator, correction
from opspec.runtime.frameworks import constant_like
from opspec.trace.recording import Sighting
from opspec_paddle.ops._shared import as_received

# Paddle's default slope, which stands for 1/6.
_SIXTH = 0.1666667


def stock_gelu(x: Tensor, *, approximate: str) -> Tensor:
    return F.gelu(x, approximate == "tanh")


@correction
def gelu_without_overflow(x: Tensor, *, approximate: str) -> Tensor:
    """`gelu` multiplies by `1 + erf` before it halves, so the largest inputs overflow."""
    return paddle.where(x > 10, x, stock_gelu(x, approximate=approximate))


@correction
def silu_as_a_product(x: Tensor) -> Tensor:
    """`silu`'s gradient is NaN where `exp(-x)` overflows, below -88 in float32."""
    return x * F.sigmoid(x)


@correction
def hardsigmoid_in_float64(x: Tensor, *, slope: float, offset: float) -> Tensor:
    """`hardsigmoid` takes its slope and offset as float32, even beside float64."""
    if x.dtype != paddle.float64:
        return F.hardsigmoid(x, slope, offset)
    line = x * constant_like(slope, x) + constant_like(offset, x)
    zero, one = constant_like(0.0, x), constant_like(1.0, x)
    return paddle.where(line <= 0, zero, paddle.where(line >= 1, one, line))


def _seen(op: str) -> Translator:
    """Paddle's own binding reads the arguments, and has two names for the tensor."""
    return lambda x=None, name=None, *, input=None, out=None: Sighting(
        op, (input if x is None else x,)
    )


def seen_gelu(
    x: Tensor | None = None,
    approximate: bool | str = False,
    name: str | None = None,
    *,
    input: Tensor | None = None,
    out: Tensor | None = None,
) -> Sighting:
    form = approximate if isinstance(approximate, str) else "tanh" if approximate else "none"
    return Sighting("gelu", (input if x is None else x,), {"approximate": form})


def seen_hardsigmoid(x: Tensor, slope: float, offset: float) -> Sighting:
    if slope == _SIXTH and x.dtype != paddle.float64:
        slope = 1 / 6
    attrs = {"slope": as_received(slope, x), "offset": as_received(offset, x)}
    return Sighting("hardsigmoid", (x,), attrs)


GELU = Binding("gelu", stock_gelu, gelu_without_overflow, {("gelu",): seen_gelu})
SILU = Binding("silu", F.silu, silu_as_a_product, {("silu", "silu_", "swish"): _seen("silu")})
TANH = Binding("tanh", paddle.tanh, recorded={("tanh", "tanh_"): _seen("tanh")})
HARDSIGMOID = Binding(
    "hardsigmoid", F.hardsigmoid, hardsigmoid_in_float64, {("hardsigmoid",): seen_hardsigmoid}
)
