import math
from typing import Any, ClassVar

from opspec.ops._normalisation import Normalisation
from opspec.ops._sample_norm import Grouping, SampleNorm
from opspec.ops._standardisation import EPS_ATTRIBUTE, check_eps
from opspec.spec.argument_types import Int, Tensor, TensorT
from opspec.spec.attributes import LAYOUT_ATTRIBUTE, LAYOUT_RULE, check_layout, is_int
from opspec.spec.inputs import Input
from opspec.spec.layout import channel_axis
from opspec.spec.op import Arguments, Attrs, Shape, TensorInfo


class GroupNorm(SampleNorm):
    """`(x - mean) / sqrt(var + eps) * weight + bias`, over each sample's groups of channels.

    A group is a run of adjacent channels with all their positions, so as many groups as channels
    give instance norm. The variance is the biased one. The parameters are per channel, and may be
    float32 beside a half `x`. Unspecified: a group that holds an infinity, whose squares overflow
    the type that sums are held in, or that is constant while eps is 0.
    """

    name = "group_norm"
    takes = (
        Input("x", "A tensor of rank 2 or more, with the batch on axis 0."),
        *Normalisation.takes[1:3],
    )
    attributes: ClassVar = {
        "groups": "Into how many groups the channels are split.",
        **EPS_ATTRIBUTE,
        **LAYOUT_ATTRIBUTE,
    }
    rules: ClassVar = SampleNorm.rules | {
        **LAYOUT_RULE,
        "rank": "x has rank 2 or more and at least one channel",
        "groups": "groups is a positive int that divides the channels",
        "parameter-shape": "weight and bias hold one value for each channel",
    }

    def arguments(
        self,
        x: TensorT,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        groups: Int,
        eps: float = 1e-5,
        layout: str = "NCHW",
    ) -> Arguments:
        return (x, weight, bias), {"groups": groups, "eps": eps, "layout": layout}

    def check(self, x: TensorInfo, *others: Any, groups: Any, eps: Any, layout: Any) -> Attrs:
        self.check_floats(x=x)
        layout, rank = check_layout(self, layout), len(x.shape)
        channels = x.shape[channel_axis(rank, layout)] if rank >= 2 else 0
        self.require(channels != 0, "rank", x=x)
        divides = is_int(groups) and groups > 0 and (channels or 0) % int(groups) == 0
        self.require(divides, "groups", x=x, groups=groups, layout=layout)
        self.check_parameters(x, others, (channels,), layout=layout)
        return {"groups": int(groups), "eps": check_eps(self, eps), "layout": layout}

    def grouping(self, shape: Shape, **attrs: Any) -> Grouping:
        batch, groups = shape[0], attrs["groups"]
        if attrs["layout"] == "NCHW":
            split = (batch, groups, shape[1] // groups, math.prod(shape[2:]))
            return Grouping(split, (2, 3), (0, 3))
        split = (batch, math.prod(shape[1:-1]), groups, shape[-1] // groups)
        return Grouping(split, (1, 3), (0, 1))


OP = GroupNorm()
