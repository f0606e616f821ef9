"""Mistakes planted in a Paddle port are each named, alone and at the right layer."""

import numpy as np
import paddle
import pytest
import torch

from support.comparing import images
from support.ports import copy_weights, randomise_norms

X = images(4, 3, 13, 13)
LABELS = np.arange(4)


class Original(torch.nn.Module):
    def __init__(self):
        super().__init__()
        nn = torch.nn
        self.conv1, self.bn1, self.act1 = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True)
        self.pad, self.pool = nn.ReflectionPad2d((1, 2, 2, 1)), nn.MaxPool2d(3, 2)
        self.conv2, self.bn2, self.act2 = (
            nn.Conv2d(8, 8, 3, 1, 1),
            nn.BatchNorm2d(8),
            nn.Hardswish(),
        )
        self.conv3, self.gate = nn.Conv2d(8, 8, 1), nn.Hardsigmoid()
        self.fc1, self.drop, self.fc2 = nn.Linear(8, 8), nn.Dropout(0.5), nn.Linear(8, 5)

    def forward(self, x):
        x = self.pool(self.pad(self.act1(self.bn1(self.conv1(x)))))
        x = x + self.conv3(self.act2(self.bn2(self.conv2(x))))
        x = self.fc1((x * self.gate(x)).mean((2, 3)))
        return self.fc2(self.drop(x))


class Port(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        nn = paddle.nn
        self.c1, self.n1, self.a1 = nn.Conv2D(3, 8, 3), nn.BatchNorm2D(8), nn.ReLU()
        self.border, self.shrink = nn.Pad2D([1, 2, 2, 1], "reflect"), nn.MaxPool2D(3, 2)
        self.c2, self.n2, self.a2 = nn.Conv2D(8, 8, 3, 1, 1), nn.BatchNorm2D(8), nn.Hardswish()
        self.c3, self.gate = nn.Conv2D(8, 8, 1), nn.Hardsigmoid()
        self.l1, self.drop, self.l2 = nn.Linear(8, 8), nn.Dropout(0.5), nn.Linear(8, 5)
        self.join, self.finish = (lambda x, branch: branch + x), (lambda y: y)

    def forward(self, x):
        x = self.shrink(self.border(self.a1(self.n1(self.c1(x)))))
        x = self.join(x, self.c3(self.a2(self.n2(self.c2(x)))))
        x = self.l1(paddle.nn.functional.adaptive_avg_pool2d(self.gate(x) * x, 1).flatten(1))
        return self.finish(self.l2(self.drop(x)))


@pytest.fixture
def models():
    torch.manual_seed(0)
    original, port = randomise_norms(Original()).eval(), Port()
    copy_weights(original, port)
    port.eval()
    return original, port


def sets(path, value):
    def plant(port):
        *owners, name = path.split(".")
        for owner in owners:
            port = getattr(port, owner)
        assert hasattr(port, name)
        port.__dict__[name] = value
        if name in port._sub_layers:
            port._sub_layers[name] = value if isinstance(value, paddle.nn.Layer) else None

    return plant


def changes(path, change):
    def plant(port):
        tensor = port.state_dict()[path]
        tensor.set_value(np.ascontiguousarray(change(tensor.numpy())))

    return plant


def swap_statistics(port):
    port.n2.weight, port.n2._variance = port.n2._variance, port.n2.weight


def hardsigmoid_of_slope(slope):
    return lambda x: paddle.nn.functional.hardsigmoid(x, slope)


MISTAKES = {
    "eps": (sets("n2._epsilon", 1e-3), "attribute", "bn2", "eps 1e-05 against 0.001"),
    "eps within rounding": (sets("n2._epsilon", 1.001e-5), "attribute", "bn2", "against 1.001e-05"),
    "pad order": (
        sets("border.padding", [2, 1, 1, 2]),
        "attribute",
        "pad",
        "(2, 1), (1, 2)) against",
    ),
    "pad mode": (sets("border._mode", "replicate"), "attribute", "pad", "reflect against edge"),
    "ceil mode": (sets("shrink.ceil_mode", True), "attribute", "pool", "ceil_mode False against"),
    "transposed": (changes("l1.weight", np.transpose), "weights", "fc1", "weight is transposed"),
    "scaled": (changes("c2.weight", lambda w: w * 1.001), "weights", "conv2", "scaled by 1.001"),
    "permuted": (changes("c3.weight", lambda w: np.roll(w, 1, 0)), "weights", "conv3", "permuted"),
    "flipped": (changes("c2.weight", lambda w: w[..., ::-1, ::-1]), "weights", "conv2", "flipped"),
    "not loaded": (changes("n1._mean", np.zeros_like), "weights", "bn1", "all zeros in B"),
    "swapped": (swap_statistics, "weights", "bn2", "weight is swapped with running_var"),
    "no activation": (
        sets("a2", lambda x: x),
        "wiring",
        "act2",
        "only in A, between bn2 and conv3",
    ),
    "other activation": (sets("a2", paddle.nn.ReLU()), "wiring", "act2", "hswish against relu"),
    "no residual": (sets("join", lambda x, y: y), "wiring", "add #1", "add runs only in A"),
    "extra softmax": (sets("finish", paddle.nn.Softmax()), "wiring", "softmax #1", "only in B"),
    "norm in training": (lambda port: port.n2.train(), "attribute", "bn2", "training in B"),
    "dropout in training": (lambda port: port.drop.train(), "attribute", "drop", "only in B"),
    "slope": (sets("gate", hardsigmoid_of_slope(0.167)), "attribute", "gate", "against 0.167"),
    "after the last op": (sets("finish", lambda y: y * 2), "attribute", "mul #2", "twice A's"),
}


def test_the_faithful_port_is_only_rounding(models, compare_models):
    result = compare_models(*models, X, labels=LABELS)
    assert (result.code, result.report["verdict"]) == (0, "rounding"), result.text
    assert "the gradients of 14 parameters compared" in result.text
    assert result.report["unchecked"] == []


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named_at_its_layer(name, models, compare_models):
    plant, kind, layer, words = MISTAKES[name]
    plant(models[1])
    result = compare_models(*models, X)
    assert (result.code, set(result.found)) == (1, {(kind, layer)}), result.text
    assert words in result.message


@pytest.mark.parametrize("name", [None, "eps", "transposed", "no activation", "extra softmax"])
def test_traces_that_hold_no_graph_are_aligned_call_by_call(name, models, compare_models, no_graph):
    if name:
        MISTAKES[name][0](models[1])
    result = compare_models(*models, X, labels=LABELS)
    assert result.found[:1] == ([MISTAKES[name][1:3]] if name else []), result.text
    assert "pairs of calls aligned" in result.text


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: x[:, ::-1].copy(), "RGB against BGR"),
        (lambda x: x / 255, "(1/255)"),
        (lambda x: x * 2 - 1, "scaled by 2 and shifted by -1"),
        (lambda x: x.swapaxes(2, 3).copy(), "transposed"),
        (lambda x: x[:2], "shape [4, 3, 13, 13] against [2, 3, 13, 13]"),
    ],
)
def test_another_input_is_explained(change, words, models, compare_models):
    result = compare_models(*models, X, change(X))
    assert result.found == [("input", "conv1")], result.text
    assert words in result.message


