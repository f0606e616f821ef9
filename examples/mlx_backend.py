"""MLX's stock ops on the CPU, with gradients from its autodiff.

pip install 'mlx[cpu]'
opspec check examples/mlx_backend.py:Mlx
"""

import mlx.core as mx
import mlx.nn as nn
import numpy as np

import opspec


def channels_last(function, x, layout):
    """MLX's image ops take NHWC."""
    if layout == "NHWC":
        return function(x)
    return mx.moveaxis(function(mx.moveaxis(x, 1, -1)), -1, 1)


def pool(layer, x, *, kernel, stride, padding, ceil_mode, layout):
    if ceil_mode or any(before != after for before, after in padding):
        raise opspec.Unsupported("MLX pools with even padding, and has no ceil mode")
    return channels_last(layer(kernel, stride, [before for before, _ in padding]), x, layout)


class Mlx(opspec.Backend):
    name = "mlx"
    dtypes = ("float32",)

    def __init__(self):
        mx.set_default_device(mx.cpu)

    def environment(self):
        return {"mlx": mx.__version__}

    def from_numpy(self, array):
        reversed_view = any(stride < 0 for stride in array.strides)  # which MLX does not take
        return mx.array(array.copy() if reversed_view else array)

    def to_numpy(self, tensor):
        return np.array(tensor)

    def vjp(self, fn, inputs, grad):
        return mx.vjp(fn, list(inputs), [grad])[1]

    def add(self, x, y):
        return x + y

    def relu(self, x):
        return nn.relu(x)

    def leaky_relu(self, x, *, slope):
        return nn.leaky_relu(x, slope)

    def elu(self, x, *, alpha):
        return nn.elu(x, alpha)

    def hswish(self, x):
        return nn.hardswish(x)

    def sigmoid(self, x):
        return mx.sigmoid(x)

    def softmax(self, x, *, axis):
        return mx.softmax(x, axis)

    def cross_entropy(self, logits, labels):
        return nn.losses.cross_entropy(logits, labels, reduction="mean")

    def linear(self, x, weight, bias):
        return x @ weight.T if bias is None else mx.addmm(bias, x, weight.T)

    def reshape(self, x, *, shape):
        return x.reshape(shape)

    def pad(self, x, *, widths, mode, value):
        if mode not in ("constant", "edge", "reflect") or x.ndim == 0 or np.min(widths) < 0:
            raise opspec.Unsupported("MLX does not wrap, crop or pad a scalar")
        return mx.pad(x, list(widths), mode, value)

    def conv2d(self, x, weight, bias, *, stride, padding, dilation, groups, layout):
        def convolve(x):
            before, after = map(list, zip(*padding, strict=True))
            filters = mx.moveaxis(weight, 1, -1)
            y = mx.conv_general(x, filters, stride, (before, after), dilation, groups=groups)
            return y if bias is None else y + bias

        return channels_last(convolve, x, layout)

    def max_pool2d(self, x, *, dilation, **attrs):
        if dilation != (1, 1):
            raise opspec.Unsupported("MLX has no dilated pooling")
        return pool(nn.MaxPool2d, x, **attrs)

    def avg_pool2d(self, x, *, count_include_pad, **attrs):
        if not count_include_pad and np.any(attrs["padding"]):
            raise opspec.Unsupported("MLX always counts the padding")
        return pool(nn.AvgPool2d, x, **attrs)

    def global_avg_pool2d(self, x, *, layout):
        return x.mean((2, 3) if layout == "NCHW" else (1, 2))
