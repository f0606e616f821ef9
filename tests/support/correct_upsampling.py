"""Other right ways to compute conv_transpose2d and resize, and convolution by transforms."""

import numpy as np

from support.correct import Winograd
from support.plain import Plain
from support.stepwise import Stepwise


class Differences(Plain):
    """`a + t (b - a)`, with places in float64."""

    differs_in = ("resize",)

    def sampled_at(self, kind, *line):
        return super().sampled_at(np.float64, *line).astype(kind)

    def between(self, a, b, weight_of_a, weight_of_b):
        return a + weight_of_b * (b - a)


class StepwiseResize(Stepwise):
    differs_in = ("resize",)


def _is_plain(y, attrs):
    steps = attrs["stride"], attrs["dilation"], attrs["groups"], attrs["layout"]
    return y.size and steps == ((1, 1), (1, 1), 1, "NCHW")


class Fourier(Plain):
    """A product of float32 spectra where that applies, and says so."""

    differs_in = ("conv2d",)
    dtypes = ("float32",)
    accuracy = ("fft",)

    def conv2d(self, x, weight, bias, **attrs):
        y = super().conv2d(x, weight, bias, **attrs)
        if not _is_plain(y, attrs):
            return y
        padded = np.pad(x, [(0, 0), (0, 0), *attrs["padding"]])
        size = padded.shape[2:]
        if padded[0].size * len(weight) > 1 << 22:
            return y
        with np.errstate(all="ignore"):
            spectra = np.fft.rfft2(padded), np.fft.rfft2(weight, size).conj()
            out = np.fft.irfft2(np.einsum("nchw,ochw->nohw", *spectra), size)
            out = out[:, :, : y.shape[2], : y.shape[3]]
            return out if bias is None else out + bias[:, None, None]


class LargeTiles(Winograd):
    """F(4x4, 3x3)."""

    accuracy = ("winograd-large",)
    B = np.array(
        [
            *([4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0]),
            *([0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1]),
        ],
        np.float32,
    )
    G = np.float32([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
    A = np.float32(
        [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
    )


CORRECT = (Differences, StepwiseResize, Fourier, LargeTiles)