def test_momentum_is_a_difference_only_in_training(models, compare_models):
    original, port = models
    port.n2._momentum = 0.1
    result = compare_models(original, port, X)
    assert result.code == 0
    assert "momentum 0.1 against 0.9" in result.report["notes"][0]

    original.bn2.train()
    port.n2.train()
    result = compare_models(original, port, X)
    assert result.found == [("attribute", "bn2"), ("convention", "bn2")]
    assert "momentum 0.1 against 0.9" in result.message


def test_independent_mistakes_are_all_listed_in_order(models, compare_models):
    for name in ("transposed", "eps", "ceil mode"):
        MISTAKES[name][0](models[1])
    result = compare_models(*models, X)
    assert result.found == [("attribute", "pool"), ("attribute", "bn2"), ("weights", "fc1")]


def test_a_kernel_fault_names_its_side(models, compare_models, monkeypatch):
    stock = paddle._C_ops.hardswish
    monkeypatch.setattr(paddle._C_ops, "hardswish", lambda x: stock(x) * 1.00001)
    result = compare_models(*models, X)
    assert result.found == [("kernel", "a2")], result.text
    assert result.report["differences"][0]["side"] == "B"


@pytest.mark.parametrize(
    ("join", "layer", "words"),
    [
        (lambda x, branch: branch + x.detach(), "pool", "detached before add #1, only in B"),
        (lambda x, branch: branch.detach() + x, "conv3", "detached before add #1, only in B"),
    ],
)
def test_a_detach_shows_in_the_backward_pass(join, layer, words, models, compare_models):
    models[1].join = join
    result = compare_models(*models, X, labels=LABELS)
    assert result.found == [("wiring", layer)], result.text
    assert words in result.message
