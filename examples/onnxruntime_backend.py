"""onnxruntime's CPU kernels, forward only: `opspec check examples/onnxruntime_backend.py:Ort`.

The `onnxruntime` backend that comes with opspec has more ops, dtypes and execution providers.
"""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or it reports usage over the network

import numpy as np
import onnxruntime
from onnx import helper

import opspec


def run(op_type, inputs, **attributes):
    """The first output of a graph with one node."""
    feeds = {
        f"x{i}": np.asarray(array, order="C") for i, array in enumerate(inputs) if array is not None
    }
    types = {name: helper.np_dtype_to_tensor_dtype(array.dtype) for name, array in feeds.items()}
    graph = helper.make_graph(
        [helper.make_node(op_type, list(feeds), ["y"], **attributes)],
        op_type,
        [helper.make_tensor_value_info(name, types[name], feeds[name].shape) for name in feeds],
        [helper.make_tensor_value_info("y", types["x0"], None)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return session.run(None, feeds)[0]


def channels_first(op_type, x, others, layout, **attributes):
    if layout == "NCHW":
        return run(op_type, [x, *others], **attributes)
    return np.moveaxis(run(op_type, [np.moveaxis(x, -1, 1), *others], **attributes), 1, -1)


def window(stride, padding, dilation=(1, 1)):
    return {
        "strides": stride,
        "dilations": dilation,
        "pads": np.transpose(padding).ravel().tolist(),
    }


def pool(op_type, x, kernel, layout, stride, padding, dilation=(1, 1), **flags):
    if any(max(pair) >= size for pair, size in zip(padding, kernel, strict=True)):
        raise opspec.Unsupported("onnxruntime takes only padding smaller than the kernel")
    attributes = window(stride, padding, dilation) | {name: int(on) for name, on in flags.items()}
    return channels_first(op_type, x, [], layout, kernel_shape=kernel, **attributes)


class Ort(opspec.Backend):
    name = "onnxruntime"
    dtypes = ("float32",)

    def environment(self):
        return {"onnxruntime": onnxruntime.__version__}

    def hswish(self, x):
        return run("HardSwish", [x])

    def conv2d(self, x, weight, bias, *, groups, layout, **attrs):
        return channels_first("Conv", x, [weight, bias], layout, group=groups, **window(**attrs))

    def pad(self, x, *, widths, mode, value):
        if x.ndim == 0:
            raise opspec.Unsupported("onnxruntime pads no scalar")
        return run("Pad", [x, np.transpose(widths).ravel(), np.float32(value)], mode=mode)

    def max_pool2d(self, x, **attrs):
        return pool("MaxPool", x, **attrs)

    def avg_pool2d(self, x, **attrs):
        return pool("AveragePool", x, **attrs)

    def batch_norm(self, x, weight, bias, mean, var, *, training, eps, layout, **_):
        if training or weight is None or bias is None:
            raise opspec.Unsupported("only eval mode, with a weight and a bias")
        y = channels_first("BatchNormalization", x, [weight, bias, mean, var], layout, epsilon=eps)
        return y, mean, var

    def relu(self, x):
        return run("Relu", [x])

    def elu(self, x, *, alpha):
        return run("Elu", [x], alpha=alpha)

    def sigmoid(self, x):
        return run("Sigmoid", [x])

    def softmax(self, x, *, axis):
        return run("Softmax", [x], axis=axis)
