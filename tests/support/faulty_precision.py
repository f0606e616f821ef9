"""Faults of arithmetic that is narrower or coarser than the backend declares."""

import numpy as np

from opspec.spec.dtypes import HALVES
from support.correct import Tf32, Winograd
from support.planting import FAULTS, fault, with_result


def half_total(self, x, axis):
    if self.stored.name not in HALVES or x.shape[axis] == 0:
        return x.sum(axis, keepdims=True)
    return (
        np.cumsum(x.astype(self.stored), axis, dtype=self.stored).take([-1], axis).astype(x.dtype)
    )


fault("undeclared-tf32", "conv2d", "tf32", Tf32, accuracy=())
fault("undeclared-winograd", "conv2d", None, Winograd, accuracy=())
fault("half-mean", "global_avg_pool2d", total=half_total)
fault("half-norm-sums", "batch_norm", total=half_total)
fault("half-bias-gradient", "conv2d", total=half_total)
fault(
    "half-matmul",
    "linear",
    "narrow-sums",
    product=lambda self, a, b: (
        half_total(self, a[..., None] * b, 1)[:, 0] if a.size * b.shape[1] < 1e6 else a @ b
    ),
)
fault(
    "float64-through-float32",
    "sigmoid",
    "through-float32",
    read=lambda self, x: x.astype(np.float32),
)
fault(
    "bfloat16-truncates",
    "add",
    "truncated-store",
    store=lambda self, x, dtype: (
        (np.array(x).view(np.uint32) & 0xFFFF0000).view(np.float32).astype(dtype)
    ),
    dtypes=("bfloat16",),
)
with_result("gradient-in-float32", "linear_grad", lambda d: d.astype(np.float32), slot=2)
with_result(
    "gradient-off-by-a-percent",
    "conv2d_grad",
    lambda d: d * d.dtype.type(1.01),
    "constant-factor",
    slot=1,
)

FAULTS["half-mean"].also = ("narrow-sums",)
FAULTS["half-norm-sums"].also = ("narrow-sums",)
FAULTS["half-bias-gradient"].also = ("narrow-sums",)
