"""Faults of layer_norm, rms_norm, group_norm and log_softmax."""

import numpy as np

from support.plain import Plain
from support.planting import fault, named, only_in_half_types, with_attrs, with_tensor


def one_pass(self, rows):
    mean = self.mean(rows, 1)
    return mean, np.maximum(self.mean(rows * rows, 1) - mean**2, 0)


def unbiased(self, rows):
    mean, variance = Plain.moments(self, rows)
    return mean, variance * (rows.shape[1] / max(rows.shape[1] - 1, 1))


def outside_root(self, variance, eps):
    return 1 / (np.sqrt(variance) + eps)


def in_half_type(threads):
    """Each thread adds its rows in the stored type."""

    def over_rows(self, terms):
        total, share = np.zeros_like(terms[:1].sum(0, keepdims=True)), -(-len(terms) // threads)
        for start in range(0, len(terms), max(share, 1)):
            own = np.zeros_like(total)
            for row in terms[start : start + share]:
                own = (own + row).astype(self.stored).astype(terms.dtype)
            total = total + own
        return total

    return over_rows


def without_the_tail(self, rows):
    return Plain.moments(self, rows[:, : rows.shape[1] // 64 * 64 or None])


def interleaved(self, x, groups):
    split = x.reshape(len(x), x.shape[1] // groups, groups, *x.shape[2:]).swapaxes(1, 2)
    return Plain.into_groups(self, split, groups)


def from_interleaved(self, rows, shape, groups):
    split = rows.reshape(shape[0], groups, shape[1] // groups, *shape[2:])
    return split.swapaxes(1, 2).reshape(shape)


def clipped(self, x, axis):
    return np.maximum(Plain.shift(self, x, axis), -64)


def blockwise(self, x, axis):
    """The running sum is rescaled by `exp(-inf + inf)` after a first block of -inf."""
    peak, total = -np.inf, 0
    for block in np.split(x, range(1024, x.shape[axis], 1024), axis):
        higher = np.maximum(peak, block.max(axis, keepdims=True, initial=-np.inf))
        total = total * np.exp(peak - higher) + self.total(np.exp(block - higher), axis)
        peak = higher
    return x - peak - np.log(total)


def from_output(self, grad, x, weight, bias, axis, eps):
    """The backward pass of a kernel that keeps `y` and not `x`."""
    unit, gain = self.standardise(self.as_rows(x, axis), eps, True)
    scale, shift = 1 if weight is None else weight.ravel(), 0 if bias is None else bias.ravel()
    y = (unit.astype(float) * scale + shift).astype(self.stored).astype(x.dtype)
    unit, rows = (y - shift) / np.where(scale == 0, 1, scale), self.as_rows(grad, axis)
    dx = self.through_statistics(rows * scale, unit, True) * gain
    sums = (self.over_rows(terms).reshape(x.shape[axis:]) for terms in (rows * unit, rows))
    return dx.reshape(x.shape), *sums


fault(
    "rms-norm-eps-as-floor",
    "rms_norm",
    "eps-as-floor",
    inverse_std=lambda self, variance, eps: 1 / np.sqrt(np.maximum(variance, eps)),
)
fault(
    "layer-norm-from-output",
    "layer_norm",
    "normalised-from-output",
    layer_norm_grad=named("layer_norm_grad", from_output),
)
fault("log-softmax-first-block-masked", "log_softmax", log_probabilities=blockwise)
fault(
    "log-softmax-max-from-zero",
    "log_softmax",
    "max-from-zero",
    shift=lambda self, x, axis: x - x.max(axis, keepdims=True, initial=0),
)
fault("layer-norm-one-pass", "layer_norm", "one-pass-variance", moments=one_pass)
fault("group-norm-one-pass", "group_norm", "one-pass-variance", moments=one_pass)
fault("layer-norm-unbiased", "layer_norm", "normalises-unbiased", moments=unbiased)
fault("layer-norm-eps-outside", "layer_norm", "eps-outside-root", inverse_std=outside_root)
fault("rms-norm-eps-outside", "rms_norm", "eps-outside-root", inverse_std=outside_root)
with_attrs("layer-norm-eps-fixed", "layer_norm", lambda **_: {"eps": 1e-5}, "eps-ignored")
with_attrs("rms-norm-other-eps", "rms_norm", lambda **_: {"eps": 1e-5}, "eps-1e-5")
fault("layer-norm-half-sums", "layer_norm", "narrow-sums", over_rows=in_half_type(1))
fault("layer-norm-half-sums-3-threads", "layer_norm", "narrow-sums", over_rows=in_half_type(3))
fault("layer-norm-tail-dropped", "layer_norm", moments=without_the_tail)
fault(
    "layer-norm-statistics-detached",
    "layer_norm",
    "statistics-detached",
    through_statistics=lambda self, dz, unit, centres: dz,
)
fault(
    "layer-norm-gradient-keeps-mean",
    "layer_norm",
    through_statistics=lambda self, dz, unit, _: Plain.through_statistics(self, dz, unit, False),
)
with_tensor("layer-norm-gradient-unweighted", "layer_norm_grad", 2, np.ones_like, "weight-ignored")
fault(
    "rms-norm-centres",
    "rms_norm",
    "mean-subtracted",
    standardise=lambda self, rows, eps, _: Plain.standardise(self, rows, eps, True),
)
fault(
    "rms-norm-one-plus-weight",
    "rms_norm",
    "weight-plus-one",
    weighted=lambda self, unit, weight, bias: unit if weight is None else unit * (1 + weight),
)
fault(
    "rms-norm-half-squares",
    "rms_norm",
    "squares-overflow",
    mean_square=lambda self, rows: self.mean((rows * rows).astype(self.stored) * rows**0, 1),
)
fault(
    "group-norm-interleaved",
    "group_norm",
    "groups-interleaved",
    into_groups=interleaved,
    out_of_groups=from_interleaved,
)
with_attrs("group-norm-one-group", "group_norm_grad", lambda **_: {"groups": 1})
fault("log-softmax-clipped", "log_softmax", "softmax-clipped", shift=clipped)
fault(
    "log-softmax-of-softmax",
    "log_softmax",
    "log-of-softmax",
    log_probabilities=lambda self, x, axis: np.log(self.probabilities(x, axis)),
)
fault("log-softmax-unshifted", "log_softmax", "softmax-unshifted", shift=lambda self, x, axis: x)
fault(
    "log-softmax-gradient-of-one-label",
    "log_softmax",
    log_softmax_grad=named(
        "log_softmax_grad", lambda self, grad, x, axis: (grad - self.probabilities(x, axis),)
    ),
)
only_in_half_types(
    "layer-norm-half-sums", "layer-norm-half-sums-3-threads", "rms-norm-half-squares"
)
