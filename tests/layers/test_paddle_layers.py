import copy
import weakref

import numpy as np
import paddle
import pytest
from paddle import nn

import opspec
import opspec_paddle
from opspec_paddle import ABN, BatchNorm2D, HSwish, InPlaceABN, InPlaceABNSync
from opspec_paddle.layers import functions
from support.layers import LOCAL, Batch
from support.paddle_layers import Static, build, run

pytestmark = pytest.mark.slow


@pytest.fixture(params=["native", "composed"])
def route(request, monkeypatch):
    """Each test runs on our kernels, and as on a device that has none."""
    assert functions._has_kernels(paddle.ones([1]))
    if request.param == "composed":
        monkeypatch.setattr(functions, "_NATIVE", None)
    paddle.seed(0)
    return request.param


def net():
    return nn.Sequential(
        *(nn.Conv2D(2, 4, 3), InPlaceABN(4), nn.Conv2D(4, 4, 1), BatchNorm2D(4), HSwish()),
        *(InPlaceABNSync(4, momentum=None, activation="elu"), ABN(4, activation="relu")),
    )


def train(model, call, batches):
    """Each step's output, then every gradient and the state."""
    found = []
    for x in batches:
        found.append(call(x))
        found[-1].pow(3).mean().backward()
    found += [p.grad for p in model.parameters() if not p.stop_gradient]
    return [tensor.numpy() for tensor in (*found, *model.state_dict().values())]


def assert_alike(found, right):
    for ours, theirs in zip(found, right, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("kind", [InPlaceABN, InPlaceABNSync])
@pytest.mark.parametrize("batch", [*LOCAL, Batch(layout="NHWC")], ids=str)
def test_results_lie_within_the_reference_s_bounds(route, kind, batch):
    batch.assert_right(run(build(kind, batch), batch))


@pytest.mark.parametrize("function", [opspec_paddle.inplace_abn, opspec_paddle.inplace_abn_sync])
@pytest.mark.parametrize("static", [False, True])
def test_the_functions_take_ten_arguments_by_position(route, function, static):
    class Caller(InPlaceABN):
        def forward(self, x):
            state = (self.weight, self.bias, self.running_mean, self.running_var)
            return function(x, *state, True, 0.25, 1e-3, "leaky_relu", 0.3)

    layer = build(Caller, Batch())
    Batch().assert_right(run(layer, Batch(), call=Static(layer) if static else None))


def test_abn_is_batch_norm_with_the_raw_weight(route):
    batch = Batch(activation=None)
    batch.assert_right(run(build(ABN, batch, activation="identity"), batch))
    x = paddle.randn([4, 3])
    plain = ABN(3, activation="none")(x)
    for name, stock in (
        ("relu", nn.ReLU()),
        ("leaky_relu", nn.LeakyReLU(2.0)),
        ("elu", nn.ELU(2.0)),
    ):
        assert_alike([ABN(3, activation=name, activation_param=2.0)(x)], [stock(plain)])


@pytest.mark.parametrize(
    "options", [{}, {"momentum": 0.7, "data_format": "NHWC"}, {"use_global_stats": True}]
)
def test_batch_norm_and_hswish_equal_the_stock_layers(route, options):
    ours = nn.Sequential(BatchNorm2D(3, **options), HSwish())
    stock = nn.Sequential(nn.BatchNorm2D(3, **options), nn.Hardswish())
    stock[0].weight.set_value(np.float32([3.0, -0.5, 1.0]))
    assert ours.set_state_dict(stock.state_dict()) == ([], [])
    batches = [paddle.randn([4, 3, 5, 3]) for _ in range(2)]
    assert_alike(train(ours, ours, batches), train(stock, stock, batches))
    ours.eval(), stock.eval()
    assert_alike([ours(batches[0])], [stock(batches[0])])


def test_momentum_none_averages_all_batches(route):
    layer, batches = InPlaceABN(3, momentum=None), paddle.randn([5, 4, 3])
    for x in batches:
        layer(x.clone())
    right = [batches.mean([0, 1]), batches.var(1).mean(0), 5]
    assert_alike([layer.running_mean, layer.running_var, layer.num_batches_tracked], right)


def test_with_no_running_statistics_eval_uses_the_batch(route):
    layer, x = InPlaceABN(3, track_running_stats=False), paddle.randn([4, 3])
    trained = layer(x.clone())
    layer.eval()
    assert_alike([layer(x)], [trained])
    assert list(layer.state_dict()) == ["weight", "bias"]


@pytest.mark.parametrize("whole", [True, False], ids=["full graph", "default"])
def test_under_to_static_it_trains_alike(route, whole, monkeypatch):
    model = net()
    twin = copy.deepcopy(model)
    static = Static(twin) if whole else paddle.jit.to_static(twin)
    batches = [paddle.randn([3, 2, 6, 5]) for _ in range(3)]
    right, modes, choose = train(model, model, batches), set(), functions._ops_for
    with monkeypatch.context() as patch:
        patch.setattr(
            functions, "_ops_for", lambda x: modes.add(paddle.in_dynamic_mode()) or choose(x)
        )
        assert_alike(train(twin, static, batches), right)
    assert modes == {False}, "no layer fell back to dygraph"
    static.eval(), model.eval()
    assert_alike([static(batches[0])], [model(batches[0])])


def test_a_saved_program_takes_any_batch_size(route, tmp_path):
    model, x = net(), paddle.randn([3, 2, 6, 5])
    model(x)
    model.eval()
    right = model(x)
    paddle.jit.save(model, str(tmp_path / "net"), [paddle.static.InputSpec([None, 2, 6, 5])])
    assert_alike([paddle.jit.load(str(tmp_path / "net"))(x)], [right])


def test_only_the_output_is_kept(route):
    x = paddle.randn([64, 3], requires_grad=True).clone()
    address, alive = x.data_ptr(), weakref.ref(x)
    y = InPlaceABN(3)(x)
    del x
    assert y.data_ptr() == address if route == "native" else alive() is None


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        ([4, 3], {"activation": "relu"}, "relu cannot be inverted"),
        ([4, 3], {"activation_param": 0}, "above 0"),
        ([1, 3, 1, 1], {}, "at least two values"),
        ([4, 3], {}, "leaf"),
    ],
)
def test_misuse_is_refused_before_anything_changes(route, shape, settings, message):
    layer, x = InPlaceABNSync(3), paddle.full(shape, 2.0)
    x.stop_gradient = message != "leaf"
    vars(layer).update(settings)
    with pytest.raises(opspec.SpecError, match=message):
        layer(x)
    assert (x.numpy() == 2).all() and not layer.running_mean.numpy().any()


@pytest.mark.parametrize("needs_gradient", [True, False])
def test_changing_the_output_before_backward_is_an_error(route, needs_gradient):
    y = InPlaceABN(3)(paddle.randn([4, 3], requires_grad=needs_gradient).clone())
    y.add_(paddle.ones_like(y))
    with pytest.raises((RuntimeError, OSError), match="changed in place"):
        y.sum().backward()


@pytest.mark.parametrize("static", [False, True])
def test_paddle_s_augmented_assignment_makes_a_new_tensor(route, static):
    class Shifted(InPlaceABN):
        def forward(self, x):
            y = super().forward(x)
            y += 5
            return y

    layer, right = build(Shifted, Batch()), run(build(InPlaceABN, Batch()), Batch())
    found = run(layer, Batch(), call=Static(layer) if static else None)
    assert_alike([found["grad_x"], found["y"] - 5], [right["grad_x"], right["y"]])
