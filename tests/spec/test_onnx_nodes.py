"""The reference against every ONNX node test that the spec can express."""

import numpy as np
import pytest

import opspec
from support.onnx_nodes import run_node_tests

MODULES = (
    *("hardswish", "conv", "pad", "maxpool", "averagepool", "batch_normalization"),
    *("relu", "leakyrelu", "elu", "sigmoid", "softmax", "add", "reshape", "gemm"),
    *("globalaveragepool", "softmax_cross_entropy_loss"),
)


def windowed(function, x, a, *others, kernel, **extra):
    """1-D runs as 2-D of height 1. 3-D is outside the spec."""
    rank = x.ndim - 2
    if rank > 2:
        return None
    grow = lambda values, fill: (*[fill] * (2 - rank), *values)  # noqa: E731
    pads, auto = a.get("pads", [0] * 2 * rank), a.get("auto_pad", b"NOTSET").decode()
    padding = grow(zip(pads[:rank], pads[rank:], strict=True), (0, 0))
    flip = (lambda t: t[..., ::-1, ::-1]) if auto == "SAME_LOWER" else (lambda t: t)
    lift = lambda t: flip(t[:, :, None] if rank == 1 else t)  # noqa: E731
    if kernel:
        extra["kernel"] = grow(a["kernel_shape"], 1)
    if "dilations" in a and function is not opspec.avg_pool2d:
        extra["dilation"] = grow(a["dilations"], 1)
    y = function(
        lift(x),
        *[lift(t) if t.ndim > 1 else t for t in others],
        stride=grow(a.get("strides", [1] * rank), 1),
        padding="same" if auto.startswith("SAME") else padding,
        **extra,
    )
    return flip(y)[:, :, 0] if rank == 1 else flip(y)


def average_pool(a, x):
    if set(a.get("dilations", [1])) != {1}:
        return None
    flags = {"ceil_mode": a.get("ceil_mode", 0), "count_include_pad": a.get("count_include_pad", 0)}
    return windowed(opspec.avg_pool2d, x, a, kernel=True, **flags)


def pad(a, x, pads, value=None, axes=None):
    axes, widths = range(x.ndim) if axes is None else axes, [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        widths[axis] = (before, after)
        if -min(before, 0) - min(after, 0) > x.shape[axis]:
            return None  # the spec refuses a crop that reaches into the other side's padding
    mode = a.get("mode", b"constant").decode()
    if mode != "constant":  # ONNX crops first; the spec takes two calls for that
        return opspec.pad(opspec.pad(x, np.minimum(widths, 0)), np.maximum(widths, 0), mode=mode)
    return opspec.pad(x, widths, value=0.0 if value is None else value.item())


def batch_norm(a, *inputs):
    attrs = {"eps": a.get("epsilon", 1e-5), "momentum": 1 - a.get("momentum", 0.9)}
    return opspec.batch_norm(*inputs, training=a.get("training_mode", 0), unbiased=False, **attrs)


def gemm(a, x, w, c=None):
    if (a.get("alpha", 1), a.get("beta", 1)) != (1, 1) or (
        c is not None and c.ndim == 2 and len(c) > 1
    ):
        return None
    w = w if a.get("transB") else w.T
    bias = None if c is None else np.broadcast_to(c.ravel(), len(w))
    x = x.swapaxes(-1, -2) if a.get("transA") and x.ndim > 1 else x
    if w.size == 0:  # ONNX has a layer with no features, and the spec has a rule against it
        with pytest.raises(opspec.SpecError, match=r"\[linear\.weight\]"):
            opspec.linear(x, w, bias)
        return None
    return opspec.linear(x, w, bias)


def reshape(a, x, shape):
    return opspec.reshape(
        x, [x.shape[i] if n == 0 and not a.get("allowzero") else n for i, n in enumerate(shape)]
    )


def cross_entropy(a, x, labels, weight=None):
    if weight is not None or "ignore_index" in a or a.get("reduction", b"mean") != b"mean":
        return None
    return opspec.cross_entropy(np.moveaxis(x, 1, -1).reshape(-1, x.shape[1]), labels.ravel())


TRANSLATIONS = {
    "HardSwish": lambda a, x: opspec.hswish(x),
    "Conv": lambda a, x, *w: windowed(
        opspec.conv2d, x, a, *w, kernel=False, groups=a.get("group", 1)
    ),
    "Pad": pad,
    "MaxPool": lambda a, x: windowed(
        opspec.max_pool2d, x, a, kernel=True, ceil_mode=a.get("ceil_mode", 0)
    ),
    "AveragePool": average_pool,
    "BatchNormalization": batch_norm,
    "Relu": lambda a, x: opspec.relu(x),
    "LeakyRelu": lambda a, x: opspec.leaky_relu(x, slope=a.get("alpha", 0.01)),
    "Elu": lambda a, x: opspec.elu(x, alpha=a.get("alpha", 1.0)),
    "Sigmoid": lambda a, x: opspec.sigmoid(x),
    "Softmax": lambda a, x: opspec.softmax(x, axis=a.get("axis", -1)),
    "Add": lambda a, x, y: opspec.add(*np.broadcast_arrays(x, y)) if x.dtype.kind == "f" else None,
    "Reshape": reshape,
    "Gemm": gemm,
    "GlobalAveragePool": lambda a, x: opspec.global_avg_pool2d(x)[:, :, None, None],
    "SoftmaxCrossEntropyLoss": cross_entropy,
}


def on_floats(translation):
    """The integer tests of Pad and MaxPool hold values that float64 keeps exactly."""
    return lambda a, x, *others: translation(a, x if x.dtype.kind == "f" else 1.0 * x, *others)


def test_every_applicable_node_test():
    translations = {name: on_floats(one) for name, one in TRANSLATIONS.items()}
    ran = run_node_tests(MODULES, translations | {"Add": TRANSLATIONS["Add"]})
    assert ran.keys() == TRANSLATIONS.keys()
    assert sum(ran.values()) >= 90
