from opspec.ops._sample_norm import TrailingNorm
from opspec.spec.argument_types import Int, Tensor, TensorT
from opspec.spec.inputs import Input, Role
from opspec.spec.op import Arguments


class LayerNorm(TrailingNorm):
    """`(x - mean) / sqrt(var + eps) * weight + bias`, over the axes from `axis` to the last.

    The variance is the biased one. The parameters may be float32 beside a half `x`. A backend gets
    `axis` counted from the front. Unspecified: a row that holds an infinity, whose squares overflow
    the type that sums are held in, or that is constant while eps is 0.
    """

    name = "layer_norm"
    takes = (
        Input("x", "A tensor of rank 1 or more."),
        Input(
            "weight", "The scale, in the shape of a row.", Role.PARAMETER, optional=True, neutral=1
        ),
        Input(
            "bias", "The shift, in the shape of a row.", Role.PARAMETER, optional=True, neutral=0
        ),
    )

    def arguments(
        self,
        x: TensorT,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        axis: Int = -1,
        eps: float = 1e-5,
    ) -> Arguments:
        return (x, weight, bias), {"axis": axis, "eps": eps}


OP = LayerNorm()
