"""The kernels against the reference, on every vector target that this processor runs."""

import numpy as np
import pytest

import opspec
import opspec_native
from opspec.spec.dtypes import FLOATS, HALVES, numpy_dtype, round_to
from opspec_native import calls
from opspec_native.backend import run
from opspec_native.library import native
from support.native import NATIVE_OPS, assert_conforms, random_call, results

OPS = opspec.load("native")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", NATIVE_OPS)
def test_random_calls_conform(target, name, dtype):
    rng = np.random.default_rng(list(f"{native.target()} {name} {dtype}".encode()))
    for _ in range(25):
        call = random_call(rng, name, dtype)
        assert_conforms(results(OPS, name, *call), name, *call)


@pytest.mark.parametrize("name", NATIVE_OPS)
def test_results_do_not_depend_on_the_thread_count(name):
    rng, before = np.random.default_rng(5), opspec_native.get_num_threads()
    try:
        for _ in range(60):
            call, found = random_call(rng, name, "float32"), []
            for threads in (1, 2, 7):
                opspec_native.set_num_threads(threads)
                found.append({k: v.tobytes() for k, v in results(OPS, name, *call).items()})
            assert found[0] == found[1] == found[2]
    finally:
        opspec_native.set_num_threads(before)


@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_is_read_exactly_and_sums_round_to_nearest_even(target, dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(numpy_dtype(dtype))
    for other in (np.zeros_like(every), np.roll(every, 1), np.roll(every, 1500)):
        grad = np.stack([every, other], axis=1)
        attrs = {"widths": ((0, 0), (0, 1)), "mode": "edge", "value": 0.0}
        (sums,) = OPS.backend.pad_grad(grad, every[:, None], **attrs)
        with np.errstate(all="ignore"):
            right = round_to(every.astype(np.float32) + other.astype(np.float32), dtype)
            np.testing.assert_array_equal(sums[:, 0].astype(np.float32), right.astype(np.float32))


@pytest.mark.parametrize("shape", [(65536, 1), (65536, 3), (1, 1, 256, 256), (16, 2, 64, 65)])
def test_a_constant_channel_normalises_to_zero(target, shape):
    y, _, _ = OPS.batch_norm(np.full(shape, 100.1, np.float32), training=True)
    assert not y.any()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_elu_is_accurate_from_tiny_to_saturated(target, dtype):
    z = -np.logspace(-30, 3, 4001).astype(dtype)[:, None]
    zero, one = np.zeros(1, dtype), np.ones(1, dtype)
    attrs = {"training": False, "momentum": 0.1, "eps": 0.0, "layout": "NCHW"}
    attrs |= {"activation": "elu", "activation_param": 1.0}
    y, _, _ = OPS.backend.inplace_abn(z.copy(), None, None, zero, one, **attrs)
    np.testing.assert_allclose(y, np.expm1(z.astype(np.longdouble)), rtol=2 * np.finfo(dtype).eps)
    gradients = OPS.backend.inplace_abn_grad(np.ones_like(z), z, one, zero, zero, one, **attrs)
    assert all(np.isfinite(gradient).all() for gradient in gradients)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("groups", [1, 2])
def test_an_infinite_weight_reaches_only_the_inputs_that_it_touched(target, layout, groups):
    weight = np.ones((2, 2 // groups, 3, 3), np.float32)
    weight[0, 0, 0, 0] = np.inf
    x = np.ones((1, 2, 5, 5) if layout == "NCHW" else (1, 5, 5, 2), np.float32)
    attrs = {"stride": (1, 2), "padding": ((0, 0), (0, 0)), "dilation": (1, 1)}
    attrs |= {"groups": groups, "layout": layout}
    grad = np.ones_like(OPS.conv2d(x, weight, **attrs))
    dx = OPS.backend.conv2d_grad(grad, x, weight, None, **attrs)[0]
    assert (np.isinf(dx).sum(), np.isnan(dx).sum()) == (6, 0)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("activation", [None, "leaky_relu", "elu"])
def test_the_split_steps_on_shards_give_the_joined_batch(layout, activation):
    rng = np.random.default_rng(0)
    shape = (5, 19, 3, 7) if layout == "NCHW" else (5, 3, 7, 19)
    x, grad = rng.standard_normal((2, *shape))
    weight, bias = rng.standard_normal((2, 19))
    attrs = {"momentum": 0.1, "eps": 1e-5, "layout": layout, "activation": activation}
    train, frozen = calls.norm(training=True, **attrs), calls.norm(training=False, **attrs)
    y, _, _, stats = run(train, (x, weight, bias, None, None))
    kept = y if activation else x
    dx, dweight, dbias = run(train.step("norm_grad"), (grad, kept, weight, bias, stats))

    shards = [slice(0, 1), slice(1, 1), slice(1, 5)]
    moments = [run(train.step("norm_moments"), (x[shard],))[0] for shard in shards]
    counts, means, spreads = np.stack(moments, axis=1)
    mean = (counts * means).sum(0) / counts.sum(0)
    variance = (spreads + counts * (means - mean) ** 2).sum(0) / counts.sum(0)
    np.testing.assert_allclose([mean, variance], stats)
    np.testing.assert_allclose(run(frozen, (x, weight, bias, mean, variance))[0], y)
    inputs = [(grad[shard], kept[shard], weight, bias, stats) for shard in shards]
    local = [run(train.step("norm_grad_sums"), tensors) for tensors in inputs]
    sums, *parameters = (sum(parts) for parts in zip(*local, strict=True))
    np.testing.assert_allclose(parameters, [dweight, dbias])
    parts = [run(train.step("norm_grad_apply"), (*t, sums / counts.sum(0)))[0] for t in inputs]
    np.testing.assert_allclose(np.concatenate(parts), dx)


def test_inplace_abn_overwrites_x_unless_it_cannot():
    x = np.arange(8.0).reshape(4, 2)
    frozen, broadcast = x.copy(), np.broadcast_to(x[:, :1], x.shape)
    frozen.flags.writeable = False
    assert not np.shares_memory(OPS.inplace_abn(frozen, training=True)[0], frozen)
    assert not np.shares_memory(OPS.inplace_abn(broadcast, training=True)[0], x)
    assert not np.shares_memory(OPS.inplace_abn(x, x[0], training=True)[0], x)
    assert OPS.inplace_abn(x, training=True)[0] is x
    np.testing.assert_array_equal(x, OPS.inplace_abn(frozen, training=True)[0])


def test_only_the_six_ops_are_reported_as_native():
    assert opspec.ops.OPS.keys() - OPS.backend.borrowed == set(NATIVE_OPS)
