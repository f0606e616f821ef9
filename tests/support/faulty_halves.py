"""Half-precision faults that stay within each element's bound, or nearly so."""

import numpy as np

from opspec.ops import OPS
from opspec.spec.dtypes import HALVES
from support.plain import Plain, storing
from support.planting import FAULTS, fault
from support.stepwise import Stepwise, StepwiseAutodiff, StepwiseReciprocals

ROUNDING_OPS = (*Stepwise.differs_in, "add", "pad", "max_pool2d")


def half_fault(name, op, cause=None, base=Plain, dtype="bfloat16", **members):
    fault(name, op, cause, base, stratum="rounding", dtypes=(dtype,), **members)


def truncate(x, dtype):
    x = np.asarray(x)
    nearest = x.astype(dtype)
    if nearest.dtype.name not in HALVES:
        return nearest
    above = np.abs(nearest.astype(x.dtype)) > np.abs(x)
    return np.asarray(nearest.view(np.uint16) - above, np.uint16).view(dtype)


def scaled(base, method, slot, factor):
    """`method`, with one of its results multiplied by `factor`."""

    def run(self, *tensors, **attrs):
        result = getattr(base, method)(self, *tensors, **attrs)
        parts = list(result) if isinstance(result, tuple) else [result]
        if (part := parts[slot]) is not None:
            with np.errstate(all="ignore"):
                parts[slot] = np.asarray(part.astype(np.float32) * factor).astype(part.dtype)
        return tuple(parts) if isinstance(result, tuple) else parts[0]

    return {method: run}


def coarse_exp(x, shift=0.0):
    """A straight line between powers of two, as the integer trick gives. It is up to 6% off."""
    power = np.clip(x / np.log(2) - shift, -200, 120)
    return (1 + power % 1) * np.exp2(np.floor(power))


class CoarseExp(Plain):
    shift_of_line = 0.0

    def exp(self, x):
        return coarse_exp(x, self.shift_of_line)

    def probabilities(self, x, axis):
        terms = self.exp(self.shift(x, axis))
        return terms / self.total(terms, axis)

    def losses(self, x, labels):
        shifted = self.shift(x, 1)
        return np.log(self.exp(shifted).sum(1)) - shifted[np.arange(len(x)), labels]

    @storing
    def sigmoid(self, x):
        return 1 / (1 + self.exp(-x))

    @storing
    def elu(self, x, alpha):
        return np.where(x > 0, x, alpha * (self.exp(x) - 1))


def jittered(self, x, dtype):
    """Noise with no bias, as from operands that passed through an 8-bit type."""
    noise = np.random.default_rng(0).uniform(-0.04, 0.04, np.shape(x))
    return np.asarray(x * (1 + noise)).astype(dtype)


class Truncating(Plain):
    def store(self, x, dtype):
        return truncate(x, dtype)


for op, dtype in (
    ("hswish", "bfloat16"),
    ("sigmoid", "float16"),
    ("leaky_relu", "bfloat16"),
    ("softmax", "float16"),
    ("batch_norm", "bfloat16"),
    ("global_avg_pool2d", "float16"),
):
    half_fault(f"{op}-{dtype}-truncates", op, "truncated-store", Truncating, dtype)
for op in ("softmax", "sigmoid", "elu"):
    half_fault(f"{op}-coarse-exp", op, "coarse-exp", CoarseExp)
# One number in bfloat16 cannot tell a coarse exp from a constant factor.
half_fault("loss-coarse-exp", "cross_entropy", None, CoarseExp)
FAULTS["loss-coarse-exp"].also = ("coarse-exp",)
half_fault("softmax-centred-coarse-exp", "softmax", "coarse-exp", CoarseExp, shift_of_line=0.0436)
for name, base, method, slot, factor in (
    ("softmax-3%-large", Plain, "softmax", 0, 1.03),
    ("softmax-gradient-3%-small", StepwiseAutodiff, "softmax_grad", 0, 0.97),
    ("loss-3%-large", Stepwise, "cross_entropy", 0, 1.03),
    ("norm-3%-small", StepwiseReciprocals, "batch_norm", 0, 0.97),
    ("norm-weight-gradient-3%-large", Plain, "batch_norm_grad", 1, 1.03),
    ("abn-gradient-3%-large", StepwiseAutodiff, "inplace_abn_grad", 0, 1.03),
):
    op = OPS[method.removesuffix("_grad")].name
    half_fault(name, op, None, base, **scaled(base, method, slot, factor))
    FAULTS[name].also = ("constant-factor",)
for op in ("softmax", "batch_norm"):
    half_fault(f"{op}-noisy", op, store=jittered)
half_fault("declares-rounds-once", "hswish", None, Stepwise, accuracy=("rounds-once",))
