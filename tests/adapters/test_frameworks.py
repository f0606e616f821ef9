"""The adapters as a model's author meets them: dispatch, autodiff and graph modes."""

import sys

import jax
import numpy as np
import paddle
import pytest
import torch

import opspec
from opspec.runtime.trees import leaves
from opspec_conformance.engine.witness import GraphWitness
from support.commands import run

pytestmark = pytest.mark.slow

FRAMEWORKS = ("torch", "paddle", "jax")
MODES = [
    ("torch", "aot_eager"),
    ("torch", "export"),
    ("paddle", "static"),
    ("paddle", "to_static"),
    ("jax", "jit"),
]
rng = np.random.default_rng(0)
X, W = rng.normal(size=(3, 2, 6, 5)), rng.normal(size=(4, 2, 3, 3))
PARAMETERS = {
    "conv": W,
    "gain": rng.normal(size=4),
    "head": rng.normal(size=(3, 16)),
    "unused": np.ones(2),
}


def training_step(ops, witness):
    def loss(p, x, labels, mean, var):
        y = ops.conv2d(
            ops.pad(x, ((0, 0), (0, 0), (1, 0), (0, 1)), mode="reflect"), p["conv"], padding="same"
        )
        y, mean, var = ops.batch_norm(y, None, None, mean, var, training=True)
        y, _, _ = ops.inplace_abn(ops.hswish(y), p["gain"], training=True)
        y = ops.avg_pool2d(ops.max_pool2d(y, 2, ceil_mode=True), 2, ceil_mode=True)
        return (
            ops.cross_entropy(ops.linear(ops.reshape(y, (y.shape[0], -1)), p["head"]), labels),
            mean,
            var,
        )

    def step(p, velocity, x, *rest):
        witness.note(x)
        (value, *statistics), grads = ops.value_and_grad(loss)(p, x, *rest)
        return (
            value,
            statistics,
            ops.sgd_step(p, grads, velocity, lr=0.1, momentum=0.9, nesterov=True),
        )

    return step


def train(ops, step):
    p = {key: ops.from_numpy(value) for key, value in PARAMETERS.items()}
    velocity = {key: ops.from_numpy(0 * value) for key, value in PARAMETERS.items()}
    statistics = [ops.from_numpy(np.zeros(4)), ops.from_numpy(np.ones(4))]
    for scale in (1, 2):
        batch = ops.from_numpy(scale * X), ops.from_numpy(np.array([0, 2, 1]))
        value, statistics, (p, velocity) = step(p, velocity, *batch, *statistics)
    return [
        ops.to_numpy(tensor)
        for tensor in leaves((value, statistics, [p[key] for key in PARAMETERS]))
    ]


@pytest.mark.parametrize(("name", "mode"), [*((name, None) for name in FRAMEWORKS), *MODES])
def test_one_training_step_serves_every_backend(load, name, mode):
    ops, witness = load(name), GraphWitness()
    step = training_step(ops, witness)
    got = train(ops, ops.compile(step, mode) if mode else step)
    assert witness.fell_back == (mode is None)
    for ours, right in zip(
        got, train(load("numpy"), training_step(load("numpy"), witness)), strict=True
    ):
        assert ours.dtype == np.float64
        np.testing.assert_allclose(ours, right, 1e-11, 1e-11)


@pytest.mark.parametrize("mode", ["static", "to_static"])
def test_one_paddle_graph_serves_two_batch_sizes(load, mode):
    ops, shapes = load("paddle"), []

    def model(x, w):
        shapes.append(tuple(x.shape))
        y, _, _ = ops.inplace_abn(ops.conv2d(x, w), training=True)
        return ops.reshape(ops.max_pool2d(y, 2), (x.shape[0], -1))

    graph = ops.backend.compile(model, mode, batched=(0,))
    for batch in (X, X[:2]):
        right = opspec.max_pool2d(opspec.inplace_abn(opspec.conv2d(batch, W), training=True)[0], 2)
        got = ops.to_numpy(graph(ops.from_numpy(batch), ops.from_numpy(W)))
        np.testing.assert_allclose(got, right.reshape(len(batch), -1), 1e-12)
    assert shapes == [(-1, 2, 6, 5)]


@pytest.mark.parametrize(("name", "mode"), MODES)
def test_inside_a_graph(load, name, mode):
    ops = load(name)
    weight, logits = ops.from_numpy(W), ops.from_numpy(X[0, 0, :1])
    closure = ops.compile(lambda x: ops.conv2d(x, weight), mode)(ops.from_numpy(X))
    np.testing.assert_allclose(ops.to_numpy(closure), opspec.conv2d(X, W), 1e-12)
    loss = ops.compile(lambda x, labels: ops.cross_entropy(x, labels), mode)
    for label in (-1, 5, -100):
        assert np.isnan(ops.to_numpy(loss(logits, ops.from_numpy(np.array([label])))))
    with pytest.raises(opspec.SpecError, match=r"conv2d\.groups"):
        ops.compile(lambda x: ops.conv2d(x, weight, groups=3), mode)(ops.from_numpy(X))


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_the_backend_follows_the_tensor_and_frameworks_do_not_mix(load, name):
    x = load(name).from_numpy(X.astype(np.float32))
    assert type(opspec.hswish(x)) is type(x)
    with pytest.raises(opspec.SpecError, match=f"x='{name}', weight='numpy'"):
        opspec.conv2d(x, W.astype(np.float32))
    with pytest.raises(opspec.SpecError, match=r"hswish\.tensor"):
        load(name).hswish(X)


