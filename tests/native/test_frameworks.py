"""What holds for our kernels in every framework."""

import numpy as np
import pytest

import opspec
from opspec.spec.dtypes import FLOATS
from support.native import NATIVE_OPS, random_call, results

pytestmark = pytest.mark.slow

NATIVE = opspec.load("native")
NAMES = ("torch-native", "paddle-native", "jax-native")
GRAPHS = [(name, mode) for name in NAMES for mode in opspec.load(name).backend.graph_modes]


@pytest.mark.parametrize("name", NATIVE_OPS)
@pytest.mark.parametrize("backend", NAMES)
def test_every_framework_gets_the_same_bits(backend, name):
    ops, rng = opspec.load(backend), np.random.default_rng(2)
    for dtype in FLOATS * 2:
        call = random_call(rng, name, dtype)
        found, right = results(ops, name, *call), results(NATIVE, name, *call)
        assert found.keys() == right.keys()
        for key, value in right.items():
            assert (found[key].shape, found[key].dtype) == (value.shape, value.dtype)
            assert found[key].tobytes() == value.tobytes(), key


def training_step(ops):
    def loss(p, x, mean, variance):
        y = ops.conv2d(x, p["filters"], padding="same")
        y, mean, variance = ops.inplace_abn(y, p["scale"], None, mean, variance, training=True)
        y = ops.max_pool2d(ops.pad(ops.hswish(y), ((0, 0), (0, 0), (1, 2), (0, 1)), mode="wrap"), 2)
        y = ops.batch_norm(y, None, p["shift"], training=True)[0]
        return (y * y * y).sum(), mean, variance

    return ops.value_and_grad(loss)


@pytest.mark.parametrize(("backend", "mode"), GRAPHS)
def test_a_training_step_compiles_and_takes_two_batch_sizes(backend, mode):
    ops, rng = opspec.load(backend), np.random.default_rng(0)
    shapes = {"filters": (4, 3, 3, 3), "scale": (4,), "shift": (4,)}
    weights = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    compiled = ops.compile(training_step(ops), mode)
    for batch in (2, 5):
        arguments = rng.standard_normal((batch, 3, 6, 7)), np.zeros(4), np.ones(4)
        outputs, gradients = compiled(
            {name: ops.from_numpy(value) for name, value in weights.items()},
            *map(ops.from_numpy, arguments),
        )
        right_outputs, right_gradients = training_step(NATIVE)(weights, *arguments)
        for found, right in zip(outputs, right_outputs, strict=True):
            np.testing.assert_allclose(ops.to_numpy(found), right, rtol=1e-10)
        for name, right in right_gradients.items():
            np.testing.assert_allclose(ops.to_numpy(gradients[name]), right, rtol=1e-8)


LARGE = {
    "hswish": lambda ops, x, weight, layout: ops.hswish(x),
    "pad": lambda ops, x, weight, layout: ops.pad(
        x, [(0, 0), *[(1, 2) if axis in "HW" else (0, 0) for axis in layout[1:]]], mode="reflect"
    ),
    "max_pool2d": lambda ops, x, weight, layout: ops.max_pool2d(x, 3, stride=2, layout=layout),
    "conv2d": lambda ops, x, weight, layout: ops.conv2d(x, weight, groups=32, layout=layout),
    "batch_norm": lambda ops, x, weight, layout: ops.batch_norm(
        x, None, None, weight[:, 0, 0, 0], weight[:, 0, 0, 1], training=False, layout=layout
    )[0],
}


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("name", LARGE)
def test_outputs_large_enough_to_stream_equal_their_parts(name, layout, dtype):
    ops, rng = opspec.load("torch-native"), np.random.default_rng(0)
    image = rng.standard_normal((1, 32, 101, 103) if layout == "NCHW" else (1, 101, 103, 32))
    x, weight = (ops.from_numpy(a.astype(dtype)) for a in (image, rng.random((32, 1, 3, 3))))

    def forward_and_backward(x):
        y = LARGE[name](ops, x, weight, layout)
        return y, ops.backend.vjp(lambda x: LARGE[name](ops, x, weight, layout), (x,), y)[0]

    whole = forward_and_backward(x.repeat(21, 1, 1, 1))
    for large, small in zip(whole, forward_and_backward(x), strict=True):
        assert (large == small).all()
