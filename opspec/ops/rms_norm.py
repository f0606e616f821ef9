from typing import ClassVar

from opspec.ops import layer_norm
from opspec.ops._sample_norm import TrailingNorm
from opspec.spec.argument_types import Int, Tensor, TensorT
from opspec.spec.op import Arguments


class RmsNorm(TrailingNorm):
    """`x / sqrt(mean(x * x) + eps) * weight`, over the axes from `axis` to the last.

    The weight may be float32 beside a half `x`. A backend gets `axis` counted from the front.
    Unspecified: a row that holds an infinity, whose squares overflow the type that sums are held
    in, or that is all zeros while eps is 0.
    """

    name = "rms_norm"
    takes = layer_norm.OP.takes[:2]
    attributes: ClassVar = TrailingNorm.attributes | {
        "eps": "Added to the mean square, inside the square root."
    }
    centres = False

    def arguments(
        self, x: TensorT, weight: Tensor | None = None, *, axis: Int = -1, eps: float = 1e-6
    ) -> Arguments:
        return (x, weight), {"axis": axis, "eps": eps}


OP = RmsNorm()
