"""The compiled module refuses, by itself, any call that could corrupt memory."""

import contextlib

import numpy as np
import pytest

from opspec_native import calls
from opspec_native.backend import run
from opspec_native.library import native
from support.native import random_call


def floats(*shape):
    return np.zeros(shape, np.float32)


def read_only(array):
    array.flags.writeable = False
    return array


SHARED = floats(9)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (floats(8), floats(7), r"output 0 must be float32\[8\], got float32\[7\]"),
        (floats(8), np.zeros(8, np.float16), "got float16"),
        (floats(8), None, "got absent"),
        (None, floats(8), "x must be floating"),
        (np.zeros(8, np.int32), np.zeros(8, np.int32), "x must be floating"),
        (np.zeros(8, object), floats(8), "dtype object"),
        (np.zeros(8, ">f4"), floats(8), "byte order"),
        (floats(16)[::2], floats(8), "not dense"),
        (floats(8)[::-1], floats(8), "not dense"),
        (floats(16)[::2].__dlpack__(), floats(8), "not dense"),
        (np.broadcast_to(floats(1), 8), floats(8), "not dense"),
        (np.zeros(33, np.uint8)[1:].view(np.float32), floats(8), "misaligned"),
        (floats(8), read_only(floats(8)), "read-only"),
        (SHARED[:8], SHARED[1:], "overlaps"),
    ],
)
def test_a_bad_tensor_is_refused(x, y, message):
    with pytest.raises(ValueError, match=message):
        native.run("hswish", (), (), 0, [x], [y])


def test_only_arrays_and_unused_capsules_are_tensors():
    with pytest.raises(TypeError, match="got int"):
        native.run("hswish", (), (), 0, [SHARED.ctypes.data], [floats(9)])


def conv(**changes):
    attrs = {"groups": 1, "stride": (1, 1), "padding": ((0, 0), (0, 0)), "dilation": (1, 1)}
    return calls.conv2d(**attrs | changes, layout="NCHW")


CONV_INPUTS = [floats(1, 2, 4, 4), floats(2, 2, 3, 3)]


@pytest.mark.parametrize(
    ("call", "inputs", "message"),
    [
        (calls.Launch("softmax"), [floats(1)], "no such kernel"),
        (calls.Launch("hswish", (1,)), [floats(1)], "takes 0 integers"),
        (calls.Launch("hswish"), [floats(1)] * 7, "too many"),
        (calls.Launch("hswish_grad"), [floats(1), floats(2)], "grad must be"),
        (calls.pad([(1, 1)], "reflect", 0), [floats(0)], "empty axis"),
        (calls.pad([(-3, 0)], "constant", 0), [floats(2)], "remove more"),
        (calls.pad([(0, 2**40)] * 2, "constant", 0), [floats(1, 1)], "overflows"),
        (conv(stride=(0, 1)), CONV_INPUTS, "stride must be"),
        (conv(groups=2), CONV_INPUTS, "weight must be"),
        (conv(dilation=(2, 1)), CONV_INPUTS, "larger than"),
        (conv(padding=((2**40, 0), (2**40, 0))), CONV_INPUTS, "overflows"),
    ],
)
def test_a_bad_call_is_refused(call, inputs, message):
    with pytest.raises(ValueError, match=message):
        native.run(*call, inputs, [])


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("kernel", [(2, 2), (17, 17)])
def test_pool_backward_survives_any_index(layout, kernel):
    x = floats(20, 20, 20, 20)
    window = {"stride": (2, 2), "padding": ((1, 1), (1, 1)), "dilation": (1, 1), "layout": layout}
    call = calls.max_pool2d(x.shape, kernel, False, **window)
    y, index = run(call, (x,))
    junk = np.random.default_rng(0).integers(-(2**31), 2**31, index.shape).astype(index.dtype)
    (dx,) = run(call.step("max_pool2d_grad"), (y + 1, junk))
    assert dx.sum() <= y.size


@pytest.mark.parametrize("name", ["pad", "max_pool2d", "conv2d", "batch_norm"])
def test_calls_that_skip_the_rules_run_or_are_refused(name):
    """Under `make sanitize` this also shows that they stay in bounds."""
    rng, ran = np.random.default_rng(1), 0
    for _ in range(400):
        inputs, attrs, _ = random_call(rng, name, "float32")
        if name == "max_pool2d":
            attrs["shape"] = inputs[0].shape
        call = getattr(calls, name.removeprefix("batch_"))(**attrs)
        ints = list(call.ints)
        ints[rng.integers(len(ints))] = int(rng.integers(-2, 12))
        call = call._replace(ints=tuple(ints))
        with contextlib.suppress(ValueError, ZeroDivisionError):
            outputs = run(call, inputs)
            wanted = [array is not None for array in inputs]
            run(calls.backward(call, wanted), (outputs[0], *calls.kept(call, inputs, outputs)))
            ran += 1
    assert 50 < ran < 400
