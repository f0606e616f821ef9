"""Faults that come close to a named cause and are not it. The right name for each is none."""

import numpy as np

from support.plain import Plain
from support.planting import FAULTS, around, fault, named, with_attrs, with_result


def off_by_ulps(y, ulps):
    return (
        y * (1 + ulps * np.finfo(np.float32).eps * np.cos(np.arange(y.size)).reshape(y.shape))
    ).astype(y.dtype)


def middle_tie(self, values, numbers, nowhere):
    best, index = Plain.first_best(self, values, numbers, nowhere)
    wins = (values == best) & (numbers != nowhere)
    middle = (wins & (wins.cumsum(0) == wins.sum(0) // 2 + 1)).argmax(0)
    return best, np.where(wins.any(0), np.take_along_axis(numbers, middle[None], 0)[0], index)


def with_bits(kept):
    def product(self, a, b):
        mask = np.uint32(0xFFFFFFFF << 23 - kept & 0xFFFFFFFF)
        a, b = ((np.array(x).view(np.uint32) & mask).view(np.float32) for x in (a, b))
        return a @ b

    return product


def overflowing_gradient(run, grad, x, *others, **attrs):
    dx, *rest = run(grad, x, *others, **attrs)
    return (dx * dx.dtype.type(1024) / dx.dtype.type(1024), *rest)


FLOAT32 = {"dtypes": ("float32",)}
fault(
    "variance-over-n-plus-1", "batch_norm", stored_variance=lambda self, v, n, _: v * (n / (n + 1))
)
fault("eps-0.0011", "batch_norm", inverse_std=lambda self, v, eps: 1 / np.sqrt(v + 1.1e-3))
fault("eps-twice", "batch_norm", inverse_std=lambda self, v, eps: 1 / np.sqrt(v + 2 * eps))
fault(
    "momentum-squared",
    "batch_norm",
    blend=lambda self, old, new, m: Plain.blend(self, old, new, m * m),
)
around("float16-gradient-overflows", "batch_norm_grad", overflowing_gradient)
FAULTS["float16-gradient-overflows"].backend.dtypes = ("float16",)
FAULTS["float16-gradient-overflows"].also = ("early-overflow",)
fault(
    "softmax-clips-at-60",
    "softmax",
    shift=lambda self, x, axis: np.maximum(Plain.shift(self, x, axis), -60),
)
fault(
    "softmax-slightly-warm",
    "softmax",
    shift=lambda self, x, axis: Plain.shift(self, x, axis) * 0.999,
)
with_result(
    "elu-some-ulps-off",
    "elu",
    lambda y: off_by_ulps(y, 2),
    when=lambda x, **a: x.dtype == np.float32,
)
fault(
    "elu-taylor",
    "elu",
    elu=named(
        "elu",
        lambda self, x, alpha: np.where(x > 0, x, alpha * np.where(x > -0.01, x, np.expm1(x))),
    ),
)
fault("pool-middle-tie", "max_pool2d", first_best=middle_tie)
fault("pool-starts-at-minus-1", "max_pool2d", lowest=-1)
fault("pool-pads-with-minus-1", "max_pool2d", padding_value=-1)
around("relu-slope-2-at-0", "relu_grad", lambda run, g, x: (np.where(x == 0, g + g, run(g, x)[0]),))
around("relu-nan-gives-7", "relu", lambda run, x: np.where(np.isnan(x), x.dtype.type(7), run(x)))
fault("linear-keeps-12-bits", "linear", product=with_bits(12), **FLOAT32)
fault("linear-keeps-7-bits", "linear", product=with_bits(7), **FLOAT32)
with_result(
    "float64-noise", "sigmoid", lambda y: off_by_ulps(y, 0.5), when=lambda x: x.dtype == np.float64
)
with_result("mean-scaled-by-row", "global_avg_pool2d", lambda y: off_by_ulps(y, 3e5))
with_attrs("leaky-slope-halved", "leaky_relu", lambda slope: {"slope": slope / 2})
around(
    "linear-halves-bias",
    "linear",
    lambda run, x, w, b: run(x, w, b if b is None else b / b.dtype.type(2)),
)
