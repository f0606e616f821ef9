"""What enters and leaves a model, and the gradients of its parameters, inputs and outputs."""

import copy
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
import torch

import opspec_paddle
import opspec_torch
from opspec.trace.calls import INPUT, OUTPUT, PARAMETER
from support.recorded import gradient_of, nodes_of, opened, replay_gaps

X = np.random.default_rng(0).standard_normal((2, 3, 4)).astype(np.float32)


def _set_frozen(tensor):
    tensor.stop_gradient = True
    return tensor


TORCH = SimpleNamespace(
    lib=torch,
    base=torch.nn.Module,
    record=opspec_torch.record,
    tensor=lambda x, grad=False: torch.tensor(x, requires_grad=grad),
    freeze=lambda tensor: tensor.requires_grad_(False),
    cut=lambda tensor: tensor.detach_(),
    function=torch.autograd.Function,
    grad=torch.autograd.grad,
    sgd=lambda model: torch.optim.SGD(model.parameters(), 0.1),
)
PADDLE = SimpleNamespace(
    lib=paddle,
    base=paddle.nn.Layer,
    record=opspec_paddle.record,
    tensor=lambda x, grad=False: paddle.to_tensor(x, stop_gradient=not grad),
    freeze=_set_frozen,
    cut=_set_frozen,
    function=paddle.autograd.PyLayer,
    grad=paddle.grad,
    sgd=lambda model: paddle.optimizer.SGD(0.1, parameters=model.parameters()),
)


@pytest.fixture(params=[TORCH, PADDLE], ids=["torch", "paddle"])
def f(request):
    return request.param


def build(f, body):
    class Model(f.base):
        def __init__(self):
            super().__init__()
            self.a, self.b = f.lib.nn.Linear(4, 4), f.lib.nn.Linear(4, 4)

        def forward(self, x):
            return body(self, x)

        def encode(self, x):
            return self(x).mean(1)

        def train_on(self, x):
            loss = self(x).square().sum()
            loss.backward()
            return float(loss.detach())

        def width(self):
            return 4

    return Model()


def assert_replays(trace):
    with opened(trace) as file:
        gaps = replay_gaps(file)
    assert any(name.startswith("gradient") for name in gaps)
    assert max(gaps.values()) < 1e-4, gaps


def test_parameters_inputs_and_outputs_get_their_gradients(f):
    model, x = build(f, lambda m, x: m.b(m.a(x).tanh()) + x), f.tensor(X, grad=True)
    model.b.weight = model.a.weight
    with f.record(model) as trace:
        y = model(x)
        y.square().sum().backward()
    parameters = nodes_of(trace, PARAMETER)
    assert list(parameters) == ["a.weight", "a.bias", "b.bias"]
    for name, tensor in model.named_parameters():
        assert np.array_equal(gradient_of(trace, parameters[name]), tensor.grad.numpy())
    assert np.array_equal(gradient_of(trace, nodes_of(trace, INPUT)["0"]), x.grad.numpy())
    assert np.array_equal(gradient_of(trace, nodes_of(trace, OUTPUT)[""]), 2 * y.detach().numpy())
    assert_replays(trace)


@pytest.mark.parametrize("outside", [0, 3])
def test_an_output_that_the_model_also_uses_gets_only_what_arrives(f, outside):
    def body(m, x):
        hidden = m.a(x)
        return m.b(hidden).square().sum(), hidden, hidden

    model = build(f, body)
    with f.record(model) as trace:
        loss, hidden, _ = model(f.tensor(X))
        (loss + (hidden * outside).sum() if outside else loss).backward()
    first, second, third = (gradient_of(trace, x) for x in nodes_of(trace, OUTPUT).values())
    assert first == 1 and third is None
    assert (second == outside).all() if outside else second is None
    assert_replays(trace)


def test_an_output_that_is_overwritten_keeps_its_gradient():
    model = build(TORCH, lambda m, x: m.a(x).view(6, 4))
    with opspec_torch.record(model) as trace:
        model(torch.tensor(X)).mul_(3).sum().backward()
    assert (gradient_of(trace, nodes_of(trace, OUTPUT)[""]) == 3).all()


def _without_autodiff(f, function):
    with f.lib.no_grad():
        return function()


CUTS = {
    "detach": lambda f, m, x: m.a(x).detach(),
    "data": lambda f, m, x: m.a(x).data if f is TORCH else m.a(x).detach().clone(),
    "in place": lambda f, m, x: f.cut(m.a(x) * 2),
    "no_grad": lambda f, m, x: _without_autodiff(f, lambda: m.a(x)),
    "copy under no_grad": lambda f, m, x: _without_autodiff(f, m.a(x).clone),
    "view under no_grad": lambda f, m, x: _without_autodiff(f, lambda: m.a.weight[0]),
    "frozen": lambda f, m, x: x @ f.freeze(m.a.weight),
}


