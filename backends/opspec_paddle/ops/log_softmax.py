import paddle.nn.functional as F
from paddle import Tensor

from opspec.adapter_kit.bindings import Binding, correction
from opspec.trace.recording import Sighting
from opspec_paddle.backend.arrays import PADDLE


@correction
def log_softmax_unclipped(x: Tensor, *, axis: int) -> Tensor:
    """`log_softmax` clips `x - max` at -64."""
    shifted = x - PADDLE.detach(x).max(axis, keepdim=True)
    return shifted - PADDLE.sum(shifted.exp(), (axis,)).log().unsqueeze(axis)


def seen(x: Tensor, axis: int) -> Sighting:
    return Sighting("log_softmax", (x,), {"axis": axis})


LOG_SOFTMAX = Binding("log_softmax", F.log_softmax, log_softmax_unclipped, {("log_softmax",): seen})
