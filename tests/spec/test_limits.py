"""Geometry that would overflow is refused by a rule, and what is just within the limits works."""

import numpy as np
import pytest

import opspec
from opspec.spec.limits import MAX_AMOUNT

BACKENDS = ("numpy", "native", "torch", "paddle", "jax")
X = np.arange(9, dtype=np.float32).reshape(1, 1, 3, 3)
ONE, TWO = np.ones((1, 1, 1, 1), np.float32), np.ones((1, 1, 2, 2), np.float32)
EMPTY = np.zeros((0, 3), np.float32)


def absurd_calls(n):
    return [
        *(("pad", [X], {"widths": (n, n), "mode": mode}) for mode in ("constant", "wrap")),
        ("pad", [EMPTY], {"widths": ((0, 0), (n, 0))}),
        ("pad", [X], {"widths": 2**20}),
        ("reshape", [EMPTY], {"shape": (0, n)}),
        ("reshape", [EMPTY], {"shape": (-1, n)}),
        ("conv2d", [X, TWO], {"padding": n}),
        ("conv2d", [X, TWO], {"padding": 2**29, "stride": 2**29}),
        ("conv2d", [X, TWO], {"stride": (1, n)}),
        ("conv2d", [X, ONE], {"dilation": n}),
        ("conv2d", [X, TWO], {"dilation": n, "padding": "same"}),
        ("max_pool2d", [X], {"kernel": n, "padding": "full"}),
        ("max_pool2d", [X], {"kernel": 1, "dilation": n}),
        ("avg_pool2d", [X], {"kernel": 2, "stride": n, "ceil_mode": True}),
    ]


@pytest.mark.parametrize("backend", BACKENDS)
def test_absurd_geometry_is_refused(load, backend):
    ops = load(backend)
    for n in (2**41, np.int64(2**62), 2**63 - 1, 2**64 + 1):
        for op, arrays, attrs in absurd_calls(n):
            with pytest.raises(opspec.SpecError, match=rf"\[{op}\.too-(large|far)\]"):
                getattr(ops, op)(*map(ops.from_numpy, arrays), **attrs)


def test_a_result_may_outgrow_its_inputs():
    tall = np.broadcast_to(np.float32(0), (2**21, 1))
    with pytest.raises(opspec.SpecError, match="too-large"):
        opspec.linear(tall, tall)
    with pytest.raises(opspec.SpecError, match="too-large"):
        opspec.conv2d(tall[..., None, None], tall[..., None, None])


def test_an_int_that_has_no_float_is_refused():
    with pytest.raises(opspec.SpecError, match=r"pad\.value"):
        opspec.pad(X, 1, value=10**400)
    with pytest.raises(opspec.SpecError, match="slope"):
        opspec.leaky_relu(X, slope=10**400)


def test_the_reference_pads_an_empty_tensor_without_listing_its_long_axis():
    assert opspec.pad(EMPTY, ((0, 0), (0, 2**39))).shape == (0, 2**39 + 3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_largest_stride_and_dilation_work(load, backend):
    ops = load(backend)
    x, one, two = map(ops.from_numpy, (X, ONE, TWO))
    assert ops.to_numpy(ops.conv2d(x, two, stride=MAX_AMOUNT)).item() == 8
    assert (ops.to_numpy(ops.conv2d(x, one, dilation=MAX_AMOUNT)) == X).all()
    assert ops.to_numpy(ops.max_pool2d(x, 2, stride=MAX_AMOUNT, ceil_mode=True)).item() == 4
    assert (ops.to_numpy(ops.max_pool2d(x, 1, dilation=MAX_AMOUNT)) == X).all()
