"""Faults in how a call reads strides, offsets and layouts."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from support.planting import FAULTS, around, is_nhwc, with_result, with_tensor


def dense(x):
    """Reads a view's memory in order, as a kernel that ignores strides would."""
    if x.base is None or x.size == 0 or min(x.strides, default=1) <= 0:
        return x
    return as_strided(x, (x.size,), (x.itemsize,)).reshape(x.shape)


def without_offset(x):
    return (
        x.base.ravel("K")[: x.size].reshape(x.shape)
        if x.base is not None and x.flags.c_contiguous
        else x
    )


STRIDES = "strides-ignored"
with_tensor("conv-weight-strides", "conv2d", 1, dense, STRIDES)
with_tensor("conv-grad-strides", "conv2d_grad", 0, dense, STRIDES)
with_tensor("conv-bias-strides", "conv2d", 2, dense, STRIDES)
with_tensor(
    "pointwise-offset",
    "conv2d",
    1,
    without_offset,
    "offset-ignored",
    lambda x, w, b, **a: w.shape[2:] == (1, 1),
)
with_tensor("linear-weight-strides", "linear", 1, dense, STRIDES)
with_tensor("relu-grad-strides", "relu_grad", 1, dense, STRIDES)
with_tensor("norm-grad-channels-last", "batch_norm_grad", 0, dense, STRIDES)
with_tensor("running-var-strides", "batch_norm", 4, dense, STRIDES)
with_tensor("pool-grad-strides", "max_pool2d_grad", 0, dense, STRIDES)
with_tensor(
    "labels-strides", "cross_entropy", 1, lambda x: dense(x) % 2 if x.strides > (x.itemsize,) else x
)
with_tensor("add-broadcast", "add", 1, lambda x: x * 0 if 0 in x.strides and x.size else x)
with_tensor(
    "pad-negative-strides", "pad", 0, lambda x: np.flip(x) if min(x.strides, default=0) < 0 else x
)
with_result("nhwc-weight-gradient", "batch_norm_grad", lambda d: d[::-1], slot=1, when=is_nhwc)
around("reshape-memory-order", "reshape", lambda run, x, shape: x.ravel("K").reshape(shape).copy())

with_tensor(
    "average-grad-channels-last",
    "avg_pool2d_grad",
    0,
    dense,
    STRIDES,
    lambda *t, padding, **a: padding != ((0, 0), (0, 0)),
)

FAULTS["reshape-memory-order"].also = ("strides-ignored",)
