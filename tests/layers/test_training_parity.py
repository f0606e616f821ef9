"""Whole training runs from the same weights. They use float64, where no ReLU flips by rounding."""

import functools

import numpy as np
import pytest
import torch
from torch import nn

import opspec
import opspec_torch
from support.layers import example

pytestmark = pytest.mark.slow

BACKENDS = ("numpy", "torch", "paddle", "jax")
NESTEROV = {"lr": 0.01, "momentum": 0.9, "nesterov": True, "weight_decay": 1e-3}


def stock_linear_net():
    return nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 4))


def linear_net(ops, state, x):
    hidden = ops.linear(x, state["0.weight"], state["0.bias"])
    return ops.linear(hidden, state["1.weight"], state["1.bias"]), {}


def stock_conv_net(activation=nn.ReLU):
    return nn.Sequential(
        *(nn.Conv2d(2, 5, (3, 5), (2, 1), (1, 2)), nn.BatchNorm2d(5), activation()),
        *(nn.Conv2d(5, 4, (3, 5), (1, 3), (0, 1)), nn.BatchNorm2d(4), activation()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
    )


def conv_net(ops, state, x, activation="relu"):
    running = {}
    for conv, norm, stride, padding in ((0, 1, (2, 1), (1, 2)), (3, 4, (1, 3), (0, 1))):
        weight, bias = state[f"{conv}.weight"], state[f"{conv}.bias"]
        x = ops.conv2d(x, weight, bias, stride=stride, padding=padding)
        keys = [f"{norm}.{key}" for key in ("weight", "bias", "running_mean", "running_var")]
        x, *new = ops.batch_norm(x, *(state[key] for key in keys), training=True)
        running |= dict(zip(keys[2:], new, strict=True))
        x = getattr(ops, activation)(x)
    return ops.global_avg_pool2d(x), running


class ComposedHSwish(nn.Module):
    def forward(self, x):
        return x * torch.clamp(x + 3, 0, 6) / 6


NETS = {
    "linear": (stock_linear_net, linear_net, (16, 6), 800),
    "conv": (stock_conv_net, conv_net, (6, 2, 9, 14), 10),
    "hswish": (
        functools.partial(stock_conv_net, ComposedHSwish),
        functools.partial(conv_net, activation="hswish"),
        (6, 2, 9, 14),
        10,
    ),
}


@functools.cache
def call(net):
    """The first weights, and four batches that are used in turn."""
    build, _, shape, _ = NETS[net]
    rng = np.random.default_rng(0)
    weights = {
        key: rng.uniform(0.5, 1.5, t.shape) if "var" in key else rng.normal(0, 0.7, t.shape)
        for key, t in build().state_dict().items()
        if t.is_floating_point()
    }
    return weights, [(rng.normal(size=shape), rng.integers(4, size=shape[0])) for _ in range(4)]


def train_module(net, model):
    weights, batches = call(net)
    model.double().load_state_dict({key: torch.tensor(value) for key, value in weights.items()})
    optimizer, losses = torch.optim.SGD(model.parameters(), **NESTEROV), []
    for step in range(NETS[net][3]):
        x, labels = map(torch.tensor, batches[step % 4])
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return {key: model.state_dict()[key].numpy() for key in weights} | {"losses": np.array(losses)}


@functools.cache
def train_stock(net):
    return train_module(net, NETS[net][0]())


def train_on_ops(net, ops):
    weights, batches = call(net)
    state = {key: ops.from_numpy(value.copy()) for key, value in weights.items()}
    running = {key: state.pop(key) for key in weights if "running" in key}
    batches = [(ops.from_numpy(x), ops.from_numpy(labels)) for x, labels in batches]

    @ops.value_and_grad
    def gradient(state, running, x, labels):
        logits, running = NETS[net][1](ops, state | running, x)
        return ops.cross_entropy(logits, labels), running

    if ops.backend.framework == "jax":
        gradient = ops.compile(gradient)
    losses, velocity = [], None
    for step in range(NETS[net][3]):
        (loss, running), grads = gradient(state, running, *batches[step % 4])
        state, velocity = ops.sgd_step(state, grads, velocity, **NESTEROV)
        losses.append(ops.to_numpy(loss))
    found = {key: ops.to_numpy(value) for key, value in (state | running).items()}
    return found | {"losses": np.array(losses)}


def assert_same_run(found, net):
    stock = train_stock(net)
    assert found.keys() == stock.keys()
    for key, value in stock.items():
        np.testing.assert_allclose(found[key], value, rtol=0, atol=1e-10, err_msg=key)
    assert all(np.abs(stock[key] - first).max() > 1e-5 for key, first in call(net)[0].items())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("net", ["linear", "conv"])
def test_a_net_on_ops_trains_as_stock_torch_does(net, backend):
    assert_same_run(train_on_ops(net, opspec.load(backend)), net)


@pytest.mark.parametrize("backend", ["numpy", "torch-native", "paddle-native", "jax-native"])
def test_hswish_trains_as_its_composed_formula_does(backend):
    assert_same_run(train_on_ops("hswish", opspec.load(backend)), "hswish")


def test_the_hswish_layer_trains_as_its_composed_twin_does():
    assert_same_run(train_module("hswish", stock_conv_net(opspec_torch.HSwish)), "hswish")


def test_a_net_with_the_hswish_layer_passes_gradcheck():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 2, 2), opspec_torch.BatchNorm2d(2), opspec_torch.HSwish())
    nn.init.constant_(model[1].weight, 3.0)  # reaches all three pieces of hswish
    x = torch.randn(2, 1, 4, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(model.double(), x)


def test_numpy_alone_learns_the_digits():
    assert example("digits").train("numpy")[1] > 0.95


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_the_digits_classifier_starts_alike_everywhere(backend):
    train = example("digits").train
    np.testing.assert_allclose(train(backend, 5)[0], train("numpy", 5)[0], rtol=1e-4)
