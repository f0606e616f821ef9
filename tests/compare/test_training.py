"""What a port's training loop may get wrong around the model: its loss and its optimiser."""

import numpy as np
import paddle
import pytest
import torch

import opspec_paddle
import opspec_torch
from support.comparing import images, run_compare
from support.ports import copy_weights

X, LABELS = images(4, 6), np.array([0, 1, 2, 1])
OURS, THEIRS = torch.nn.functional, paddle.nn.functional


@pytest.fixture
def models():
    torch.manual_seed(0)
    pair = [
        nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3)) for nn in (torch.nn, paddle.nn)
    ]
    copy_weights(*pair)
    return pair


@pytest.fixture
def compare(models, capsys, tmp_path):
    """Record `step(logits, labels)` on each side so many times, and compare."""

    def run(*steps, times=1):
        sides = [(opspec_torch, torch.tensor, "a"), (opspec_paddle, paddle.to_tensor, "b")]
        for model, step, (package, tensor, name) in zip(models, steps, sides, strict=True):
            with package.record(model) as trace:
                for _ in range(times):
                    step(model(tensor(X)), tensor(LABELS))
            trace.save(tmp_path / name)
        return run_compare(capsys, tmp_path, tmp_path / "a", tmp_path / "b")

    return run


@pytest.mark.parametrize(
    ("ours", "theirs", "words"),
    [
        ({}, {"reduction": "sum"}, "cross_entropy against cross_entropy(reduction=sum)"),
        ({"label_smoothing": 0.1}, {}, "cross_entropy(label_smoothing=0.1) against cross_entropy"),
        ({"label_smoothing": 0.1}, {"label_smoothing": 0.2}, "(label_smoothing=0.2)"),
        ({"weight": torch.tensor([1.0, 2, 3])}, {}, "cross_entropy(weight) against"),
    ],
)
def test_a_loss_with_other_options_is_a_difference(compare, ours, theirs, words):
    result = compare(torch.nn.CrossEntropyLoss(**ours), paddle.nn.CrossEntropyLoss(**theirs))
    assert (result.code, result.found) == (1, [("attribute", "the loss")]), result.text
    assert words in result.message


def test_the_loss_is_named_before_the_gradients_that_it_spoils(compare):
    result = compare(
        lambda *args: OURS.cross_entropy(*args).backward(),
        lambda *args: THEIRS.cross_entropy(*args, reduction="sum").backward(),
    )
    assert result.found[0] == ("attribute", "the loss"), result.text


def test_a_sum_that_is_divided_again_is_the_same_loss(compare):
    result = compare(
        lambda *args: OURS.cross_entropy(*args).backward(),
        lambda *args: (THEIRS.cross_entropy(*args, reduction="sum") / 4).backward(),
    )
    assert result.code == 0, result.text
    assert "on 2 of 2 results" in result.text


def test_a_loss_that_only_one_side_has_is_listed(compare):
    result = compare(torch.nn.CrossEntropyLoss(), paddle.nn.CrossEntropyLoss(reduction="none"))
    assert result.code == 0, result.text
    assert "the loss of A, as B has none to go with it" in result.report["unchecked"]


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [("SGD", 1e-4, 0.0), ("SGD", 0.0, 1e-4), ("SGD", 1e-4, 1e-4), ("AdamW", 0.01, 0.01)],
)
def test_a_forgotten_weight_decay_is_named(models, compare, name, ours, theirs):
    first = getattr(torch.optim, name)(models[0].parameters(), 0.01, weight_decay=ours)
    second = getattr(paddle.optimizer, name)(
        0.01, parameters=models[1].parameters(), weight_decay=theirs
    )

    def stepping(loss, optimizer, clear):
        return lambda *args: (loss(*args).backward(), optimizer.step(), clear())

    result = compare(
        stepping(torch.nn.CrossEntropyLoss(), first, first.zero_grad),
        stepping(paddle.nn.CrossEntropyLoss(), second, second.clear_grad),
        times=3,
    )
    assert result.code == (ours != theirs), result.text
    if ours != theirs:
        assert f"{'A' if ours else 'B'}'s step takes 1e-06 more of it away" in result.message
