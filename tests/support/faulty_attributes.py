"""Faults in what an attribute means."""

import numpy as np

from opspec.spec.windows import Padding
from support.planting import FAULTS, fault, with_attrs, with_result, with_tensor, zeroed

with_attrs(
    "same-drops-dilation",
    "conv2d",
    lambda padding, dilation, **a: (
        padding.name == "same"
        and {
            "dilation": (1, 1),
            "padding": [
                ((b + e) // d // 2, (b + e) // d - (b + e) // d // 2)
                for (b, e), d in zip(padding, dilation, strict=True)
            ],
        }
    ),
    "same-drops-dilation",
)
with_attrs(
    "same-pads-the-start",
    "conv2d",
    lambda padding, **a: padding.name == "same" and {"padding": Padding(p[::-1] for p in padding)},
    "padding-reversed",
)
with_attrs(
    "conv-strides-swapped", "conv2d", lambda stride, **a: {"stride": stride[::-1]}, "stride-swapped"
)
with_attrs(
    "pool-padding-swapped",
    "max_pool2d",
    lambda padding, **a: {"padding": padding[::-1]},
    "padding-swapped",
)
with_attrs("pool-ignores-ceil", "max_pool2d", lambda **a: {"ceil_mode": False}, "ceil-mode-ignored")
with_attrs(
    "pool-ignores-dilation", "max_pool2d", lambda **a: {"dilation": (1, 1)}, "dilation-ignored"
)
with_attrs(
    "wrap-swaps-axes",
    "pad",
    lambda widths, mode, **a: mode == "wrap" and {"widths": (*widths[:-2], *widths[:-3:-1])},
    "widths-swapped",
)
with_attrs(
    "reflect-is-symmetric",
    "pad",
    lambda mode, **a: mode == "reflect" and {"mode": "symmetric"},
    "pads-as-symmetric",
)
with_attrs(
    "pad-value-narrowed",
    "pad",
    lambda value, **a: {"value": float(np.float32(value))},
    "through-float32",
)
with_attrs(
    "crop-ignored",
    "pad",
    lambda widths, **a: {"widths": [(max(b, 0), e + min(b, 0)) for b, e in widths]},
)
with_attrs(
    "leaky-gradient-default-slope",
    "leaky_relu_grad",
    lambda slope: {"slope": 0.01},
    "slope-ignored",
)
with_attrs("softmax-last-axis", "softmax", lambda axis: {"axis": -1}, "axis-ignored")
with_attrs(
    "abn-elu-ignores-alpha",
    "inplace_abn",
    lambda activation, **a: activation == "elu" and {"activation_param": 1.0},
)
with_tensor("conv-flips-kernel", "conv2d", 1, lambda w: w[:, :, ::-1, ::-1], "kernel-flipped")
with_tensor(
    "grouped-drops-bias",
    "conv2d",
    2,
    lambda b: None,
    "bias-ignored",
    lambda *t, groups, dilation, **a: groups > 1 and dilation != (1, 1),
)
with_result(
    "depthwise-multiplier-order",
    "conv2d",
    lambda y: y[:, ::-1],
    when=lambda x, w, b, groups, **a: w.shape[1] == 1 < groups < len(w),
)
with_result(
    "wide-reflect-zeros",
    "pad",
    zeroed(np.s_[..., 0]),
    when=lambda x, widths, mode, **a: (
        mode == "reflect" and x.ndim and widths[-1][0] >= x.shape[-1] > 1
    ),
)
fault(
    "ceil-keeps-last-window",
    "max_pool2d",
    "ceil-keeps-window",
    windows=lambda self, n, span, stride, b, a, ceil: (
        (n + b + a - span + (stride - 1) * ceil) // stride + 1
    ),
)
fault(
    "average-counts-overhang",
    "avg_pool2d",
    "overhang-counted",
    divisor=lambda self, counted, taps: np.where(counted.max() == taps, taps, counted).astype(
        counted.dtype
    ),
)
with_attrs(
    "average-always-counts-padding",
    "avg_pool2d",
    lambda **a: {"count_include_pad": True},
    "count-include-pad-ignored",
)
with_attrs(
    "average-gradient-end-padding",
    "avg_pool2d_grad",
    lambda padding, **a: {"padding": ((padding[0][0], padding[1][0] or padding[0][1]), padding[1])},
)

FAULTS["abn-elu-ignores-alpha"].also = ("activation-param-ignored",)
