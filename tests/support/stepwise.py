"""Correct half-precision kernels that round every step and every constant to the half type."""

import math

import numpy as np

from opspec.spec.dtypes import FORMATS, HALVES
from support.plain import Plain, storing


def to_half(values, half):
    """Rounded, as float32. What float16's range cannot hold is kept whole, as a kernel must."""
    values = np.asarray(values, np.float32)
    rounded = values.astype(half).astype(np.float32)
    if half != np.float16:
        return rounded
    size = np.abs(values)
    return np.where((size >= FORMATS["float16"].tiny) & (size < 65504), rounded, values)


class Rounding(np.ndarray):
    """A float32 array whose arithmetic rounds. A sum is held in float32, and rounded at its end."""

    half = None

    def __array_ufunc__(self, ufunc, method, *inputs, out=None, **options):
        plain = [
            to_half(x, self.half) if type(x) in (int, float) else np.asarray(x) for x in inputs
        ]
        result = getattr(ufunc, method)(*plain, **options)
        if result is not None and result.dtype.kind == "f":
            result = to_half(result, self.half).view(type(self))
        if out is not None:
            out[0][...] = result
            return out[0]
        return result

    def __array_function__(self, function, types, args, options):
        result = super().__array_function__(function, types, args, options)
        floating = type(result) is np.ndarray and result.dtype == np.float32
        return result.view(type(self)) if floating else result


_ROUNDING = {np.dtype(name): type(name, (Rounding,), {"half": np.dtype(name)}) for name in HALVES}


class Stepwise(Plain):
    """The textbook formulas."""

    dtypes = HALVES
    differs_in = (
        *("hswish", "leaky_relu", "elu", "sigmoid", "softmax", "cross_entropy", "linear"),
        *("conv2d", "avg_pool2d", "global_avg_pool2d", "batch_norm", "inplace_abn"),
    )

    def read(self, x):
        x = super().read(x)
        return x.view(_ROUNDING[self.stored]) if x is not None and x.dtype.kind == "f" else x

    def store(self, x, dtype):
        return super().store(np.asarray(x), dtype)

    def product(self, a, b):
        return np.asarray(a) @ np.asarray(b)

    def norm_gradients(self, dz, unit, gain, training):
        """The bias may be float32, and its gradient is rounded only as it is stored."""
        dx, dscale, _ = super().norm_gradients(dz, unit, gain, training)
        return dx, dscale, self.total(np.asarray(dz), 1)[:, 0]

    @storing
    def conv2d(self, x, weight, bias, layout, **attrs):
        y = Plain().conv2d(np.asarray(x), np.asarray(weight), None, layout=layout, **attrs)
        shape = (-1, 1, 1) if layout == "NCHW" else -1
        return y if bias is None else y.view(type(x)) * 1 + bias.reshape(shape)

    @storing
    def linear(self, x, weight, bias):
        return x @ weight.T if bias is None else x @ weight.T + bias


class StepwiseReciprocals(Stepwise):
    """Multiplies by rounded reciprocals, folds batch norm, and takes `exp` through `exp2`."""

    differs_in = ("hswish", "sigmoid", "softmax", "cross_entropy", "global_avg_pool2d")
    differs_in += ("batch_norm", "inplace_abn")

    def exp(self, x):
        return np.exp2(x * math.log2(math.e))

    def mean(self, x, axis):
        return self.total(x, axis) * (1 / max(x.shape[axis], 1))

    @storing
    def hswish(self, x):
        return x * (np.clip(x + 3, 0, 6) * (1 / 6))

    def hswish_slope(self, x):
        return np.where(x <= -3, 0, np.where(x >= 3, 1, x * (1 / 3) + 0.5))

    @storing
    def sigmoid(self, x):
        small = np.exp(-np.abs(x))
        return np.where(x < 0, small, 1) * (1 / (1 + small))

    def probabilities(self, x, axis):
        terms = self.exp(self.shift(x, axis))
        return terms * (1 / self.total(terms, axis))

    def affine(self, rows, mean, gain, scale, bias):
        return rows * (gain * scale) + (bias - mean * (gain * scale))


class StepwiseAutodiff(Stepwise):
    """Softmax through its logarithm, and gradients as autodiff or the stored output gives them."""

    differs_in = ("hswish", "elu", "sigmoid", "softmax", "cross_entropy", "inplace_abn")

    @storing
    def hswish(self, x):
        return x * np.clip(x * (1 / 6) + 0.5, 0, 1)

    @storing
    def hswish_grad(self, grad, x):
        inside = np.abs(x) < 3
        gate = np.where(inside, x * (1 / 6) + 0.5, x >= 3)
        return (grad * gate + np.where(inside, grad * (x * (1 / 6)), 0),)

    @storing
    def elu_grad(self, grad, x, alpha):
        return (np.where(x > 0, grad, grad * (alpha * np.expm1(x) + alpha)),)

    @storing
    def sigmoid_grad(self, grad, x):
        y = 1 / (1 + np.exp(-x))
        return (grad * (1 - y) * y,)

    def probabilities(self, x, axis):
        shifted = self.shift(x, axis)
        return np.exp(shifted - np.log(self.total(np.exp(shifted), axis)))

    @storing
    def softmax_grad(self, grad, x, axis):
        y = self.probabilities(x, axis)
        return (grad * y - y * self.total(grad * y, axis),)

    def abn_recover(self, z, unit, scale, bias, activation, parameter):
        y = self.activate(z, activation, parameter)
        if activation == "elu":
            floor = np.maximum(y / parameter, FORMATS[self.stored.name].u - 1)
            slope, z = np.where(y >= 0, 1, y + parameter), np.where(y >= 0, y, np.log1p(floor))
        elif activation == "leaky_relu":
            slope = np.where(y >= 0, 1, np.full_like(y, parameter))
            z = np.where(y >= 0, y, y / parameter)
        else:
            slope = 1
        return slope, (z - bias) / scale
