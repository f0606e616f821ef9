"""In a Program, a second derivative of our kernels is an error and a first one is not."""

import numpy as np
import paddle
import pytest

from opspec_paddle import HSwish, InPlaceABN

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

X = np.random.default_rng(0).standard_normal((4, 3), np.float32)
each_layer = pytest.mark.parametrize(
    "layer",
    [HSwish(), InPlaceABN(3, affine=False, track_running_stats=False)],
    ids=["hswish", "abn"],
)


def slope(layer, x):
    y = layer(x * 1)
    loss = (y * y * y).sum()
    return loss, paddle.grad(loss, x)[0]


@each_layer
def test_in_a_static_program(layer):
    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(paddle.static.Program()):
        x = paddle.static.data("x", X.shape)
        x.stop_gradient = False
        y = layer(x * 1)
        (first,) = paddle.static.gradients((y * y * y).sum(), x)
        second = paddle.static.gradients((first * first).sum() + x.sum(), x)
        with pytest.raises(ValueError, match="takes a second derivative"):
            paddle.static.Executor().run(feed={"x": X}, fetch_list=second)


@each_layer
def test_under_to_static(layer):
    x = paddle.to_tensor(X, stop_gradient=False)
    static = paddle.jit.to_static(slope, full_graph=True)
    loss, first = static(layer, x)
    loss.backward()
    for found in (first, x.grad):
        np.testing.assert_allclose(found, slope(layer, x)[1], rtol=1e-4, atol=1e-5)
    loss, first = static(layer, x)
    with pytest.raises(ValueError, match="takes a second derivative"):
        (loss + (first * first).sum()).backward()
