"""Each function is spelled out as its kernel computes it, forward and backward, or is opaque."""

import itertools

import numpy as np
import paddle
import pytest
import torch
from torch import nn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

import opspec_paddle
import opspec_torch
from opspec.trace.calls import OPAQUE, PARAMETER, RANDOM
from support import paddle_calls, torch_calls
from support.recorded import assert_followed, nodes_of
from support.sweep_calls import record_call

# The suite runs a sample of the listed calls, and `support.sweep_calls` all of them.
PADDLES_OWN = [
    "F.glu(x)",  # it has imported its kernel by name
    "paddle.concat([x, y, x], 2)",
    "nn.LayerNorm([4, 7])(s)",
    "nn.BatchNorm(4, act='relu')(x)",
]


@pytest.mark.slow
@pytest.mark.parametrize("text", torch_calls.CALLS[::2])
def test_a_torch_function(text):
    assert_followed(record_call("torch", text, spread=5))


@pytest.mark.slow
@pytest.mark.parametrize("text", [*paddle_calls.CALLS[::4], *PADDLES_OWN])
def test_a_paddle_function(text):
    assert_followed(record_call("paddle", text, spread=2))


def calls_of(trace):
    return [node for node in trace._nodes if node.is_call]


@pytest.mark.parametrize(
    "text", ["x.softmax(1, torch.float32)", "F.softmax(x, 1, dtype=torch.float32)"]
)
def test_a_softmax_keeps_its_dtype(text):
    trace = record_call("torch", text, "bfloat16")
    (softmax,) = [node for node in calls_of(trace) if node.op == "softmax"]
    assert softmax.feeds["x"].stored.dtype == softmax.outputs["y"].dtype == "float32"
    assert_followed(trace, replays=False)


@pytest.mark.parametrize("ignored", [1, -100])
def test_paddles_loss_with_an_ignored_label_is_recorded_outside_the_model(ignored):
    model, labels = paddle.nn.Linear(3, 4), paddle.to_tensor([2, ignored, 0])
    with opspec_paddle.record(model) as trace:
        loss = paddle.nn.CrossEntropyLoss(ignore_index=ignored)(model(paddle.randn([3, 3])), labels)
        loss.backward()
    last = calls_of(trace)[-1]
    assert (last.function, last.layer) == ("cross_entropy", None)
    assert trace._spool.load(last.outputs["y"]) == loss.numpy()
    assert_followed(trace)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_resizing_picks_the_pixels_that_torch_does(mode):
    with opspec_torch.record(nn.Identity()) as trace:
        for old, new in itertools.product((1, 2, 3, 4, 6, 7, 14), (1, 2, 3, 5, 12, 21)):
            x = torch.arange(float(old), requires_grad=True)
            for shape in ((1, 1, -1), (1, 1, -1, 1)):
                nn.functional.interpolate(x.view(shape), (new, 1)[: len(shape) - 2], mode=mode)
    assert sum(node.op == "resize" for node in trace._nodes) == 84
    assert_followed(trace, replays=False)


class Around(nn.Module):
    def __init__(self, layer, body):
        super().__init__()
        self.layer, self.body = layer, body

    def forward(self, x):
        return self.body(self.layer, x)


def record_around(layer, body):
    torch.manual_seed(0)
    model = Around(layer, body)
    with opspec_torch.record(model) as trace:
        y = model(torch.randn(3, 4, 4, requires_grad=True))
        y.backward(torch.randn_like(y))
    return trace


def _packed(layer, x):
    packed = rnn.pack_padded_sequence(x, torch.tensor([2, 4, 3]), True, enforce_sorted=False)
    return rnn.pad_packed_sequence(layer(packed)[0])[0]


def _clamped_unnoticed(layer, x):
    y = layer(x) * 1
    with torch.no_grad():
        y.clamp_(min=0)
    layer.bias.data[:2] = 3
    return y * layer.bias


def _cleared(layer, x):
    y = layer(x) * 1
    y[0].zero_()
    return y + (layer(x) * 1).zero_()


LAYERS = {
    "packed": (lambda: nn.LSTM(4, 3, bidirectional=True), _packed),
    "dropout between layers": (lambda: nn.GRU(4, 3, 2, dropout=0.5), lambda m, x: m(x)[0]),
    "lazy": (lambda: nn.LazyLinear(3), lambda m, x: m(x)),
    "spectral norm": (lambda: nn.utils.spectral_norm(nn.Linear(4, 4)), lambda m, x: m(x)),
    "checkpoint": (lambda: nn.Linear(4, 4), lambda m, x: checkpoint(m, x, use_reentrant=False)),
    "a write that autograd is unaware of": (lambda: nn.Linear(4, 4), _clamped_unnoticed),
    "a write that autograd follows": (lambda: nn.Linear(4, 4), _cleared),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_torch_layer(name):
    build, body = LAYERS[name]
    trace = record_around(build(), body)
    assert all(node.grad for node in nodes_of(trace, PARAMETER).values() if node.followed)
    assert_followed(trace)


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (torch.lgamma, ["lgamma"]),
        (lambda y: nn.functional.rrelu(y, training=True), ["rrelu_with_noise"]),
        (lambda y: torch.fft.irfft(torch.fft.rfft(y)), ["fft_r2c", "fft_c2r"]),
        (lambda y: y * y.sum().item(), ["item"]),
    ],
)
def test_what_the_spec_lacks_is_opaque_and_keeps_its_inputs(function, names):
    trace = record_around(nn.Linear(4, 4), lambda layer, x: function(layer(x)))
    opaque = [node for node in trace._nodes if node.op == OPAQUE]
    assert [node.function for node in opaque] == list(trace._summary.outside) == names
    assert all(node.feeds for node in opaque)


def test_a_write_by_unseen_code_is_opaque():
    def body(layer, x):
        y = layer(x) * 1
        np.from_dlpack(y.detach())[0] = 7
        return y * 2

    (name,) = record_around(nn.Linear(4, 4), body)._summary.outside
    assert "could not follow" in name


def test_paddles_dropout_shows_its_mask_on_zeros_too():
    model, x = paddle.nn.Dropout(), paddle.zeros([100])
    x.stop_gradient = False
    with opspec_paddle.record(model) as trace:
        model(x).sum().backward()
    (draw,) = [node for node in trace._nodes if node.op == RANDOM]
    assert np.array_equal(trace._spool.load(draw.outputs["y"]), x.grad.numpy() != 0)
