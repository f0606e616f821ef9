"""For each correction of a convolutional network's ops, a call that the stock op misses."""

import numpy as np

from support.one_call import conforms, gives


def row(*values):
    return [[[values]]]


def after(width):
    return ((0, 0), (0, 0), (0, 0), (0, width))


def bad_label(label):
    return gives(np.nan, 0, "cross_entropy", np.zeros((2, 3), np.float32), np.array([0, label]))


IMAGE = np.random.default_rng(0).normal(size=(2, 3, 4, 5))
STATISTICS = [[1], [3]], [1], [0], [0], [1]
HUGE = conforms("hswish", [3e38])
WIDE_PAD = conforms("pad", row(1, 2), widths=after(2), mode="reflect")
LONG_SUM = conforms("pad", row(1, 2), widths=after(999), mode="edge", dtype="bfloat16")
DILATED = conforms("max_pool2d", row(1, 5, 2, 4), kernel=(1, 2), stride=1, dilation=2)
SAME = {"padding": "same"}
TRAINING = {"training": True, "momentum": 0.1, "eps": 1e-5, "layout": "NCHW", "unbiased": True}

MISSED = {
    "torch": {
        "sums_in_float32": LONG_SUM,
        "hswish_without_overflow": HUGE,
        "conv_pads_first": conforms("conv2d", row(1, 2, 3, 4), row(1, 9, 5), stride=2, **SAME),
        "pad_by_index": WIDE_PAD,
        "pad_value_overflows": conforms("pad", row(1), widths=after(1), value=1e6, dtype="float16"),
        "pool_takes_any_padding": conforms("max_pool2d", row(1, 2), kernel=3, padding=2),
        "batch_norm_centres_first": gives(
            0, 1e-3, "batch_norm", np.full((2**18, 2), 100.1, "f"), *[None] * 4, **TRAINING
        ),
        "average_pads_first": conforms("avg_pool2d", row(1, 2), kernel=3, padding=2),
        "batch_norm_takes_dense_vectors": conforms(
            *("batch_norm", IMAGE, [1, 2, 3, 4, 5], [0] * 5),
            training=True,
            layout="NHWC",
            grad=IMAGE[::-1],
            views={"weight": "stepped"},
        ),
        "bad_label_gives_nan": bad_label(-100),
    },
    "paddle": {
        "half_in_float32": conforms("conv2d", row(1, 2), row(3), dtype="float16"),
        "hswish_without_overflow": HUGE,
        "padding_spelled_out": conforms("conv2d", row(1, 2, 3), row(1, 9, 5), dilation=2, **SAME),
        "pad_by_index": WIDE_PAD,
        "pool_by_index": conforms("max_pool2d", row(5, np.nan, 1), kernel=(1, 3)),
        "window_sums_by_index": conforms(
            "avg_pool2d", row(1, 2, 4), kernel=(1, 3), dtype="float64"
        ),
        "batch_norm_centres_first": conforms("batch_norm", *STATISTICS, training=True),
        "batch_norm_composed": conforms(
            "batch_norm", IMAGE, [1, 2, 3], [0] * 3, training=True, eps=1e-3, dtype="float64"
        ),
        "relu_keeps_nan": conforms("relu", [np.nan, 1]),
        "elu_by_expm1": conforms("elu", [-1e-8]),
        "softmax_unclipped": conforms("softmax", [0, -80]),
        "cross_entropy_unclipped": conforms("cross_entropy", [[0, -100]], np.array([1])),
        "mean_in_float64": gives(
            100.1, 1e-3, "global_avg_pool2d", np.full((1, 1, 512, 512), 100.1, "f"), layout="NCHW"
        ),
    },
    "jax": {
        "sums_in_float32": conforms(
            "pad",
            np.ones((2, 2)),
            widths=((0, 8), (0, 10)),
            mode="edge",
            grad=IMAGE.reshape(10, 12),
            dtype="bfloat16",
        ),
        "conv_group_by_group": conforms(
            "conv2d", [[[[np.nan]], [[1]]]], [[[[1]]], [[[2]]]], groups=2, dtype="float64"
        ),
        "pad_by_index": conforms("pad", 1.0, widths=(), mode="wrap"),
        "pool_by_index": DILATED,
        "two_pass_variance": conforms("batch_norm", [[10000], [10001]], training=True),
        "bad_label_gives_nan": bad_label(-1),
    },
}


# The framework itself raises on these calls. On the others, its result is wrong.
REFUSED = {
    "torch": {
        "conv_pads_first",
        "pad_by_index",
        "pad_value_overflows",
        "pool_takes_any_padding",
        "average_pads_first",
    },
    "paddle": {"half_in_float32", "pad_by_index"},
    "jax": {"pad_by_index", "pool_by_index"},
}
