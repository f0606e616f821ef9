"""Seeded random calls that reach every path of the native kernels, and a way to judge them."""

import numpy as np

from opspec import SpecError
from opspec.expected import expect, gradient_name
from opspec.ops import OPS
from opspec.runtime.methods import op_gradients
from opspec.spec.dtypes import round_to
from opspec.spec.op import TensorInfo

NATIVE_OPS = ("hswish", "pad", "max_pool2d", "conv2d", "batch_norm", "inplace_abn")


def _pick(rng, *options):
    return options[rng.integers(len(options))]


def _pair(rng, *options):
    return _pick(rng, *options), _pick(rng, *options)


def _image(rng, channels, layout):
    size = _pick(rng, 1, 2, 5, 9, 40), _pick(rng, 1, 3, 8, 17, 35, 70)
    batch = _pick(rng, 0, 1, 1, 2, 2, 3)
    return (batch, *size, channels) if layout == "NHWC" else (batch, channels, *size)


def _window(rng):
    return {
        "stride": _pair(rng, 1, 1, 2, 2, 3, 50),
        "dilation": _pair(rng, 1, 1, 2, 3),
        "padding": _pick(rng, 0, "same", "full", (_pair(rng, 0, 1, 2, 7), _pair(rng, 0, 1, 4))),
        "layout": _pick(rng, "NCHW", "NHWC"),
    }


def _shapes_and_attributes(rng, name):
    if name == "hswish":
        return [_pick(rng, (), (0, 3), (rng.integers(1, 70),), (3, 5, 7), (70_001,))], {}
    if name == "pad":
        shape = tuple(_pick(rng, 0, 1, 2, 3, 3, 6, 19) for _ in range(rng.integers(5)))
        widths = [_pick(rng, (0, 0), _pair(rng, 0, 1, 2, 9), _pair(rng, -2, -1, 3)) for _ in shape]
        mode = _pick(rng, "constant", "reflect", "edge", "wrap")
        return [shape], {"widths": widths, "mode": mode, "value": 1.5}
    if name == "max_pool2d":
        attrs = _window(rng) | {"ceil_mode": _pick(rng, False, True)}
        attrs["kernel"] = _pick(rng, _pair(rng, 1, 2, 3, 5), (3, 3), (2, 2), (17, 16))
        return [_image(rng, _pick(rng, 1, 3, 16, 37), attrs["layout"])], attrs
    if name == "conv2d":
        groups, inputs, outputs = _pick(
            rng, (1, 3, 70), (1, 67, 5), (1, 20, 33), (3, 2, 17), (4, 1, 2), (5, 1, 1), (35, 1, 1)
        )
        attrs = _window(rng) | {"groups": groups}
        kernel = _pick(rng, _pair(rng, 1, 2, 3, 5), (3, 3), (1, 1))
        x, weight = (
            _image(rng, groups * inputs, attrs["layout"]),
            (groups * outputs, inputs, *kernel),
        )
        return [x, weight, _pick(rng, None, weight[:1])], attrs
    attrs = {"training": _pick(rng, True, True, False), "layout": _pick(rng, "NCHW", "NHWC")}
    if name == "inplace_abn":
        attrs["activation"] = _pick(rng, "leaky_relu", "elu", "identity")
        attrs["activation_param"] = _pick(rng, 0.01, 1.0, 1.7)
    channels = _pick(rng, 1, 3, 16, 37, 1030)
    shape = _image(rng, channels, attrs["layout"])
    if channels > 100 or rng.random() < 0.2:
        shape = (_pick(rng, 2, 7, 300), channels)
    elif channels < 4 and attrs["layout"] == "NCHW":
        shape = _pick(rng, shape, (2, channels, 4100))
    vector = (channels,)
    running = _pick(rng, None, vector, vector)
    return [shape, _pick(rng, None, vector), _pick(rng, None, vector), running, running], attrs


def call_with(rng, name, dtype, shapes, attrs):
    """Random inputs of these shapes, the attributes in their one form, and an incoming gradient."""
    op = OPS[name]
    infos = [None if s is None else TensorInfo(tuple(map(int, s)), dtype) for s in shapes]
    attrs = op.check(*infos, **op.arguments(*infos, **attrs)[1])
    values = [None if s is None else 2 * rng.standard_normal(s) for s in shapes]
    if name == "max_pool2d":
        values[0] = np.where(values[0] < -1, -np.inf, np.round(values[0]))
        values[0][values[0] == 5] = np.nan
    if len(values) == 5 and values[4] is not None:
        values[4] = np.abs(values[4])
    inputs = [None if value is None else round_to(value, dtype) for value in values]
    return inputs, attrs, round_to(rng.standard_normal(op.shape(*infos, **attrs)), dtype)


def random_call(rng, name, dtype):
    """A valid call, as from `call_with`."""
    while True:
        try:
            return call_with(rng, name, dtype, *_shapes_and_attributes(rng, name))
        except SpecError:
            continue


def results(ops, name, inputs, attrs, grad):
    """Outputs and gradients as NumPy arrays, by the names that `expect` uses."""
    op = OPS[name]

    def tensors():
        return [None if array is None else ops.from_numpy(array.copy("K")) for array in inputs]

    found = op.name_outputs(getattr(ops.backend, name)(*tensors(), **attrs))
    gradients = op_gradients(ops.backend, op, ops.from_numpy(grad), tensors(), attrs)
    found |= dict(zip(map(gradient_name, op.differentiable), gradients, strict=True))
    return {key: ops.to_numpy(value) for key, value in found.items() if value is not None}


def assert_conforms(found, name, inputs, attrs, grad):
    call = f"{name} {[None if a is None else a.shape for a in inputs]} {attrs}"
    assert_matches(found, expect(OPS[name], inputs, attrs, grad), call)


def assert_matches(found, expected, call):
    assert found.keys() == expected.keys(), call
    for key, right in expected.items():
        assert (found[key].shape, found[key].dtype.name) == (right.value.shape, right.dtype), call
        share = right.share_of_bound(found[key]).max(initial=0)
        assert share <= 1, f"{key} is at {share:.3g} of its bound: {call}"
