"""Two ways of writing one function compare as rounding, and a slip in either still shows."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import opspec
import opspec_torch
from support.comparing import images

X = images(2, 4, 8, 8)
W, V = (torch.tensor(images(4, 4, 3, 3, seed=seed)) / 6 for seed in (1, 2))
BIAS, MEAN, SCALE = (torch.tensor(images(4, seed=seed)) for seed in (3, 4, 5))
VAR = MEAN.square() + 0.5
HEAD = torch.tensor(images(3, 256, seed=6)) / 16


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def conv(x, weight=W, bias=None):
    return F.conv2d(x, weight, bias, padding=1)


def norm(x):
    return F.batch_norm(x, MEAN, VAR, SCALE, BIAS)


def folded(x, eps=1e-5):
    gain = SCALE / (VAR + eps).sqrt()
    return conv(x, W * gain.view(4, 1, 1, 1), BIAS - MEAN * gain)


def branches(x, order):
    first, second = (conv(x, weight).relu() for weight in (W, V)[::order])
    return [first, second][::order]


def attention(x, scale):
    x = x.flatten(2)
    mask = torch.full((4, 4), -1e9).triu(1)
    return (x @ x.mT * scale + mask).softmax(-1)


def channels_last(x, transpose):
    x = opspec.conv2d(x.permute(0, 2, 3, 1), W, padding=1, layout="NHWC")
    x = opspec.pad(opspec.relu(x), ((0, 0), (1, 0), (0, 1), (0, 0)))
    return conv(transpose(opspec.softmax(x)), V)


NHWC_HEAD = HEAD.view(3, 4, 8, 8).permute(0, 2, 3, 1).flatten(1)

# One function, another way to write it, that way with a slip, and the kind of the slip.
REWRITES = {
    "separate pad": (
        lambda x: conv(x),
        lambda x: F.conv2d(F.pad(x, (1, 1, 1, 1)), W),
        lambda x: F.conv2d(F.pad(x, (2, 0, 2, 0)), W),
        "attribute",
    ),
    "folded norm": (
        lambda x: conv(norm(conv(x)).relu(), V),
        lambda x: conv(folded(x).relu(), V),
        lambda x: conv(folded(x, eps=1e-3).relu(), V),
        "attribute",
    ),
    "separate bias": (
        lambda x: conv(x, W, BIAS).relu(),
        lambda x: (conv(x) + BIAS.view(4, 1, 1)).relu(),
        lambda x: conv(x).relu(),
        "weights",
    ),
    "spelled-out hswish": (
        lambda x: conv(F.hardswish(conv(x)), V),
        lambda x: conv((y := conv(x)) * F.relu6(y + 3) / 6, V),
        lambda x: conv((y := conv(x)) * F.relu(y + 3).clamp(max=4) / 6, V),
        "wiring",
    ),
    "fused activation": (
        lambda x: F.leaky_relu(F.batch_norm(conv(x), MEAN, VAR, None, BIAS), 0.1),
        lambda x: opspec.inplace_abn(
            conv(x), None, BIAS, MEAN, VAR, training=False, activation_param=0.1
        )[0],
        lambda x: opspec.inplace_abn(conv(x), None, BIAS, MEAN, VAR, training=False)[0],
        "attribute",
    ),
    "pool before relu": (
        lambda x: conv(F.max_pool2d(conv(x).relu(), 2), V),
        lambda x: conv(F.max_pool2d(conv(x), 2).relu(), V),
        lambda x: conv(F.max_pool2d(conv(x), 2), V),
        "wiring",
    ),
    "reordered branches": (
        lambda x: torch.cat(branches(x, 1), 1).sigmoid(),
        lambda x: torch.cat(branches(x, -1), 1).sigmoid(),
        lambda x: torch.cat(branches(x, -1)[::-1], 1).sigmoid(),
        "wiring",
    ),
    "two outputs": (
        lambda x: branches(x, 1),
        lambda x: branches(x, -1),
        lambda x: branches(x, -1)[::-1],
        "wiring",
    ),
    "channels last": (
        lambda x: conv(F.pad(conv(x).relu(), (0, 1, 1, 0)).softmax(1), V),
        lambda x: channels_last(x, lambda y: y.permute(0, 3, 1, 2)),
        lambda x: channels_last(x, lambda y: y.reshape(2, 4, 9, 9)),
        "wiring",
    ),
    "flattened in another order": (
        lambda x: F.linear(conv(x).flatten(1), HEAD),
        lambda x: F.linear(conv(x).permute(0, 2, 3, 1).flatten(1), NHWC_HEAD),
        lambda x: F.linear(conv(x).permute(0, 2, 3, 1).flatten(1), HEAD),
        "wiring",
    ),
    "masked attention": (
        lambda x: attention(x, 1 / 64),
        lambda x: attention(x / 3, 9 / 64),
        lambda x: attention(x, 1.001 / 64),
        "attribute",
    ),
    "a difference that zero weights hide": (
        lambda x: conv(conv(x).relu(), W * 0, BIAS),
        lambda x: conv(conv(x).clamp(min=0), W * 0, BIAS),
        lambda x: conv(conv(x), W * 0, BIAS),
        "wiring",
    ),
}


@pytest.mark.parametrize("name", REWRITES)
def test_a_rewrite_is_rounding_and_a_slip_in_it_is_not(name, compare_models):
    plain, rewritten, slipped, kind = REWRITES[name]
    for step in (1, -1):
        result = compare_models(*[Model(plain), Model(rewritten)][::step], X)
        assert result.code == 0, result.text
        result = compare_models(*[Model(plain), Model(slipped)][::step], X)
        assert result.code == 1 and result.found[0][0] == kind, result.text


@pytest.mark.parametrize("name", REWRITES)
def test_so_it_is_without_a_graph(name, compare_models, no_graph):
    plain, *others, _ = REWRITES[name]
    assert [compare_models(Model(plain), Model(other), X).code for other in others] == [0, 1]


def test_other_dtypes_are_each_judged_by_their_own_bounds(compare_models):
    def model(dtype):
        return Model(lambda x: conv(conv(x.to(dtype), W.to(dtype)).tanh(), V.to(dtype)))

    result = compare_models(model(torch.float64), model(torch.bfloat16), X)
    assert result.code == 0, result.text
    assert "float64 against bfloat16" in result.text


def test_an_overflow_on_one_side_is_not_rounding(compare_models):
    def model(dtype):
        return Model(lambda x: (x.to(dtype) + x.to(dtype)).relu())

    result = compare_models(model(torch.float32), model(torch.float16), np.float32([1, 40000]))
    assert result.found == [("overflow", "add #1")], result.text


@pytest.mark.parametrize("optimiser", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize(("rate", "found"), [(0.01, []), (0.02, [("weights", "0")])])
def test_two_training_steps(optimiser, rate, found, compare, tmp_path):
    for name, dtype, lr in (("a", torch.float32, 0.01), ("b", torch.float64, rate)):
        torch.manual_seed(0)
        nn = torch.nn
        layers = [nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3)]
        model = nn.Sequential(*layers).to(dtype)
        steps = optimiser(model.parameters(), lr=lr)
        with opspec_torch.record(model) as trace:
            for _ in range(2):
                steps.zero_grad()
                F.cross_entropy(model(torch.tensor(X, dtype=dtype)), torch.arange(2)).backward()
                steps.step()
        trace.save(tmp_path / name)
    result = compare(tmp_path / "a", tmp_path / "b")
    assert result.found[:1] == found, result.text
    assert not found or "updated differently after the pass before: the step is scaled by 2" in (
        result.message
    )


def test_an_activation_missing_at_the_end_of_a_model_on_ops(compare, tmp_path):
    ops = opspec.load("numpy")
    for name, finish in (("a", ops.relu), ("b", np.asarray)):
        with opspec.record(ops) as trace:
            finish(ops.conv2d(X, W.numpy()))
        trace.save(tmp_path / name)
    assert compare(tmp_path / "a", tmp_path / "b").found == [("wiring", "relu #1")]
