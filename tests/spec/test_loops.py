"""The reference against plain loops, NumPy's own functions and finite differences."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import opspec
from opspec.ops import OPS
from opspec.spec.dtypes import widen
from opspec_conformance.cases.families import FAMILIES
from opspec_conformance.cases.sketch import Sketch
from opspec_conformance.cases.strata import drawn
from opspec_conformance.engine.judge import expected_for

seeds = st.integers(0, 2**32 - 1)
amounts = st.tuples(st.integers(0, 3), st.integers(0, 3))
steps = st.tuples(st.integers(1, 3), st.integers(1, 3))
images = st.tuples(st.integers(1, 6), st.integers(1, 6))


def window(position, kernel, stride, padding, dilation):
    """(tap, input position) for each tap of one window, in row-major order."""
    for tap in np.ndindex(*kernel):
        yield (
            tap,
            tuple(position[a] * stride[a] - padding[a][0] + tap[a] * dilation[a] for a in (0, 1)),
        )


def inside(place, size):
    return all(0 <= p < n for p, n in zip(place, size, strict=True))


def count_windows(size, kernel, stride, padding, dilation, ceil_mode=False):
    room = (size + sum(padding) - dilation * (kernel - 1) - 1) / stride
    count = (math.ceil(room) if ceil_mode else math.floor(room)) + 1
    return count - (ceil_mode and (count - 1) * stride >= size + padding[0])


@given(seeds, images, steps, steps, st.tuples(amounts, amounts), steps, st.integers(1, 3))
def test_conv2d(seed, size, kernel, stride, padding, dilation, groups):
    out = list(map(count_windows, size, kernel, stride, padding, dilation))
    assume(min(out) > 0)
    rng = np.random.default_rng(seed)
    x, w = rng.normal(size=(2, 2 * groups, *size)), rng.normal(size=(3 * groups, 2, *kernel))
    bias = rng.normal(size=len(w))
    want = np.zeros((2, len(w), *out)) + bias[:, None, None]
    for n, o, *position in np.ndindex(*want.shape):
        for c, (tap, place) in itertools.product(
            range(2), window(position, kernel, stride, padding, dilation)
        ):
            if inside(place, size):
                want[n, o, *position] += x[n, o // 3 * 2 + c, *place] * w[o, c, *tap]
    attrs = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    np.testing.assert_allclose(opspec.conv2d(x, w, bias, **attrs), want, atol=1e-12)
    last = opspec.conv2d(x.transpose(0, 2, 3, 1), w, bias, layout="NHWC", **attrs)
    np.testing.assert_allclose(last.transpose(0, 3, 1, 2), want, atol=1e-12)


def test_max_pool2d_on_every_small_geometry():
    """Also that exactly the pools with a missing or empty window are refused."""
    rng, ops, computed = np.random.default_rng(0), opspec.load("numpy"), 0
    ranges = (range(1, 5), range(1, 4), range(1, 4), range(4), range(3), (1, 2, 4), (False, True))
    for n, k, s, before, after, d, ceil_mode in itertools.product(*ranges):
        x = rng.choice([-np.inf, -1.0, 2.0], (1, 1, 2, n))
        geometry = {
            "kernel": (2, k),
            "stride": (1, s),
            "padding": ((0, 0), (before, after)),
            "dilation": (1, d),
        }
        windows = [
            [place for _, place in window((0, j), **geometry) if inside(place, (2, n))]
            for j in range(count_windows(n, k, s, (before, after), d, ceil_mode))
        ]
        if not windows or not all(windows):
            with pytest.raises(opspec.SpecError, match="window"):
                ops.max_pool2d(x, **geometry, ceil_mode=ceil_mode)
            continue
        winners = [max(places, key=x[0, 0].__getitem__) for places in windows]
        y = ops.max_pool2d(x, **geometry, ceil_mode=ceil_mode)
        assert y.ravel().tolist() == [x[0, 0][place] for place in winners]
        (dx,) = ops.gradients("max_pool2d", np.ones_like(y), x, **geometry, ceil_mode=ceil_mode)
        assert all(dx[0, 0][place] == winners.count(place) for place in np.ndindex(2, n))
        computed += 1
    assert computed > 500


@given(seeds, images, steps, steps, st.tuples(amounts, amounts), st.booleans(), st.booleans())
def test_avg_pool2d(seed, size, kernel, stride, padding, ceil_mode, include):
    padding = tuple((b % k, a % k) for (b, a), k in zip(padding, kernel, strict=True))
    out = list(map(count_windows, size, kernel, stride, padding, (1, 1), (ceil_mode,) * 2))
    assume(min(out) > 0)
    x, want = np.random.default_rng(seed).normal(size=(1, 1, *size)), np.zeros(out)
    for position in np.ndindex(*out):
        places = [place for _, place in window(position, kernel, stride, padding, (1, 1))]
        real = [x[0, 0][place] for place in places if inside(place, size)]
        padded = [p for p in places if all(p[a] < size[a] + padding[a][1] for a in (0, 1))]
        want[position] = sum(real) / len(padded if include else real)
    got = opspec.avg_pool2d(
        x, kernel, stride=stride, padding=padding, ceil_mode=ceil_mode, count_include_pad=include
    )
    np.testing.assert_allclose(got[0, 0], want, atol=1e-12)


@given(
    st.lists(
        st.tuples(st.integers(1, 4), st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=3
    )
)
@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_pad_is_numpys(mode, axes):
    shape, widths = [axis[0] for axis in axes], [axis[1:] for axis in axes]
    x = np.arange(1.0, math.prod(shape) + 1).reshape(shape)
    np.testing.assert_array_equal(opspec.pad(x, widths, mode=mode), np.pad(x, widths, mode))


def test_pad_crops():
    assert opspec.pad(np.arange(4.0), (-1, 2), value=9).tolist() == [1, 2, 3, 9, 9]
    assert opspec.pad(np.array(2.0), ()).shape == ()


@given(seeds, st.integers(0, 3), st.booleans())
def test_normalisation(seed, extra_axes, training):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(3, 2, *[2] * extra_axes))
    weight, bias, mean, var = (
        rng.normal(size=2),
        rng.normal(size=2),
        rng.normal(size=2),
        1 + rng.random(2),
    )
    attrs = {"training": training, "momentum": 0.3, "eps": 0.01}
    y, new_mean, new_var = opspec.batch_norm(x, weight, bias, mean, var, **attrs)
    fused, _, fused_var = opspec.inplace_abn(
        x, weight, bias, mean, var, activation_param=0.2, **attrs
    )
    for c in range(2):
        values = x[:, c].ravel().tolist()
        centre = sum(values) / len(values) if training else mean[c]
        squares = sum((value - centre) ** 2 for value in values)
        root = math.sqrt((squares / len(values) if training else var[c]) + 0.01)
        units = [(value - centre) / root for value in values]
        assert y[:, c].ravel() == pytest.approx([unit * weight[c] + bias[c] for unit in units])
        zs = [unit * (abs(weight[c]) + 0.01) + bias[c] for unit in units]
        assert fused[:, c].ravel() == pytest.approx([max(z, 0.2 * z) for z in zs])
        assert new_mean[c] == pytest.approx(0.7 * mean[c] + 0.3 * centre)
        stored = 0.7 * var[c] + 0.3 * squares / (len(values) - 1) if training else var[c]
        assert new_var[c] == fused_var[c] == pytest.approx(stored)


@given(st.integers(0, 10_000))
@pytest.mark.parametrize("name", OPS)
def test_gradients_match_finite_differences(name, number):
    settings = drawn(FAMILIES[name], number, seed=0).settings
    assume(math.isfinite(settings.get("value", 0)))
    call = Sketch(name, "differences", str(number), settings, dtype="float64").build()
    op, arrays, rng = call.op, call.named, np.random.default_rng(number)
    # The spec gives no slope to a norm that divides 0 by 0, or to a row of the lowest bias.
    assume(all(np.isfinite(one.bound).all() for one in expected_for(call).values()))
    gradients = op.backward(call.grad, *call.inputs, **call.attrs)
    for key, gradient in zip(op.differentiable, gradients, strict=True):
        assert (gradient is None) == (key not in arrays)
        if gradient is not None:
            direction, step = rng.normal(size=gradient.shape), 1e-7
            if (padding := call.attrs.get("padding_index")) is not None:
                assert not gradient[padding].any()  # by definition, though the row is looked up
                direction[padding] = 0
            moved = (
                call.with_tensors(**{key: np.asarray(arrays[key] + s * direction)})
                for s in (step, -step)
            )
            up, down = (
                op.name_outputs(op.forward(*map(widen, m.inputs), **m.attrs))["y"] for m in moved
            )
            slope = np.sum((up - down) * call.grad) / (2 * step)
            assert np.sum(gradient * direction) == pytest.approx(slope, rel=1e-4, abs=1e-4)
