import copy
import inspect
import pickle
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import opspec
import opspec_torch
from opspec_torch import ABN, BatchNorm2d, HSwish, InPlaceABN, InPlaceABNSync
from opspec_torch.layers import functions
from support.layers import LOCAL, Batch, example
from support.torch_layers import build, run

pytestmark = pytest.mark.slow


@pytest.fixture(params=["native", "composed"])
def route(request, monkeypatch):
    """Each test runs on our kernels, and as on a device that has none."""
    assert "cpu" in functions._NATIVE_DEVICES
    if request.param == "composed":
        monkeypatch.setattr(functions, "_NATIVE_DEVICES", ())
    torch.manual_seed(0)
    torch.compiler.reset()
    return request.param


def net():
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3), InPlaceABN(4), nn.Conv2d(4, 4, 1), BatchNorm2d(4), HSwish()),
        *(
            InPlaceABNSync(4, momentum=None, activation="elu"),
            ABN(4, momentum=None, activation="elu"),
        ),
    )


def train(model, call, batches):
    """Each step's output, then every gradient and the state."""
    found = []
    for x in batches:
        found.append(call(x))
        found[-1].float().pow(3).mean().backward()
    return found, [p.grad for p in model.parameters()], list(model.state_dict().values())


def test_signatures_and_state_keys_are_those_of_the_inplace_abn_package():
    def defaults(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    required = inspect.Parameter.empty
    activation = [("activation", "leaky_relu"), ("activation_param", 0.01)]
    layer = [("num_features", required), ("eps", 1e-5), ("momentum", 0.1), ("affine", True)]
    layer += [("track_running_stats", True), *activation]
    assert defaults(ABN) == defaults(InPlaceABN) == layer
    assert defaults(InPlaceABNSync) == [*layer, ("group", None)]
    keys = ["weight", "bias", "running_mean", "running_var"]
    function = [(name, required) for name in ("x", *keys)]
    function += [("training", True), ("momentum", 0.1), ("eps", 1e-5), *activation]
    assert defaults(opspec_torch.inplace_abn) == function
    assert defaults(opspec_torch.inplace_abn_sync) == [*function, ("group", None)]
    assert list(InPlaceABNSync(2).state_dict()) == [*keys, "num_batches_tracked"]


def test_a_checkpoint_with_no_batch_count_loads():
    state = nn.Sequential(InPlaceABN(2)).state_dict()
    del state["0.num_batches_tracked"]
    state["0.weight"] += 2
    model = nn.Sequential(InPlaceABN(2))
    model.load_state_dict(state)
    assert model[0].weight.tolist() == [3, 3] and "0.num_batches_tracked" not in state


@pytest.mark.parametrize("kind", [InPlaceABN, InPlaceABNSync])
@pytest.mark.parametrize("batch", LOCAL, ids=str)
def test_results_lie_within_the_reference_s_bounds(route, kind, batch):
    batch.assert_right(run(build(kind, batch), batch))


VIEWS = {
    "dense": torch.clone,
    "channels-last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "view": lambda x: x.flatten().clone().view_as(x),
    "slice": lambda x: torch.cat([x, x], 1)[:, :3],
    "transposed": lambda x: x.mT.contiguous().mT,
}


@pytest.mark.parametrize("function", [opspec_torch.inplace_abn, opspec_torch.inplace_abn_sync])
@pytest.mark.parametrize("view", VIEWS)
def test_the_function_overwrites_and_returns_its_input(route, function, view):
    layer = build(InPlaceABN, Batch())

    def call(x):
        state = (layer.weight, layer.bias, layer.running_mean, layer.running_var)
        assert function(x, *state, True, 0.25, 1e-3, "leaky_relu", 0.3) is x
        return x

    Batch().assert_right(run(layer, Batch(), call=call, prepare=VIEWS[view]))


def test_an_input_that_cannot_be_overwritten_is_left_alone(route):
    layer = build(InPlaceABN, Batch())
    Batch().assert_right(run(layer, Batch(), prepare=lambda x: torch.cat([x, x]).chunk(2)[1]))
    with torch.inference_mode():
        frozen = torch.randn(4, 3)
    for x in (torch.randn(4, 1).expand(4, 3), torch.randn(6).unfold(0, 3, 1), frozen):
        before = x.clone()
        assert_close(layer(x), layer(x.clone()))
        assert torch.equal(x, before)


@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"track_running_stats": False}])
@pytest.mark.parametrize(
    ("activation", "stock"),
    [("relu", nn.ReLU()), ("leaky_relu", nn.LeakyReLU(0.2)), ("elu", nn.ELU(0.2)), (None, None)],
)
def test_abn_and_batch_norm_equal_the_stock_layers(route, options, activation, stock):
    ours = BatchNorm2d(3, **options)
    if activation:
        ours = ABN(3, activation=activation, activation_param=0.2, **options)
    twin = nn.Sequential(nn.BatchNorm2d(3, **options), stock or nn.Identity())
    for layer in (ours, twin[0]):
        layer.double().weight.data = torch.tensor([1.5, -0.5, 0.0]).double()
    batches = torch.randn(3, 4, 3, 2, 5).double()
    for mode in (True, False):
        assert_close(train(ours.train(mode), ours, batches), train(twin.train(mode), twin, batches))


def test_momentum_none_averages_all_batches(route):
    layer, batches = InPlaceABN(3, momentum=None), torch.randn(5, 4, 3)
    for x in batches:
        layer(x.clone())
    assert_close(layer.running_mean, batches.mean((0, 1)))
    assert_close(layer.running_var, batches.var(1).mean(0))
    assert layer.num_batches_tracked == 5


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("activation", ["leaky_relu", "elu", "identity"])
def test_gradcheck(route, training, activation):
    def function(x, weight, bias):
        running = torch.zeros(2).double(), torch.ones(2).double()
        return opspec_torch.inplace_abn(
            x.clone(), weight, bias, *running, training, activation=activation
        )

    inputs = torch.randn(3, 2, 2), torch.tensor([0.7, -1.2]), torch.randn(2)
    assert torch.autograd.gradcheck(function, [t.double().requires_grad_() for t in inputs])


