"""`opspec_paddle.assert_modes_agree` on users' own layers."""

import numpy as np
import paddle
import pytest
from paddle import nn

import opspec
from opspec_paddle import assert_modes_agree

pytestmark = pytest.mark.slow

LOSS = nn.CrossEntropyLoss()


def batches(count=3, size=8):
    images = np.random.default_rng(0).standard_normal((count, 4, 3, size, size), np.float32)
    return [(paddle.to_tensor(x), paddle.arange(4)) for x in images]


def around(middle):
    paddle.seed(0)
    stem = nn.Sequential(nn.Conv2D(3, 4, 3), nn.BatchNorm2D(4), nn.ReLU())
    head = nn.Sequential(nn.Flatten(), nn.Linear(144, 4))
    return nn.Sequential(("stem", stem), ("middle", middle), ("head", head))


class Schedule(nn.Layer):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        if self.calls > 2:
            return x * 1.001
        return x


class Reordered(nn.Layer):
    def forward(self, x):
        return x * 3 + x if paddle.in_dynamic_mode() else x * 5 - x


class Applies(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def check(model):
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())
    return assert_modes_agree(model, optimizer, LOSS, batches())


def test_the_stock_resnet50_agrees_bit_for_bit():
    model = paddle.vision.models.resnet50(num_classes=102)
    optimizer = paddle.optimizer.Momentum(0.001, parameters=model.parameters(), weight_decay=1e-4)
    agreement = assert_modes_agree(model, optimizer, LOSS, batches(2, 32))
    assert (agreement.check, agreement.steps) == ("bit for bit", 2)


def test_a_model_in_mid_training_is_left_as_it_was():
    model, data = around(nn.Dropout()), batches()
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
    LOSS(model(data[0][0]), data[0][1]).backward()
    optimizer.step()

    def penalised(logits, labels):
        return LOSS(logits, labels) + model.head[1].weight.square().sum()

    def snapshot():
        held = [*model.state_dict().values(), *optimizer.state_dict().values()]
        held += [p.grad for p in model.parameters() if not p.stop_gradient]
        paddle.seed(5)
        return [tensor.numpy().copy() for tensor in held], model.training

    before, draw = snapshot(), paddle.rand([3]).numpy()
    paddle.seed(5)
    assert assert_modes_agree(model, optimizer, penalised, data).check == "bit for bit"
    np.testing.assert_equal((paddle.rand([3]).numpy(), snapshot()), (draw, before))


def test_the_optimisers_own_state_is_used():
    model = around(nn.Identity())
    optimizer = paddle.optimizer.Momentum(parameters=model.parameters())
    images, labels = batches()[0]
    LOSS(model(images), labels).backward()
    optimizer.step()
    for velocity in optimizer.state_dict().values():
        velocity.set_value(np.full(velocity.shape, np.nan, "float32"))
    with pytest.raises(AssertionError, match=r"the updated .* holds NaN"):
        assert_modes_agree(model, optimizer, LOSS, batches())


@pytest.mark.parametrize("decorated", [False, True])
def test_a_frozen_branch_is_named(decorated):
    middle = paddle.jit.to_static(Schedule(), full_graph=True) if decorated else Schedule()
    with pytest.raises(AssertionError, match="at step 3, first in the output of layer middle"):
        check(around(middle))


def test_rounding_passes():
    assert check(around(Reordered())).check == "float64"


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / 255.0 + 0.1,
        lambda x: (x + 1) ** 0.3,
        lambda x: x.clip(0.1, 0.7) * paddle.full_like(x, 0.3),
    ],
)
def test_scalars_that_the_graph_holds_in_float32_are_rounding(function):
    assert check(around(nn.Sequential(Applies(function), Reordered()))).check == "float64"


def test_a_small_fault_is_caught_beside_such_a_scalar():
    def nudged(x):
        return (x + 1) ** 0.3 * (1.0 if paddle.in_dynamic_mode() else 1.00002)

    with pytest.raises(AssertionError, match="at step 1, first in the output of layer middle"):
        check(around(Applies(nudged)))


def test_arithmetic_with_scalars_leaves_the_gradients_check_sharp():
    def leaks(x):
        x = x / 3.0
        frozen = paddle.assign(x)
        frozen.stop_gradient = True
        return x if paddle.in_dynamic_mode() else x + (x - frozen) * 1e-4

    with pytest.raises(AssertionError, match="first in the backward pass of layer middle"):
        check(around(Applies(leaks)))


def test_a_fault_that_does_not_happen_again_is_not_rounding():
    factors = [1.25]

    def once(x):
        return x * factors.pop() if factors and not paddle.in_dynamic_mode() else x

    with pytest.raises(AssertionError, match=r"(?s)at step 1, .*no single layer is wrong"):
        check(around(Applies(paddle.jit.not_to_static(once))))


def test_a_to_static_that_is_switched_off_fails():
    paddle.jit.enable_to_static(False)
    try:
        with pytest.raises(AssertionError, match="ran the model in dygraph"):
            check(around(nn.Identity()))
    finally:
        paddle.jit.enable_to_static(True)


def test_autocast_inside_the_model_is_judged_where_the_processor_can_run_it(monkeypatch):
    class Mixed(nn.Sequential):
        def forward(self, x):
            with paddle.amp.auto_cast(dtype="bfloat16"):
                return self[2](self[1](self[0](x)) @ paddle.eye(16))

    paddle.seed(0)
    model = Mixed(nn.Linear(8, 16), nn.Sequential(nn.LayerNorm(16), Reordered()), nn.Linear(16, 4))
    model[2].weight.stop_gradient = True
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
    data = [(paddle.randn([4, 8]), paddle.arange(4))]
    if paddle.base.core.supports_bfloat16():
        assert assert_modes_agree(model, optimizer, LOSS, data, strict=True).check == "float64"
    monkeypatch.setattr(paddle.base.core, "supports_bfloat16", lambda: False)
    with pytest.raises(opspec.Unsupported, match="would end the process"):
        assert_modes_agree(model, optimizer, LOSS, data)


def test_inference_needs_no_optimiser_and_takes_the_users_own_compiler():
    def static(layer):
        return paddle.jit.to_static(layer, full_graph=True, backend=None)

    assert assert_modes_agree(around(Reordered()), None, None, batches(2)).steps == 2
    faulty = around(Applies(lambda x: x if paddle.in_dynamic_mode() else x * 1.01))
    with pytest.raises(AssertionError, match="the compiled model differs from dygraph at step 1"):
        assert_modes_agree(faulty, None, None, batches(1), mode=static)
