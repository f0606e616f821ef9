import paddle
import paddle.nn.functional as F
from paddle import Tensor

from opspec.adapter_kit.bindings import Binding, Translator
from opspec.trace.recording import Sighting
from opspec_paddle.ops._shared import as_received

# Paddle's default slope, which stands for 1/6.
_SIXTH = 0.1666667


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


GELU = Binding(
    "gelu",
    lambda x, *, approximate: F.gelu(x, approximate == "tanh"),
    recorded={("gelu",): seen_gelu},
)
SILU = Binding("silu", F.silu, recorded={("silu", "silu_", "swish"): _seen("silu")})
TANH = Binding("tanh", paddle.tanh, recorded={("tanh", "tanh_"): _seen("tanh")})
HARDSIGMOID = Binding("hardsigmoid", F.hardsigmoid, recorded={("hardsigmoid",): seen_hardsigmoid})