def test_a_stack_keeps_at_most_55_percent_for_backward(route):
    script, x = example("layer_memory"), torch.randn(2, 8, 32, 32)
    ours, stock = (script.bytes_kept(script.stack(n, 8), x) for n in (InPlaceABN, script.stock))
    assert 0.5 * stock < ours <= 0.55 * stock
    assert script.bytes_kept(HSwish(), x.requires_grad_()) == x.nbytes


def test_the_measuring_script_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--batch", "2", "--size", "32", "--steps", "1"])
    monkeypatch.setattr(script := example("layer_memory"), "BLOCKS", (2, 1))
    script.main()
    assert capsys.readouterr().out.count("% |\n") == 4


def test_autocast_and_channels_last(route):
    model, batches = net(), torch.randn(2, 4, 2, 9, 9)
    twin = copy.deepcopy(model).to(memory_format=torch.channels_last)

    def mixed(x):
        with torch.autocast("cpu", torch.bfloat16):
            return twin(x.contiguous(memory_format=torch.channels_last))

    outputs, gradients, state = train(twin, mixed, batches)
    assert outputs[0].dtype == torch.bfloat16
    assert outputs[0].is_contiguous(memory_format=torch.channels_last)
    assert all(g.dtype == torch.float32 and g.isfinite().all() for g in gradients)
    right = train(model, model, batches)
    assert_close((outputs, state), right[::2], rtol=0.1, atol=0.1, check_dtype=False)


def test_compiled_whole_it_trains_alike(route):
    model = net().double()
    twin = copy.deepcopy(model)
    batches = [torch.randn(size, 2, 6, 5).double() for size in (3, 3)]
    compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
    assert_close(train(twin, compiled, batches), train(model, model, batches))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_graph_s_own_input_is_overwritten_with_the_right_gradient(backend):
    layer = build(InPlaceABN, Batch())
    compiled = torch.compile(layer, fullgraph=True, backend=backend, dynamic=backend != "inductor")

    def call(x):
        assert torch.equal(compiled(x), x)
        return x

    Batch().assert_right(run(layer, Batch(), call=call))


def test_copies_and_pickles_compute_the_same():
    model, x = net(), torch.randn(3, 2, 6, 5)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(x), model(x))
    assert "activation='elu'" in repr(model)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_export_runs_without_opspec(tmp_path, dynamo):
    model, x, path = net(), torch.randn(3, 2, 6, 5), tmp_path / "model.onnx"
    model[1].weight.data = torch.tensor([-1.0, 0.0, 0.5, 2.0])
    model(x)
    torch.onnx.export(model.eval(), (x,), path, input_names=["x"], dynamo=dynamo)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    np.testing.assert_allclose(session.run(None, {"x": x.numpy()})[0], model(x).detach(), atol=1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_exported_and_traced_models_hold_only_stock_ops():
    model, x = net().eval(), torch.randn(3, 2, 6, 5)
    exported, traced = torch.export.export(model, (x,)).module(), torch.jit.trace(model, x)
    assert not any("opspec" in str(node.target) for node in exported.graph.nodes)
    assert "opspec::" not in str(traced.inlined_graph)
    assert_close([exported(x), traced(x)], [model(x)] * 2)


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        ((4, 3), {"activation": "relu"}, "relu cannot be inverted"),
        ((4, 3), {"activation_param": 0}, "above 0"),
        ((1, 3, 1, 1), {}, "at least two values"),
        ((4, 2), {}, "one value for each channel"),
    ],
)
def test_misuse_is_refused_before_anything_changes(route, shape, settings, message):
    layer, x = InPlaceABNSync(3), torch.full(shape, 2.0)
    vars(layer).update(settings)
    with pytest.raises(opspec.SpecError, match=message):
        layer(x)
    assert (x == 2).all() and not layer.running_mean.any() and layer.num_batches_tracked == 0
    if settings:
        with pytest.raises(opspec.SpecError, match=message):
            InPlaceABN(3, **settings)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:3]])
def test_a_leaf_that_needs_a_gradient_is_refused_intact(route, view):
    layer, x = InPlaceABN(3), torch.full((4, 3), 2.0, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"leaf.*x\.clone"):
        layer(view(x))
    assert (x == 2).all() and not layer.running_mean.any()


@pytest.mark.parametrize("inplace", [True, False])
def test_changing_the_output_before_backward_is_an_error(route, inplace):
    layer = InPlaceABN(3)
    layer.inplace = inplace
    y = layer(torch.randn(4, 3))
    y += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("frozen", [True, False])
def test_overwriting_what_another_op_needs_is_an_error(route, frozen):
    x = torch.randn(4, 3, requires_grad=True).sigmoid()
    loss = x.sum()
    with torch.set_grad_enabled(not frozen):
        InPlaceABN(3)(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_second_derivative_is_an_error(route):
    x = torch.randn(4, 3, requires_grad=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(InPlaceABN(3)(x.clone()).sum(), x, create_graph=True)


def test_without_the_compiled_module_the_layers_warn_and_work():
    script = (
        "import sys, torch, opspec_torch; sys.modules['opspec_native._native'] = None\n"
        "print(opspec_torch.InPlaceABN(1, 0.0)(torch.tensor([[1.0], [3.0]]))[1].item())"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "1.0\n" and "will use torch's own ops" in done.stderr
