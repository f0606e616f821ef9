"""An ordinary float32 implementation of every op, written apart from the reference.

Each step is a small method, so that a subclass can round it differently or get it wrong.
"""

import numpy as np

import opspec
from opspec.spec.dtypes import FLOATS, name_of
from support.plain_attention import PlainAttention
from support.plain_gates import PlainGates
from support.plain_kit import storing, to_first, to_layout
from support.plain_lookup import PlainLookup
from support.plain_norms import PlainNorms
from support.plain_upsampling import PlainUpsampling


def taps(padded, kernel, stride, dilation, size):
    """What each kernel position reads of the padded array: (taps, n, c, *size)."""
    i, j = np.divmod(np.arange(kernel[0] * kernel[1]), kernel[1])
    rows = (i * dilation[0])[:, None, None] + (np.arange(size[0]) * stride[0])[:, None]
    columns = (j * dilation[1])[:, None, None] + np.arange(size[1]) * stride[1]
    return np.moveaxis(padded[:, :, rows, columns], 2, 0)


class Plain(PlainAttention, PlainNorms, PlainGates, PlainLookup, PlainUpsampling, opspec.Backend):
    name = "plain"
    dtypes = FLOATS

    def read(self, x):
        if x is None or name_of(x.dtype) not in FLOATS:
            return x
        return np.array(x, np.float64 if x.dtype == np.float64 else np.float32, order="C")

    def store(self, x, dtype):
        return np.asarray(x).astype(dtype)

    def total(self, x, axis):
        return x.sum(axis, keepdims=True)

    def mean(self, x, axis):
        return self.total(x, axis) / x.shape[axis]

    def product(self, a, b):
        return a @ b

    @storing
    def hswish(self, x):
        return x * (np.clip(x + 3, 0, 6) / 6)

    def hswish_slope(self, x):
        return np.where(x <= -3, 0, np.where(x >= 3, 1, x / 3 + 0.5))

    @storing
    def hswish_grad(self, grad, x):
        return (grad * self.hswish_slope(x),)

    @storing
    def relu(self, x):
        return np.maximum(x, 0)

    @storing
    def relu_grad(self, grad, x):
        return (np.where(x > 0, grad, 0),)

    @storing
    def leaky_relu(self, x, slope):
        return np.where(x >= 0, x, x * slope)

    @storing
    def leaky_relu_grad(self, grad, x, slope):
        return (np.where(x >= 0, grad, grad * slope),)

    @storing
    def elu(self, x, alpha):
        return np.where(x > 0, x, alpha * np.expm1(x))

    @storing
    def elu_grad(self, grad, x, alpha):
        return (np.where(x > 0, grad, grad * alpha * np.exp(x)),)

    @storing
    def sigmoid(self, x):
        return 1 / (1 + np.exp(-x))

    @storing
    def sigmoid_grad(self, grad, x):
        y = 1 / (1 + np.exp(-x))
        return (grad * (y * (1 - y)),)

    @storing
    def add(self, x, y):
        return x + y

    @storing
    def add_grad(self, grad, x, y):
        return grad, grad

    @storing
    def reshape(self, x, shape):
        return x.reshape(shape)

    @storing
    def reshape_grad(self, grad, x, shape):
        return (grad.reshape(x.shape),)

    def shift(self, x, axis):
        return x - x.max(axis, keepdims=True, initial=-np.inf)

    def probabilities(self, x, axis):
        terms = np.exp(self.shift(x, axis))
        return terms / self.total(terms, axis)

    @storing
    def softmax(self, x, axis):
        return self.probabilities(x, axis)

    @storing
    def softmax_grad(self, grad, x, axis):
        y = self.probabilities(x, axis)
        return (y * (grad - self.total(grad * y, axis)),)

    def losses(self, x, labels):
        shifted = self.shift(x, 1)
        return np.log(self.total(np.exp(shifted), 1))[:, 0] - shifted[np.arange(len(x)), labels]

    @storing
    def cross_entropy(self, logits, labels):
        return self.mean(self.losses(logits, labels), 0)[0]

    @storing
    def cross_entropy_grad(self, grad, logits, labels):
        y = self.probabilities(logits, 1)
        y[np.arange(len(y)), labels] -= 1
        return (y * (grad / len(y)),)

    @storing
    def linear(self, x, weight, bias):
        y = self.product(x.reshape(-1, x.shape[-1]), weight.T).reshape(*x.shape[:-1], len(weight))
        return y if bias is None else y + bias

    @storing
    def linear_grad(self, grad, x, weight, bias):
        grad, rows = grad.reshape(-1, len(weight)), x.reshape(-1, x.shape[-1])
        dx = self.product(grad, weight).reshape(x.shape)
        return dx, self.product(grad.T, rows), self.total(grad, 0)[0]

    @storing
    def global_avg_pool2d(self, x, layout):
        n, c, h, w = to_first(x, layout).shape
        return self.mean(to_first(x, layout).reshape(n, c, h * w), 2)[:, :, 0]

    @storing
    def global_avg_pool2d_grad(self, grad, x, layout):
        shape = to_first(x, layout).shape
        share = grad[:, :, None, None] / (shape[2] * shape[3])
        return (to_layout(np.broadcast_to(share, shape), layout),)

    def padded(self, x, widths, mode, value):
        if x.ndim == 0:
            return x
        crops = [
            slice(max(-b, 0), n + min(a, 0)) for n, (b, a) in zip(x.shape, widths, strict=True)
        ]
        extra = {"constant_values": value} if mode == "constant" else {}
        return np.pad(x[tuple(crops)], np.maximum(widths, 0), mode, **extra)

    def pad(self, x, widths, mode, value):
        with np.errstate(all="ignore"):
            return self.padded(self.read(x).astype(np.float64), widths, mode, value).astype(x.dtype)

    def route(self, size, index, grad):
        total = np.zeros(size + 1, grad.dtype)
        np.add.at(total, index.ravel(), grad.ravel())
        return total[:-1]

    @storing
    def pad_grad(self, grad, x, widths, mode, value):
        index = self.padded(np.arange(x.size).reshape(x.shape), widths, mode, x.size)
        return (self.route(x.size, index, grad).reshape(x.shape),)

    def windows(self, size, span, stride, before, after, ceil_mode):
        room = size + before + after - span
        count = (room + (stride - 1) * ceil_mode) // stride + 1
        return count - (ceil_mode and (count - 1) * stride >= size + before)

    def laid_out(self, x, fill, kernel, stride, padding, dilation, ceil_mode=False):
        """`x` padded, with room for an overhang, and the number of windows along each axis."""
        spans = [d * (k - 1) + 1 for d, k in zip(dilation, kernel, strict=True)]
        size = [
            self.windows(x.shape[2 + i], spans[i], stride[i], *padding[i], ceil_mode)
            for i in (0, 1)
        ]
        widths = [(0, 0), (0, 0), *((b, a + s) for (b, a), s in zip(padding, stride, strict=True))]
        return np.pad(x, widths, constant_values=fill), size

    lowest = padding_value = -np.inf

    def beats(self, value, best):
        return (value > best) | np.isnan(value)

    def pooled(self, x, kernel, stride, padding, dilation, ceil_mode):
        """Each window's maximum and its flat index."""
        geometry = (kernel, stride, padding, dilation, ceil_mode)
        padded, size = self.laid_out(x, self.padding_value, *geometry)
        numbers, _ = self.laid_out(np.arange(x.size).reshape(x.shape), x.size, *geometry)
        stacks = (taps(array, kernel, stride, dilation, size) for array in (padded, numbers))
        return self.first_best(*stacks, x.size)

    def first_best(self, values, numbers, nowhere):
        """One scan along the first axis. A long one is cut into blocks, which scan side by side."""
        if len(values) > 512:
            cut, both = len(values) // 256 * 256, (values, numbers)
            blocks = (a[:cut].reshape(cut // 256, 256, *a.shape[1:]).swapaxes(0, 1) for a in both)
            heads = self.first_best(*blocks, nowhere)
            values, numbers = (np.concatenate([heads[i], both[i][cut:]]) for i in (0, 1))
        best = np.full(values.shape[1:], self.lowest, values.dtype)
        index = np.full(best.shape, nowhere)
        for value, number in zip(values, numbers, strict=True):
            wins = self.beats(value, best)
            index = np.where(wins | (index == nowhere) & (value == best), number, index)
            best = np.where(wins, value, best)
        return best, index

    @storing
    def max_pool2d(self, x, layout, **attrs):
        return to_layout(self.pooled(to_first(x, layout), **attrs)[0], layout)

    @storing
    def max_pool2d_grad(self, grad, x, layout, **attrs):
        x = to_first(x, layout)
        dx = self.route(x.size, self.pooled(x, **attrs)[1], to_first(grad, layout))
        return (to_layout(dx.reshape(x.shape), layout),)

    def divisor(self, counted, taps):
        return counted

    def averaged(self, x, kernel, stride, padding, ceil_mode, count_include_pad):
        """The flat index of each tap of each window, and what each window is divided by."""
        geometry = (kernel, stride, padding, (1, 1), ceil_mode)
        numbers, size = self.laid_out(np.arange(x.size).reshape(x.shape), x.size, *geometry)
        counts = np.pad(
            np.ones((1, 1, *x.shape[2:])),
            [(0, 0), (0, 0), *padding],
            constant_values=count_include_pad,
        )
        counts = np.pad(counts, [(0, 0), (0, 0), *((0, s) for s in stride)])
        index, counted = (taps(a, kernel, stride, (1, 1), size) for a in (numbers, counts))
        return index, self.divisor(counted.sum(0).astype(x.dtype), len(index))

    @storing
    def avg_pool2d(self, x, layout, **attrs):
        x = to_first(x, layout)
        index, divisor = self.averaged(x, **attrs)
        return to_layout(self.total(np.append(x, x.dtype.type(0))[index], 0)[0] / divisor, layout)

    @storing
    def avg_pool2d_grad(self, grad, x, layout, **attrs):
        x = to_first(x, layout)
        index, divisor = self.averaged(x, **attrs)
        shares = np.broadcast_to(to_first(grad, layout) / divisor, index.shape)
        return (to_layout(self.route(x.size, index, shares).reshape(x.shape), layout),)

    def columns(self, x, fill, kernel, stride, padding, dilation, groups):
        """(groups, channels * taps, batch * positions), and the output's size."""
        padded, size = self.laid_out(x, fill, kernel, stride, padding, dilation)
        parts = taps(padded, kernel, stride, dilation, size)
        rows = x.shape[1] // groups * len(parts)
        return parts.transpose(2, 0, 1, 3, 4).reshape(
            groups, rows, len(x) * size[0] * size[1]
        ), size

    @storing
    def conv2d(self, x, weight, bias, layout, **attrs):
        columns, size = self.columns(to_first(x, layout), 0, weight.shape[2:], **attrs)
        y = self.product(weight.reshape(len(columns), -1, columns.shape[1]), columns)
        y = y.reshape(len(weight), len(x), *size).swapaxes(0, 1)
        return to_layout(y if bias is None else y + bias[:, None, None], layout)

    @storing
    def conv2d_grad(self, grad, x, weight, bias, layout, **attrs):
        x, groups = to_first(x, layout), attrs["groups"]
        columns, _ = self.columns(x, 0, weight.shape[2:], **attrs)
        index, _ = self.columns(
            np.arange(x.size).reshape(x.shape), x.size, weight.shape[2:], **attrs
        )
        grad = to_first(grad, layout).swapaxes(0, 1)
        grad = grad.reshape(groups, len(weight) // groups, columns.shape[2])
        parts = self.product(weight.reshape(groups, -1, columns.shape[1]).swapaxes(1, 2), grad)
        return (
            to_layout(self.route(x.size, index, parts).reshape(x.shape), layout),
            self.product(grad, columns.swapaxes(1, 2)).reshape(weight.shape),
            self.total(grad, 2).ravel(),
        )

    def moments(self, rows):
        mean = self.mean(rows, 1)
        return mean, self.mean(np.square(rows - mean), 1)

    def inverse_std(self, variance, eps):
        return 1 / np.sqrt(variance + eps)

    def affine(self, rows, mean, gain, scale, bias):
        return (rows - mean) * gain * scale + bias

    def blend(self, old, new, momentum):
        return (1 - momentum) * old + momentum * new

    def stored_variance(self, variance, count, unbiased):
        return variance * (count / (count - 1)) if unbiased else variance

    def normalise(self, x, scale, bias, mean, var, training, momentum, eps, layout, unbiased=True):
        """Per channel rows: z, the normalised x, the gain and the new running statistics."""
        rows = self.rows(x, layout)
        centre, spread = self.moments(rows) if training else (mean[:, None], var[:, None])
        if training and mean is not None:
            stored = self.stored_variance(spread, rows.shape[1], unbiased)
            mean, var = (
                self.blend(mean, centre[:, 0], momentum),
                self.blend(var, stored[:, 0], momentum),
            )
        gain = self.inverse_std(spread, eps)
        z = self.affine(rows, centre, gain, column(scale, 1), column(bias, 0))
        return z, (rows - centre) * gain, gain * column(scale, 1), mean, var

    def rows(self, x, layout):
        x = to_first(x, layout).swapaxes(0, 1)
        return x.reshape(len(x), x[0].size)

    def unrows(self, rows, x, layout):
        return to_layout(
            rows.reshape(to_first(x, layout).swapaxes(0, 1).shape).swapaxes(0, 1), layout
        )

    def norm_gradients(self, dz, unit, gain, training):
        dscale, dbias, count = self.total(dz * unit, 1), self.total(dz, 1), dz.shape[1]
        centred = dz - dbias / count - unit * (dscale / count) if training else dz
        return centred * gain, dscale[:, 0], dbias[:, 0]

    @storing
    def batch_norm(self, x, *others, **attrs):
        z, _, _, mean, var = self.normalise(x, *others, **attrs)
        return self.unrows(z, x, attrs["layout"]), mean, var

    @storing
    def batch_norm_grad(self, grad, x, *others, **attrs):
        _, unit, gain, _, _ = self.normalise(x, *others, **attrs)
        dz = self.rows(grad, attrs["layout"])
        dx, dscale, dbias = self.norm_gradients(dz, unit, gain, attrs["training"])
        return self.unrows(dx, x, attrs["layout"]), dscale, dbias

    def abn_scale(self, weight, eps):
        return np.abs(weight) + eps

    def abn_sign(self, weight):
        return np.where(weight < 0, -1, 1).astype(weight.dtype)

    def activate(self, z, activation, parameter):
        negative = parameter * (np.expm1(z) if activation == "elu" else z)
        return z if activation == "identity" else np.where(z > 0, z, negative)

    def abn_recover(self, z, unit, scale, bias, activation, parameter):
        """The activation's slope and the normalised x, as the backward pass has them."""
        negative = parameter * np.exp(z) if activation == "elu" else np.full_like(z, parameter)
        return 1 if activation == "identity" else np.where(z > 0, 1, negative), unit

    @storing
    def inplace_abn(self, x, weight, *others, activation, activation_param, **attrs):
        scale = None if weight is None else self.abn_scale(weight, attrs["eps"])
        z, _, _, mean, var = self.normalise(x, scale, *others, **attrs)
        y = self.activate(z, activation, activation_param)
        return self.unrows(y, x, attrs["layout"]), mean, var

    @storing
    def inplace_abn_grad(
        self, grad, x, weight, bias, *running, activation, activation_param, **attrs
    ):
        scale = None if weight is None else self.abn_scale(weight, attrs["eps"])
        z, unit, gain, _, _ = self.normalise(x, scale, bias, *running, **attrs)
        affine = column(scale, 1), column(bias, 0)
        slope, unit = self.abn_recover(z, unit, *affine, activation, activation_param)
        dz = self.rows(grad, attrs["layout"]) * slope
        dx, dscale, dbias = self.norm_gradients(dz, unit, gain, attrs["training"])
        dweight = None if weight is None else dscale * self.abn_sign(weight)
        return self.unrows(dx, x, attrs["layout"]), dweight, dbias


def column(vector, default):
    return default if vector is None else vector[:, None]
