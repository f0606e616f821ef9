"""Other right ways to compute layer_norm, rms_norm, group_norm and log_softmax."""

import numpy as np

from support.correct import Welford
from support.plain import Plain, storing
from support.stepwise import Stepwise

NORMS = ("layer_norm", "rms_norm", "group_norm")


class FoldedRows(Welford):
    """Merged statistics, and `x * a + b`."""

    differs_in = ("layer_norm", "group_norm")

    def unit(self, rows, mean, gain):
        return rows * gain - mean * gain


class StoredBetween(Plain):
    """Rounds the standardised value before the weight, as Llama's own layer does.

    The gradient of log_softmax starts from its stored result.
    """

    differs_in = (*NORMS, "log_softmax")

    def rounded(self, x):
        return x.astype(self.stored).astype(x.dtype)

    def unit(self, rows, mean, gain):
        return self.rounded(super().unit(rows, mean, gain))

    @storing
    def log_softmax_grad(self, grad, x, axis):
        y = self.log_probabilities(x, axis)
        stored = np.where(np.abs(y) < 6e4, self.rounded(y), y)
        return (grad - np.exp(stored) * self.total(grad, axis),)


class StepwiseNorms(Stepwise):
    differs_in = (*NORMS, "log_softmax")


CORRECT = (FoldedRows, StoredBetween, StepwiseNorms)
