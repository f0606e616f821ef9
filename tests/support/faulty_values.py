"""Faults that only some values show: NaN, ties, kinks, and very large or small numbers."""

import numpy as np

from support.plain import Plain
from support.planting import FAULTS, around, fault, named, with_tensor

fault("pool-drops-nan", "max_pool2d", "nan-dropped", beats=lambda self, value, best: value > best)
fault("pool-pads-with-zero", "max_pool2d", "zero-padding-wins", padding_value=0)
fault("pool-starts-at-zero", "max_pool2d", "max-from-zero", lowest=0)
fault(
    "pool-starts-at-flt-max",
    "max_pool2d",
    "max-from-lowest",
    lowest=np.finfo(np.float32).min,
    dtypes=("float32",),
)
fault(
    "pool-last-tie",
    "max_pool2d",
    "ties-last",
    beats=lambda self, value, best: (value >= best) & (value > -np.inf) | np.isnan(value),
)
fault(
    "pool-gradient-overwrites",
    "max_pool2d",
    route=lambda self, size, index, grad: (t := np.zeros(size + 1, grad.dtype), t.put(index, grad))[
        0
    ][:-1],
)
around(
    "relu-drops-nan",
    "relu",
    lambda run, x: np.where(np.isnan(x), np.zeros_like(x), run(x)),
    "nan-dropped",
)
around(
    "hswish-tail-drops-nan",
    "hswish",
    lambda run, x: np.where(
        np.isnan(x) & (np.arange(x.size).reshape(x.shape) >= max(x.size // 64 * 64, 64)),
        np.zeros_like(x),
        run(x),
    ),
    "nan-dropped",
)
with_tensor(
    "conv-skips-nan-weight",
    "conv2d",
    1,
    lambda w: np.where(np.isnan(w), np.zeros_like(w), w),
    "nan-dropped",
)
around(
    "relu-slope-1-at-0",
    "relu_grad",
    lambda run, g, x: (np.where(x >= 0, g, np.zeros_like(g)),),
    "kink-slope",
)
fault(
    "hswish-kink-slopes",
    "hswish",
    "kink-slope",
    hswish_slope=lambda self, x: np.where(x < -3, 0, np.where(x > 3, 1, x / 3 + 0.5)),
)


fault(
    "hswish-overflows",
    "hswish",
    "early-overflow",
    hswish=named("hswish", lambda self, x: x * np.clip(x + 3, 0, 6) / 6),
)
fault(
    "hswish-short-constant",
    "hswish",
    hswish=named("hswish", lambda self, x: x * (np.clip(x + 3, 0, 6) * 0.16666)),
)
fault(
    "elu-without-expm1",
    "elu",
    "no-expm1",
    elu=named("elu", lambda self, x, alpha: np.where(x > 0, x, alpha * (np.exp(x) - 1))),
)
fault(
    "sigmoid-overflows",
    "sigmoid",
    sigmoid=named("sigmoid", lambda self, x: np.exp(x) / (1 + np.exp(x))),
)
fault("softmax-unshifted", "softmax", "softmax-unshifted", shift=lambda self, x, axis: x)
fault(
    "softmax-clips",
    "softmax",
    "softmax-clipped",
    shift=lambda self, x, axis: np.maximum(Plain.shift(self, x, axis), -64),
)
fault(
    "loss-cancels",
    "cross_entropy",
    "softmax-unshifted",
    losses=lambda self, x, labels: (
        np.log(np.exp(self.shift(x, 1)).sum(1)) + x.max(1) - x[np.arange(len(x)), labels]
    ),
)
around(
    "loss-gradient-ignores-incoming",
    "cross_entropy_grad",
    lambda run, g, *t: run(np.ones_like(g), *t),
    "constant-factor",
)

FAULTS["sigmoid-overflows"].also = ("early-overflow",)
FAULTS["hswish-short-constant"].also = ("constant-factor",)
