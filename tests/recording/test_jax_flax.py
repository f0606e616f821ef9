"""`opspec_jax.record` on Flax's two kinds of module."""

import jax
import numpy as np
import pytest
from flax import linen, nnx

import opspec_jax
from opspec.trace.calls import INPUT, OUTPUT, PARAMETER, RANDOM
from support.imported import examine
from support.recorded import nodes_of

X = np.random.default_rng(0).standard_normal((3, 4)).astype(np.float32)


def layers_of(trace, op):
    return [node.layer for node in trace._nodes if node.op == op]


class Block(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.BatchNorm(use_running_average=False, name="norm")(linen.Dense(4, name="fc")(x))
        return linen.Dropout(0.5, deterministic=False)(linen.relu(x))


class Network(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(4)(linen.remat(Block)(name="block")(x))


def test_a_linen_training_step_has_layers_parameters_and_lines():
    model, key = Network(), jax.random.key(0)
    shapes = jax.eval_shape(model.init, key, X)
    variables = jax.tree.map(lambda x: np.resize(X, x.shape), shapes)
    trace = opspec_jax.record(
        model.apply, variables, X, rngs={"dropout": key}, mutable="batch_stats"
    )
    parameters = nodes_of(trace, PARAMETER)
    assert parameters["block.fc.kernel"].grad and parameters["block.norm.scale"].grad
    assert not parameters["block.norm.mean"].followed
    assert list(nodes_of(trace, INPUT)) == ["0"]
    assert "1.batch_stats.block.norm.var" in nodes_of(trace, OUTPUT)
    assert layers_of(trace, "matmul") == ["block.fc", "Dense_0"]
    assert (layers_of(trace, "relu"), layers_of(trace, RANDOM)) == (["block"], ["block.Dropout_0"])
    assert all(x.source.startswith("test_jax_flax.py:") for x in trace._nodes if x.is_call)
    assert not str(examine(trace))


def test_an_unbound_linen_module_is_refused():
    with pytest.raises(TypeError, match=r"record\(model.apply, variables, x\)"):
        opspec_jax.record(Network(), X)


class Tied(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.List([nnx.Linear(4, 4, rngs=rngs) for _ in range(2)])
        self.layers[1].kernel = self.layers[0].kernel
        self.norm, self.drop = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def encode(self, x):
        return self.layers[0](x)

    def __call__(self, x):
        return nnx.jit(lambda layer, x: layer(x))(
            self.layers[1], self.drop(self.norm(self.encode(x)))
        )


@pytest.fixture(scope="module")
def tied():
    return Tied(nnx.Rngs(0))


def test_an_nnx_module_is_recorded_and_left_as_it_was(tied):
    definition, call = nnx.graphdef(tied), nnx.Linear.__call__
    trace = opspec_jax.record(tied, X)
    assert layers_of(trace, "matmul") == ["layers.0", "layers.1"]
    assert [x for x in nodes_of(trace, PARAMETER) if "kernel" in x] == ["layers.0.kernel"]
    assert not str(examine(trace))
    assert not tied.norm.mean[...].any() and tied.drop.rngs.count[...] == 0
    assert (nnx.graphdef(tied), nnx.Linear.__call__) == (definition, call)


def test_an_nnx_module_may_be_an_argument_or_a_methods_owner(tied):
    for called in ([tied.encode], [lambda model, x: model.encode(x), tied]):
        trace = opspec_jax.record(*called, X, gradients=False)
        assert (layers_of(trace, "matmul"), list(nodes_of(trace, INPUT))) == (["layers.0"], ["0"])