@pytest.mark.parametrize("cut", CUTS)
def test_a_gradient_ends_where_the_framework_ends_it(f, cut):
    model = build(f, lambda m, x: m.b(x) * CUTS[cut](f, m, x))
    with f.record(model) as trace:
        model(f.tensor(X, grad=True)).sum().backward()
    reached = [name for name, node in nodes_of(trace, PARAMETER).items() if node.grad]
    assert reached == ["b.weight", "b.bias"]
    assert trace._summary.unseen == []
    assert_replays(trace)


def test_a_backward_of_the_models_own_is_not_seen(f):
    class Doubled(f.function):
        forward = staticmethod(lambda _, x: x * 2)
        backward = staticmethod(lambda _, grad: grad * 2)

    model = build(f, lambda m, x: m.b(Doubled.apply(m.a(x))))
    with f.record(model) as trace:
        y = model(f.tensor(X))
        assert trace._summary.unseen == []
        y.sum().backward()
    (unseen,) = trace._summary.unseen
    assert "Doubled" in unseen
    assert_replays(trace)


def test_a_gradient_that_the_model_takes_is_opaque(f):
    model = build(f, lambda m, x: f.grad(m.a(x).square().sum(), x)[0] * 2)
    with f.record(model) as trace:
        model(f.tensor(X, grad=True))
    assert [name.rpartition(".")[2] for name in trace._summary.outside] == ["grad"]


def test_gradients_add_up_until_a_step_changes_the_parameter(f):
    model = build(f, lambda m, x: m.a(x))
    optimiser = f.sgd(model)
    with f.record(model) as trace:
        for step in range(3):
            model(f.tensor(X)).sum().backward()
            if step == 1:
                optimiser.step()
    biases = [node for node in trace._nodes if node.name == "a.bias"]
    assert [gradient_of(trace, node)[0] for node in biases] == [12, 6]
    assert trace._summary.outside == {}


@dataclass
class Fields:
    z: object
    a: object


class Slots:
    __slots__ = ("z", "a")  # noqa: RUF023

    def __init__(self, z, a):
        self.z, self.a = z, a


def _cyclic(z, a):
    found = SimpleNamespace(z=z, setting=0.5, layer=torch.nn.Linear(1, 1), a=a)
    found.itself = found
    return found


@pytest.mark.parametrize(
    ("container", "names"),
    [
        (lambda z, a: {"z": z, "none": None, "a": a}, ["z", "a"]),
        (lambda z, a: [z, ({"k": a},)], ["0", "1.0.k"]),
        (namedtuple("Pair", "z a"), ["z", "a"]),
        (Fields, ["z", "a"]),
        (Slots, ["z", "a"]),
        (_cyclic, ["z", "a"]),
        (lambda z, a: (z, a.detach().numpy()), ["0", "1"]),
    ],
)
def test_outputs_keep_their_containers_order(f, container, names):
    model = build(f, lambda m, x: container(m.a(x), m.b(x)))
    with f.record(model) as trace:
        model(f.tensor(X))
    outputs = nodes_of(trace, OUTPUT)
    assert list(outputs) == names and trace._summary.unseen == []
    assert next(iter(outputs.values())).feeds["x"].node.layer == "a"


@pytest.mark.parametrize(
    "hidden",
    [
        lambda y: (part for part in [y]),
        lambda y: lambda: y,
        lambda y: y.sum().item(),
        lambda y: y.argmax().item(),
        lambda y: y.detach().numpy() * 2,
        lambda y: y.astype("complex64") if hasattr(y, "astype") else y.to_sparse(),
    ],
)
def test_an_output_that_cannot_be_seen_is_listed(f, hidden):
    model = build(f, lambda m, x: {"seen": m.a(x), "other": hidden(m.b(x))})
    with f.record(model) as trace:
        model(f.tensor(X))
    with opened(trace) as file:
        assert file.summary.unseen == ["other"]


def test_a_model_that_returns_nothing_is_not_seen(f):
    model = build(f, lambda m, x: setattr(m, "kept", [m.a(x)]))
    with f.record(model) as trace:
        model(f.tensor(X))
    assert trace._summary.unseen == ["the model's result"]


@pytest.mark.parametrize(
    ("run", "shape"),
    [
        (lambda m, x: m.encode(x), (2, 4)),
        (lambda m, x: m.forward(x), X.shape),
        (lambda m, x: m.a(x), X.shape),
        (lambda m, x: m.train_on(x), X.shape),
    ],
)
def test_any_method_or_layer_makes_one_pass(f, run, shape):
    model = build(f, lambda m, x: m.b(m.a(x)))
    before = dict(vars(type(model)))
    with f.record(model) as trace:
        model.width()
        run(model, f.tensor(X))
        copy.deepcopy(model)
    ends = [(n.op, n.outputs["y"].shape) for n in trace._nodes if n.op in (INPUT, OUTPUT)]
    assert ends == [(INPUT, X.shape), (OUTPUT, shape)]
    assert trace._summary.unseen == [] and dict(vars(type(model))) == before
