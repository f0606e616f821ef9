"""What a user's file would declare, and backends for it. Importing it adds these ops."""

import numpy as np

import opspec


@opspec.declare(x="n 2*w", bias="w", keep="n w: bool", cap=(2.5,))
def capped_glu(x, bias, keep, *, cap=6.0):
    first, gate = np.split(x, 2, axis=-1)
    return np.where(keep, np.minimum(first + bias, cap) * opspec.sigmoid(gate), 0)


@opspec.declare(x="n classes", labels="n: classes")
def picked_loss(x, labels, *, negated=True):
    picked = np.take_along_axis(opspec.log_softmax(x), labels[:, None], 1)[:, 0]
    return -picked if negated else picked


class Right(opspec.Backend):
    name, dtypes = "right", ("float32",)

    def capped_glu(self, x, bias, keep, *, cap):
        first, gate = np.split(x, 2, axis=-1)
        with np.errstate(all="ignore"):
            return np.where(keep, np.minimum(first + bias, cap) * opspec.sigmoid(gate), 0)


class Wrong(Right):
    name = "wrong"

    def capped_glu(self, x, bias, keep, *, cap):
        """What follows the last whole vector of 8 gets no bias."""
        width = len(bias)
        covered = np.arange(width) < (width // 8 * 8 or width)
        return super().capped_glu(x, np.where(covered, bias, 0), keep, cap=cap)
