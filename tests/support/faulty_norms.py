"""Faults in the formulas of batch norm and in-place ABN."""

import numpy as np

from support.correct import Inverting
from support.plain import Plain
from support.planting import FAULTS, fault, with_attrs, with_result

fault(
    "one-pass-variance",
    "batch_norm",
    "one-pass-variance",
    moments=lambda self, r: (
        self.mean(r, 1),
        np.maximum(self.mean(r * r, 1) - self.mean(r, 1) ** 2, 0),
    ),
)
fault(
    "biased-running-variance",
    "batch_norm",
    "biased-variance",
    stored_variance=lambda self, variance, *_: variance,
)
fault(
    "abn-biased-running-variance",
    "inplace_abn",
    "biased-variance",
    stored_variance=lambda self, variance, *_: variance,
)
fault(
    "momentum-reversed",
    "batch_norm",
    "momentum-reversed",
    blend=lambda self, old, new, m: m * old + (1 - m) * new,
)
fault(
    "eps-outside-root",
    "batch_norm",
    "eps-outside-root",
    inverse_std=lambda self, variance, eps: 1 / (np.sqrt(variance) + eps),
)
fault(
    "eps-fixed",
    "batch_norm",
    "eps-ignored",
    inverse_std=lambda self, variance, eps: 1 / np.sqrt(variance + 1e-5),
)
fault(
    "statistics-detached",
    "batch_norm",
    "statistics-detached",
    norm_gradients=lambda self, dz, unit, gain, _: Plain.norm_gradients(
        self, dz, unit, gain, False
    ),
)
with_attrs("eval-backward-trains", "batch_norm_grad", lambda **a: {"training": True}, "other-mode")
with_result(
    "abn-eval-zero-gradients",
    "inplace_abn_grad",
    lambda d: d * 0,
    "all-zeros",
    1,
    lambda *t, training, **a: not training,
)
fault("abn-raw-weight", "inplace_abn", "raw-weight", abn_scale=lambda self, weight, eps: weight)
fault("abn-scale-lacks-eps", "inplace_abn", abn_scale=lambda self, weight, eps: np.abs(weight))
fault("abn-gradient-lacks-sign", "inplace_abn", "weight-sign-lost", abn_sign=lambda self, weight: 1)
fault("abn-zero-weight-stuck", "inplace_abn", abn_sign=lambda self, weight: np.sign(weight))
fault(
    "abn-elu-inverts-to-inf",
    "inplace_abn",
    None,
    Inverting,
    saturation_floor=lambda self, ratio: ratio,
)

FAULTS["abn-scale-lacks-eps"].also = ("scale-lacks-eps",)
