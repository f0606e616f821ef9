"""Faults that start at some size: narrow indices, vector tails and empty tensors."""

import numpy as np

from support.planting import FAULTS, fault, is_nhwc, raising, with_result, with_tensor, zeroed


def without_tail(width):
    def change(y):
        flat = y.ravel()
        flat[max(flat.size // width * width, width) :] = 0
        return flat.reshape(y.shape)

    return change


with_result(
    "linear-16-bit-rows", "linear", zeroed(np.s_[65536:]), when=lambda x, w, b: b is not None
)
with_result("conv-16-bit-channels", "conv2d", zeroed(np.s_[:, 65536:]))
with_result(
    "conv-15-bit-taps", "conv2d", lambda y: y * 0, when=lambda x, w, b, **a: w[0, 0].size > 1 << 15
)
with_result("norm-1024-channels", "batch_norm", zeroed(np.s_[1024:]), slot=1)
with_result("pool-16-bit-index", "max_pool2d_grad", zeroed(np.s_[:, :, 65536:]), slot=0)
with_result(
    "softmax-odd-width",
    "softmax",
    zeroed(np.s_[..., -1]),
    when=lambda x, axis: 512 < x.shape[-1] < 1024 and x.shape[-1] % 2 and len(x) > 1,
)
with_result("hswish-vector-tail", "hswish", without_tail(16))
with_result(
    "float16-vector-tail",
    "hswish_grad",
    without_tail(32),
    slot=0,
    when=lambda g, x: x.dtype == np.float16,
)
with_result("abn-nhwc-channel-tail", "inplace_abn", zeroed(np.s_[..., 32:]), slot=0, when=is_nhwc)
with_result(
    "conv-blocked-fast-path",
    "conv2d_grad",
    lambda d: d * 2,
    slot=1,
    when=lambda g, x, w, b, **a: w.shape[0] % 16 == w.shape[1] % 16 == 0,
)
with_tensor("labels-8-bit", "cross_entropy", 1, lambda labels: labels % 256)
fault(
    "mean-drops-tail",
    "global_avg_pool2d",
    total=lambda self, x, axis: x.take(
        range(x.shape[axis] // 256 * 256 or x.shape[axis]), axis
    ).sum(axis, keepdims=True),
)
with_result(
    "empty-batch-gradient",
    "conv2d_grad",
    lambda d: d + np.nan,
    slot=1,
    when=lambda g, x, *t, **a: not len(x),
)
raising("empty-batch-raises", "batch_norm", lambda x, *t, **a: len(x) == 0)
raising("rank-0-raises", "pad", lambda x, **a: x.ndim == 0)

FAULTS["conv-15-bit-taps"].also = ("all-zeros",)
FAULTS["conv-blocked-fast-path"].also = ("constant-factor",)
