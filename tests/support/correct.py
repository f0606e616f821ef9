"""Backends that are right, and each round in another way. None may ever fail a case."""

import numpy as np

from support.plain import Plain, storing
from support.stepwise import Stepwise, StepwiseAutodiff, StepwiseReciprocals

SUMMING = (
    "conv2d",
    "linear",
    "batch_norm",
    "inplace_abn",
    "softmax",
    "cross_entropy",
    "global_avg_pool2d",
    *("matmul", "attention", "conv_transpose2d", "log_softmax"),
    *("layer_norm", "rms_norm", "group_norm"),
)
NORMS = ("batch_norm", "inplace_abn")


class Sequential(Plain):
    """Adds one term after another, the least accurate order."""

    differs_in = SUMMING

    def total(self, x, axis):
        if x.shape[axis] == 0:
            return x.sum(axis, keepdims=True)
        return np.cumsum(x, axis).take([-1], axis)

    def product(self, a, b):
        if a.size * b.shape[-1] > 2e6:
            return np.einsum("...ij,...jk->...ik", a, b, optimize=False)
        return self.total(a[..., None] * b[..., None, :, :], -2)[..., 0, :]


class Reversed(Sequential):
    def total(self, x, axis):
        return super().total(np.flip(x, axis), axis)


class Reciprocals(Plain):
    """Multiplies by rounded reciprocals, and takes softmax through its logarithm."""

    differs_in = ("hswish", "softmax", "cross_entropy", "global_avg_pool2d", *NORMS)

    def mean(self, x, axis):
        return self.total(x * (1 / max(x.shape[axis], 1)), axis)

    @storing
    def hswish(self, x):
        return x * np.clip(x * (1 / 6) + 0.5, 0, 1)

    @storing
    def hswish_grad(self, grad, x):
        """By the product rule, as autodiff has it."""
        inside = np.abs(x) < 3
        gate = np.where(inside, x * (1 / 6) + 0.5, x >= 3)
        return (grad * gate + np.where(inside, grad * (x * (1 / 6)), 0),)

    def probabilities(self, x, axis):
        shifted = self.shift(x, axis)
        return np.exp(shifted - np.log(self.total(np.exp(shifted), axis)))

    def blend(self, old, new, momentum):
        return (
            old + momentum * (new - old)
            if np.isfinite(old).all()
            else super().blend(old, new, momentum)
        )


class Folded(Plain):
    """Batch norm as `x * a + b`."""

    differs_in = NORMS

    def affine(self, rows, mean, gain, scale, bias):
        return rows * (gain * scale) + (bias - mean * (gain * scale))


class Welford(Plain):
    """Statistics merged block by block."""

    differs_in = NORMS

    def moments(self, rows):
        mean, squares, seen = 0, 0, 0
        for block in np.array_split(rows, min(rows.shape[1], 12), axis=1):
            centre, spread = super().moments(block)
            delta, size = centre - mean, block.shape[1]
            mean = mean + delta * (size / (seen + size))
            squares = squares + spread * size + delta * (delta * (seen * size / (seen + size)))
            seen += size
        return mean, squares / seen


class Inverting(Plain):
    """inplace_abn's backward pass from the stored output alone."""

    differs_in = ("inplace_abn",)

    def saturation_floor(self, ratio):
        return np.maximum(ratio, -1 + np.finfo(ratio.dtype).eps)

    def abn_recover(self, z, unit, scale, bias, activation, parameter):
        y = self.activate(z, activation, parameter).astype(self.stored).astype(z.dtype)
        slope, z = 1, y
        if activation == "leaky_relu":
            slope, z = (
                np.where(y >= 0, 1, np.full_like(y, parameter)),
                np.where(y >= 0, y, y / parameter),
            )
        elif activation == "elu":
            slope = np.where(y >= 0, 1, y + parameter)
            z = np.where(y >= 0, y, np.log1p(self.saturation_floor(y / parameter)))
        return slope, (z - bias) / scale


class HalfStorage(Plain):
    """Keeps intermediates in the input's type, and flushes subnormal results."""

    differs_in = ("hswish", "softmax", "cross_entropy", "sigmoid", *NORMS)

    def rounded(self, x):
        return np.asarray(x).astype(self.stored).astype(x.dtype)

    def store(self, x, dtype):
        tiny = 2.0**-14 if dtype == np.float16 else np.finfo(np.asarray(x).dtype).tiny
        return super().store(np.where(np.abs(x) < tiny, 0, x), dtype)

    @storing
    def hswish(self, x):
        return x * self.rounded(np.clip(self.rounded(x + 3), 0, 6) / 6)

    def probabilities(self, x, axis):
        return self.rounded(super().probabilities(x, axis))

    def affine(self, rows, mean, gain, scale, bias):
        unit = (rows - self.rounded(mean)) * gain
        return np.where(np.abs(unit) < 6e4, self.rounded(unit), unit) * scale + bias


class FlushedCompare(Plain):
    """Compares subnormals as zeros but moves them unchanged, as XLA does on x86."""

    differs_in = ("max_pool2d",)

    def beats(self, value, best):
        tiny = np.finfo(value.dtype).tiny
        return super().beats(*(np.where(np.abs(x) < tiny, 0, x) for x in (value, best)))


class Tf32(Plain):
    """Truncates float32 operands to ten fraction bits, and says so."""

    differs_in = ("conv2d", "linear", "matmul", "attention", "conv_transpose2d")
    dtypes = ("float32",)
    accuracy = ("tf32",)

    def product(self, a, b):
        a, b = ((np.array(x).view(np.uint32) & 0xFFFFE000).view(np.float32) for x in (a, b))
        return a @ b


class Winograd(Plain):
    """F(2x2, 3x3) where it applies, and says so."""

    differs_in = ("conv2d",)
    dtypes = ("float32",)
    accuracy = ("winograd",)
    B = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]], np.float32)
    G = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)
    A = np.array([[1, 1, 1, 0], [0, 1, -1, -1]], np.float32)

    def conv2d(self, x, weight, bias, **attrs):
        y = super().conv2d(x, weight, bias, **attrs)
        plain = (attrs["stride"], attrs["dilation"], attrs["groups"]) == ((1, 1), (1, 1), 1)
        if not plain or weight.shape[2:] != (3, 3) or attrs["layout"] != "NCHW" or not y.size:
            return y
        step, tile = self.A.shape
        padded = np.pad(x, [(0, 0), (0, 0), *((b, a + step - 1) for b, a in attrs["padding"])])
        tiles = np.lib.stride_tricks.sliding_window_view(padded, (tile, tile), (2, 3))
        tiles = tiles[:, :, ::step, ::step]
        with np.errstate(all="ignore"):
            mixed = np.einsum(
                "nchwij,ocij->nohwij", self.B @ tiles @ self.B.T, self.G @ weight @ self.G.T
            )
            out = (self.A @ mixed @ self.A.T).swapaxes(3, 4)
            out = out.reshape(*y.shape[:2], step * out.shape[2], -1)
            out = out[:, :, : y.shape[2], : y.shape[3]]
            return out if bias is None else out + bias[:, None, None]


CORRECT = (
    Plain,
    Sequential,
    Reversed,
    Reciprocals,
    Folded,
    Welford,
    Inverting,
    HalfStorage,
    Stepwise,
    StepwiseReciprocals,
    StepwiseAutodiff,
    FlushedCompare,
    Tf32,
    Winograd,
)
