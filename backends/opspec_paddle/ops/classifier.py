import math

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from opspec.adapter_kit.bindings import Binding, correction
from opspec.runtime.frameworks import constant_like
from opspec.trace.recording import Sighting
from opspec_paddle.backend.arrays import PADDLE


def stock_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = paddle.matmul(x, weight, transpose_y=True)
    return y if bias is None else paddle.add(y, bias)


def _shifted(x: Tensor, axis: int) -> Tensor:
    return x - PADDLE.detach(x).max(axis, keepdim=True)


@correction
def softmax_unclipped(x: Tensor, *, axis: int) -> Tensor:
    """`softmax` clips `x - max` at -64."""
    terms = _shifted(x, axis).exp()
    return terms / PADDLE.sum(terms, (axis,)).unsqueeze(axis)


@correction
def cross_entropy_unclipped(logits: Tensor, labels: Tensor) -> Tensor:
    """`cross_entropy` stops at a loss of 64, and skips the label -100."""
    shifted, labels = _shifted(logits, 1), labels.astype("int64")
    valid = labels.clip(0, logits.shape[1] - 1)
    picked = paddle.take_along_axis(shifted, valid.unsqueeze(1), 1, broadcast=False).squeeze(1)
    losses = PADDLE.sum(shifted.exp(), (1,)).log() - picked
    one, nan = constant_like(1.0, logits), constant_like(math.nan, logits)
    mean = PADDLE.sum(losses, (0,)) / PADDLE.count(losses, (0,))
    return mean * paddle.where((valid == labels).all(), one, nan)


def seen_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, out_by_in: bool = False
) -> Sighting:
    return Sighting("linear", (x, weight, bias), transposed=() if out_by_in else ("weight",))


def seen_softmax(x: Tensor, axis: int, out: Tensor | None = None) -> Sighting:
    return Sighting("softmax", (x,), {"axis": axis})


def seen_cross_entropy(
    input: Tensor,
    label: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    soft_label: bool = False,
    axis: int = -1,
    use_softmax: bool = True,
    label_smoothing: float = 0.0,
    name: str | None = None,
) -> Sighting | None:
    plain = weight is None and reduction == "mean" and not soft_label and label_smoothing == 0
    if not (plain and use_softmax and axis in (-1, 1) and ignore_index < 0):
        return None
    if (label == ignore_index).any():
        return None
    return Sighting("cross_entropy", (input, label.reshape([-1])))


LINEAR = Binding("linear", stock_linear, recorded={("linear", "linear_v2"): seen_linear})
SOFTMAX = Binding("softmax", F.softmax, softmax_unclipped, {("softmax", "softmax_"): seen_softmax})
CROSS_ENTROPY = Binding(
    "cross_entropy",
    lambda logits, labels: F.cross_entropy(logits, labels.astype("int64")),
    cross_entropy_unclipped,
    {("nn.functional.cross_entropy",): seen_cross_entropy},
)