def test_the_frameworks_own_compilers_trace_the_ops():
    def model(x, w):
        return opspec.hswish(opspec.conv2d(x, w, padding="same", stride=2))

    x, w = X.astype(np.float32), W.astype(np.float32)
    results = [
        jax.jit(model)(jax.numpy.asarray(x), jax.numpy.asarray(w)),
        paddle.jit.to_static(model, full_graph=True, backend=None)(
            paddle.to_tensor(x), paddle.to_tensor(w)
        ),
        torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")(
            torch.tensor(x), torch.tensor(w)
        ),
    ]
    for result in results:
        np.testing.assert_allclose(np.asarray(result), model(x, w), atol=1e-5)


FIRST_CALLS = {
    "torch": "torch.compile(model, fullgraph=True, backend='eager')(torch.ones(1))",
    "paddle": "paddle.jit.to_static(model, full_graph=True, backend=None)(paddle.ones([1]))",
    "jax": "jax.jit(model)(jax.numpy.ones(1))",
}


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_the_first_call_may_be_inside_a_graph(name, tmp_path):
    code = f"import opspec, {name}\ndef model(x):\n    return opspec.relu(x)\n"
    (tmp_path / "model.py").write_text(f"{code}print({FIRST_CALLS[name]}.tolist())")
    result = run(tmp_path / "model.py", program=[sys.executable])
    assert "[1.0]" in result.stdout, result.stderr


@pytest.mark.parametrize(
    "momentum", [{}, {"momentum": 0.9, "weight_decay": 0.1}, {"momentum": 0.5, "nesterov": True}]
)
def test_sgd_is_torchs(load, momentum):
    theirs, ours, velocity = torch.tensor(W, requires_grad=True), {"w": W}, None
    optimiser = torch.optim.SGD([theirs], lr=0.1, **momentum)
    for _ in range(4):
        theirs.grad = theirs.detach().sin()
        optimiser.step()
        ours, velocity = load("numpy").sgd_step(
            ours, {"w": np.sin(ours["w"])}, velocity, lr=0.1, **momentum
        )
    np.testing.assert_allclose(ours["w"], theirs.detach().numpy(), 1e-12)


def test_inplace_abn_keeps_only_its_output_in_torch_and_jax():
    saved, x = [], torch.tensor(X, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y, _, _ = opspec.inplace_abn(x, training=True)
    assert [t.data_ptr() for t in saved if t.numel() > 2] == [y.data_ptr()]
    y, pull = jax.vjp(
        lambda x: opspec.inplace_abn(x, training=True)[0], jax.numpy.asarray(X, "float32")
    )
    (kept,) = [leaf for leaf in jax.tree.leaves(pull) if leaf.size > 2]
    np.testing.assert_array_equal(kept, y)


def test_inplace_abn_has_second_derivatives_in_torch():
    x, weight = (
        torch.tensor(X[:, :, :2, :1], requires_grad=True),
        torch.tensor([0.5, -2.0]).double().requires_grad_(),
    )
    attrs = {"training": True, "activation": "elu", "activation_param": 1.0}
    assert torch.autograd.gradgradcheck(
        lambda x, w: opspec.inplace_abn(x, w, **attrs)[0], (x, weight)
    )


BYTECODE = """
import numpy as np, opspec, paddle

def model(x, w):
    y = opspec.batch_norm(opspec.conv2d(x, w, padding="same"), training=True)[0]
    return opspec.max_pool2d(opspec.inplace_abn(opspec.hswish(y), training=True)[0], 2)

arrays = [np.random.default_rng(0).normal(size=(2, 2, n, n)).astype("f") for n in (6, 3)]
for _ in range(2):  # before and after the backend is loaded
    graph = paddle.jit.to_static(lambda x, w: model(x, w), full_graph=False, backend=None)
    got = graph(*map(paddle.to_tensor, arrays))
    np.testing.assert_allclose(got.numpy(), model(*arrays), atol=1e-5)
    arrays[0] = arrays[0][:, :, :4]
"""


def test_paddles_bytecode_translator_may_be_the_first_call(tmp_path):
    (tmp_path / "model.py").write_text(BYTECODE)
    result = run(tmp_path / "model.py", program=[sys.executable])
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("trained", [0, 1])
def test_paddles_batch_norm_trains_one_parameter_while_the_other_is_frozen(load, trained):
    arrays = [a.astype(np.float32) for a in (X, X[::-1], np.array([2, 3]), np.array([1, -1]))]
    grad, x, *parameters = map(paddle.to_tensor, arrays)
    parameters[trained].stop_gradient = False
    opspec.batch_norm(x, *parameters, training=True)[0].backward(grad)
    right = load("numpy").gradients("batch_norm", *arrays, training=True)[1 + trained]
    np.testing.assert_allclose(parameters[trained].grad.numpy(), right, 1e-4)
