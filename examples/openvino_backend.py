"""OpenVINO's CPU plugin, forward only. Each call is compiled as a model of its own.

pip install openvino
opspec check examples/openvino_backend.py:OpenVino
"""

import sys

import numpy as np

import opspec

# OpenVINO imports its model converter if it can, and that reports usage over the network.
sys.modules.setdefault("openvino.tools.ovc", None)

import openvino as ov  # noqa: E402
from openvino import opset16 as ops  # noqa: E402

CORE = ov.Core()
# Left to itself, the plugin computes in bfloat16 on a processor that has it.
CONFIG = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}


def run(build, *arrays):
    """The result of the node that `build` makes from one parameter for each array."""
    parameters = [ops.parameter(array.shape, array.dtype) for array in arrays]
    model = ov.Model([build(*parameters).output(0)], parameters)
    return CORE.compile_model(model, "CPU", CONFIG)([np.array(x, order="C") for x in arrays])[0]


def channels_first(build, x, layout):
    if layout == "NCHW":
        return run(build, x)
    return np.moveaxis(run(build, np.moveaxis(x, -1, 1)), 1, -1)


def constant(array):
    return ops.constant(np.array(array, order="C"))


def sides(padding):
    return [[before for before, _ in padding], [after for _, after in padding]]


def rounding(ceil_mode):
    return "ceil_torch" if ceil_mode else "floor"


class OpenVino(opspec.Backend):
    name = "openvino"
    dtypes = ("float32",)
    compiles_shapes = True

    def environment(self):
        return {"openvino": ov.__version__}

    def add(self, x, y):
        return run(ops.add, x, y)

    def relu(self, x):
        return run(ops.relu, x)

    def leaky_relu(self, x, *, slope):
        return run(lambda x: ops.prelu(x, np.float32([slope])), x)

    def elu(self, x, *, alpha):
        return run(lambda x: ops.elu(x, alpha), x)

    def hswish(self, x):
        return run(ops.hswish, x)

    def sigmoid(self, x):
        return run(ops.sigmoid, x)

    def softmax(self, x, *, axis):
        return run(lambda x: ops.softmax(x, axis), x)

    def linear(self, x, weight, bias):
        def build(x):
            y = ops.matmul(x, constant(weight), False, True)
            return y if bias is None else ops.add(y, constant(bias))

        return run(build, x)

    def reshape(self, x, *, shape):
        return run(lambda x: ops.reshape(x, np.int64(shape), special_zero=False), x)

    def pad(self, x, *, widths, mode, value):
        too_wide = any(max(pair) >= size for pair, size in zip(widths, x.shape, strict=True))
        if mode == "wrap" or (mode == "reflect" and too_wide):
            raise opspec.Unsupported("OpenVINO does not wrap, and reflects only once")
        return run(lambda x: ops.pad(x, *np.int64(sides(widths)), mode, np.float32(value)), x)

    def conv2d(self, x, weight, bias, *, stride, padding, dilation, groups, layout):
        def build(x):
            filters = constant(weight.reshape(groups, -1, *weight.shape[1:]))
            y = ops.group_convolution(x, filters, stride, *sides(padding), dilation)
            return y if bias is None else ops.add(y, constant(bias[:, None, None]))

        return channels_first(build, x, layout)

    def max_pool2d(self, x, *, kernel, stride, padding, dilation, ceil_mode, layout):
        window = stride, dilation, *sides(padding), kernel, rounding(ceil_mode)
        return channels_first(lambda x: ops.max_pool(x, *window), x, layout)

    def avg_pool2d(self, x, *, kernel, stride, padding, ceil_mode, count_include_pad, layout):
        window = stride, *sides(padding), kernel, not count_include_pad, rounding(ceil_mode)
        # Without the dilations, which are optional, OpenVINO 2026.5 dies of a segfault.
        return channels_first(lambda x: ops.avg_pool(x, *window, dilations=[1, 1]), x, layout)

    def global_avg_pool2d(self, x, *, layout):
        return run(lambda x: ops.reduce_mean(x, [2, 3] if layout == "NCHW" else [1, 2]), x)

    def batch_norm(self, x, weight, bias, mean, var, *, training, eps, layout, **_):
        if training or weight is None or bias is None:
            raise opspec.Unsupported("only eval mode, with a weight and a bias")
        vectors = [constant(vector) for vector in (weight, bias, mean, var)]
        y = channels_first(lambda x: ops.batch_norm_inference(x, *vectors, eps), x, layout)
        return y, mean, var
