"""For each correction of a transformer's or a U-Net's ops, a call that the stock op misses."""

import numpy as np

from support.one_call import conforms

RNG = np.random.default_rng(0)
IMAGE = RNG.normal(size=(2, 4, 3, 5))
HEADS = [RNG.normal(size=(1, 2, 3, 8)) for _ in range(3)]
FILTERS = RNG.normal(size=(4, 2, 2, 2))

HUGE_GELU = conforms("gelu", [3e38] * 32)
OTHER_SLOPE = conforms("hardsigmoid", [-1, 0, 1], slope=0.2)
LARGE_MEAN = conforms("group_norm", 3000 + IMAGE, groups=1, layout="NHWC")
MASKED_ROW = conforms("attention", *HEADS, np.tri(3, k=-1, dtype=bool))

MISSED = {
    "torch": {
        "attention_unfused": conforms("attention", *HEADS, causal=True, scale=-1.0),
        "transposed_conv_cuts_last": conforms(
            "conv_transpose2d", IMAGE, FILTERS, padding=((0, 1), (1, 0))
        ),
        "hardsigmoid_of_any_slope": conforms("hardsigmoid", [-1, 0, 1], dtype="float64"),
        "resize_by_index": conforms("resize", IMAGE, size=(3, 5), scale=1.1, mode="bilinear"),
        "group_norm_at_rank_three": LARGE_MEAN,
        "group_norm_takes_a_weight": conforms("group_norm", IMAGE, None, [1, 2, 3, 4], groups=2),
    },
    "paddle": {
        "attention_in_three_steps": conforms(
            "attention", [[[[1], [1]]]], [[[[0], [2e4]]]], [[[[1], [2]]]], causal=True
        ),
        "matmul_at_one_rank": conforms("matmul", np.ones((2, 1, 3, 4)), np.ones((5, 4, 2))),
        "transposed_conv_pads_last": conforms(
            "conv_transpose2d", IMAGE, FILTERS, dilation=2, output_padding=1
        ),
        "gelu_without_overflow": HUGE_GELU,
        "silu_as_a_product": conforms("silu", [-100, 1]),
        "hardsigmoid_in_float64": conforms("hardsigmoid", [-1, 0, 1], dtype="float64"),
        "log_softmax_unclipped": conforms("log_softmax", [0, -80]),
        "padding_row_looked_up": conforms("embedding", np.array([0]), [[1], [2]], padding_index=0),
        "resize_by_index": conforms("resize", IMAGE, size=(3, 5), scale=1.1, mode="bilinear"),
        "layer_norm_composed": conforms("layer_norm", IMAGE, eps=0.1),
        "rms_norm_composed": conforms("rms_norm", IMAGE, [1, 2, 3, 4, 5]),
        "group_norm_in_two_passes": LARGE_MEAN,
    },
    "jax": {
        "attention_in_three_steps": MASKED_ROW,
        "hardsigmoid_of_any_slope": OTHER_SLOPE,
        "resize_by_index": conforms(
            "resize", [[[[np.nan, 1, 2, 3, 4]]]], size=(1, 9), mode="bilinear"
        ),
        "layer_norm_in_two_passes": conforms("layer_norm", 3000 + IMAGE),
        "group_norm_in_two_passes": LARGE_MEAN,
    },
}

# The framework itself raises on these calls. On the others, its result is wrong.
REFUSED = {
    "torch": {"transposed_conv_cuts_last", "group_norm_takes_a_weight"},
    "paddle": {
        "matmul_at_one_rank",
        "transposed_conv_pads_last",
        "layer_norm_composed",
        "rms_norm_composed",
    },
    "jax": {"hardsigmoid_of_any_slope"},
}
