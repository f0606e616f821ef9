"""Paddle's own models against torch.nn ports that hold the same weights."""

import numpy as np
import paddle
import pytest
import torch

from support import ports
from support.comparing import images

pytestmark = pytest.mark.slow


def build(name):
    torch.manual_seed(0)
    if name == "resnet18":
        stock, port = paddle.vision.models.resnet18(num_classes=10), ports.resnet(18, 10)
    else:
        stock = paddle.vision.models.mobilenet_v3_small(num_classes=10)
        stock.classifier[2].p = 0.0
        port = ports.mobilenet_v3(stock)
    ports.copy_weights(ports.randomise_norms(port), stock)
    return port, stock


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3"])
def test_eval_mode_is_only_rounding(name, compare_models):
    port, stock = build(name)
    stock.eval()
    result = compare_models(port.eval(), stock, images(2, 3, 32, 32))
    assert (result.code, result.found, result.report["notes"]) == (0, [], []), result.text
    assert 0 < result.report["largest_share"] <= 1
    assert "on 1 of 1 result" in result.text


@pytest.mark.parametrize(("name", "norms"), [("resnet18", 20), ("mobilenet_v3", 34)])
def test_training_names_the_biased_variance_and_nothing_else(name, norms, compare_models):
    result = compare_models(*build(name), images(4, 3, 48, 48), labels=np.arange(4))
    assert result.code == 1
    assert [kind for kind, _ in result.found] == ["convention"] * norms, result.text
    assert result.message.startswith("B stores the biased running variance")
    assert "parameters compared" in result.text


def test_the_biased_variance_can_be_accepted(compare_models):
    port, stock = torch.nn.Sequential(torch.nn.BatchNorm2d(3)), paddle.nn.BatchNorm2D(3)
    models, flags = (port, paddle.nn.Sequential(stock)), ("--accept", "biased-variance")
    result = compare_models(*models, images(2, 3, 4, 4), flags=flags)
    assert (result.code, list(result.report["accepted"])) == (0, ["biased-variance"]), result.text
    assert "rounding and the accepted biased-variance" in result.text
    port[0].eps = 0.01
    assert compare_models(*models, images(2, 3, 4, 4), flags=flags).code == 1
