"""Under both forms of `recompute`, our layers train as stock layers do."""

import functools

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.recompute import recompute_sequential
from paddle.distributed.fleet.utils import recompute

from opspec_paddle import BatchNorm2D, HSwish, InPlaceABN, InPlaceABNSync
from opspec_paddle.layers import functions

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:When training")]

each_form = pytest.mark.parametrize("reentrant", [True, False])


@pytest.fixture(params=["native", "composed"])
def route(request, monkeypatch):
    if request.param == "composed":
        monkeypatch.setattr(functions, "_NATIVE", None)


def stock():
    return nn.Sequential(nn.BatchNorm2D(4), nn.LeakyReLU(0.01))


def trained(norm, step, frozen=False):
    """Outputs, gradients and the running mean after two steps of `step(norm, conv, x)`."""
    paddle.seed(0)
    conv, found = nn.Conv2D(4, 4, 1), []
    parameters = [p for p in (*norm.parameters(), *conv.parameters()) if not p.stop_gradient]
    optimizer = paddle.optimizer.SGD(0.1, parameters)
    for x in paddle.randn([2, 3, 4, 2, 2]):
        x = x.clone()
        x.stop_gradient = frozen
        y = step(norm, conv, x.clone())
        y.pow(3).mean().backward()
        found += [t.numpy() for t in (y, x.grad, *(p.grad for p in parameters)) if t is not None]
        optimizer.step()
        optimizer.clear_grad()
    return [*found, *(t.numpy() for key, t in norm.state_dict().items() if key.endswith("mean"))]


def assert_trains_alike(ours, theirs, step, frozen=False):
    pairs = zip(trained(ours, step, frozen), trained(theirs, step, frozen), strict=True)
    for found, right in pairs:
        np.testing.assert_allclose(found, right, rtol=1e-3, atol=1e-4)


def anchor():
    return paddle.ones([1], requires_grad=True)


SEGMENTS = {
    "alone": lambda run, norm, conv, x: run(lambda x, _: norm(x), x, anchor()),
    "first": lambda run, norm, conv, x: run(lambda x, _: conv(norm(x)), x, anchor()),
    "last": lambda run, norm, conv, x: run(lambda x, _: norm(conv(x)), x, anchor()),
    "view": lambda run, norm, conv, x: run(lambda x, _: conv(norm(x[1:])), x, anchor()),
    "shortcut": lambda run, norm, conv, x: run(lambda x, _: conv(x) + norm(x), x, anchor()),
    "closure": lambda run, norm, conv, x: run(lambda _: conv(norm(x.detach())), anchor()),
    "twice": lambda run, norm, conv, x: run(norm, run(lambda x, _: norm(x), x, anchor())),
}


@each_form
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("segment", SEGMENTS)
def test_a_segment_trains_as_with_stock_layers(route, segment, frozen, reentrant):
    step = functools.partial(
        SEGMENTS[segment], functools.partial(recompute, use_reentrant=reentrant)
    )
    assert_trains_alike(InPlaceABN(4), stock(), step, frozen)


@each_form
def test_so_do_the_other_layers(reentrant):
    def step(norm, conv, x):
        return recompute(lambda x: conv(norm(x)), x, use_reentrant=reentrant)

    assert_trains_alike(InPlaceABNSync(4), stock(), step)
    theirs = nn.Sequential(nn.BatchNorm2D(4), nn.Hardswish())
    assert_trains_alike(nn.Sequential(BatchNorm2D(4), HSwish()), theirs, step)


def test_nested_and_sequential_segments():
    def step(norm, conv, x):
        # Paddle unpacks what a segment returns.
        layers = [lambda x: recompute(norm, x), lambda x: (conv(x),), norm, conv]
        return recompute_sequential({"segments": 2}, layers, x)

    assert_trains_alike(InPlaceABN(4), stock(), step)


def test_an_empty_batch_in_eval_mode(route):
    layer, x = InPlaceABN(4), paddle.zeros([0, 4], requires_grad=True)
    layer.eval()
    assert recompute(layer, x, use_reentrant=False).shape == [0, 4]


@each_form
def test_changing_the_output_inside_a_segment_is_an_error(route, reentrant):
    layer, x = InPlaceABN(4), paddle.randn([3, 4], requires_grad=True)
    y = recompute(lambda x: layer(x).add_(paddle.ones([3, 4])).sin(), x, use_reentrant=reentrant)
    with pytest.raises((RuntimeError, OSError), match="changed in place"):
        y.sum().backward()
