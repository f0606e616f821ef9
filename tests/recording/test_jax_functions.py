"""`opspec_jax.record` on plain functions."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import opspec_jax
from opspec.trace.calls import INPUT, OPAQUE, OUTPUT, PARAMETER, RANDOM
from support import jax_sweep
from support.imported import examine
from support.recorded import gradient_of, nodes_of

X = np.linspace(-2, 3, 12, dtype=np.float32).reshape(3, 4)
SPELLED = ["softplus", "masked softmax", "top_k", "einsum", "interior", "take", "windows", "set"]
SPELLED += ["dynamic_update", "grouped transpose", "spread conv", "max pool", "sum pool", "jit"]
SPELLED += ["scan", "while", "cond", "custom_jvp"]


def calls(trace):
    return [node for node in trace._nodes if node.is_call]


def assert_sound(trace):
    found = examine(trace)
    assert found.calls and not str(found)


@pytest.mark.parametrize("name", SPELLED)
def test_a_function_is_spelled_out_with_its_gradients(name):
    trace = jax_sweep.recorded(name, "float32")
    assert nodes_of(trace, INPUT)["0"].grad
    assert_sound(trace)


def test_total_gradients_are_those_of_jax():
    def loss(params, x):
        return jnp.tanh(x @ params["fc"]["weight"] @ params["fc"]["weight"].T).sum()

    params = {"fc": {"weight": X.T / 4}, "unused": X}
    trace = opspec_jax.record(loss, params, X)
    of_params, of_x = jax.grad(loss, (0, 1))(params, X)
    weights = nodes_of(trace, PARAMETER)
    got = gradient_of(trace, weights["fc.weight"]), gradient_of(trace, nodes_of(trace, INPUT)["0"])
    np.testing.assert_allclose(got[0], of_params["fc"]["weight"], 1e-5)
    np.testing.assert_allclose(got[1], of_x, 1e-5)
    assert weights["unused"].grad is None
    assert [node.layer for node in calls(trace)] == ["fc", "fc", "", ""]


def test_incoming_gradients_can_be_given_or_left_out():
    def function(x):
        return {"twice": x * 2, "square": x * x, "sign": x > 0}

    trace = opspec_jax.record(function, X, gradients={"twice": X, "square": None})
    assert list(nodes_of(trace, OUTPUT)) == ["twice", "square", "sign"]
    np.testing.assert_array_equal(gradient_of(trace, nodes_of(trace, INPUT)["0"]), 2 * X)
    assert not any(node.grad for node in opspec_jax.record(function, X, gradients=False)._nodes)
    with pytest.raises(ValueError, match=r"gradient 'twice' of shape \[4\] fits no output"):
        opspec_jax.record(function, X, gradients={"twice": X[0]})


def test_outputs_come_from_any_container_and_other_arguments_are_static():
    @dataclass
    class Result:
        late: object
        early: object

    def function(x, double, *, shift):
        return Result([x * 2 if double else x], x + shift), iter([x])

    trace = opspec_jax.record(function, X, True, shift=X, gradients=False)
    assert list(nodes_of(trace, INPUT)) == ["0", "shift"]
    assert list(nodes_of(trace, OUTPUT)) == ["0.late.0", "0.early"]
    assert trace._summary.unseen == ["1"]


def test_numbers_keep_their_digits_in_bfloat16():
    function, x = jax.jit(lambda x: jax.nn.gelu(x * 0.1)), jnp.asarray(X, "bfloat16")
    function(x)  # this trace, which holds the rounded number, must not be reused
    trace = opspec_jax.record(function, x, gradients=False)
    product, gelu = calls(trace)
    assert trace._spool.load(product.feeds["y"].stored) == 0.1
    assert (gelu.op, gelu.attrs) == ("gelu", {"approximate": "tanh"})
    assert "0.1:f32" not in str(jax.make_jaxpr(lambda x: x * 0.1)(x))


def test_scopes_name_layers_and_each_call_has_its_own_line():
    def function(x):
        with jax.named_scope("block"), jax.named_scope("gate"):
            y = jnp.where(x > 0, x, 0)
        return jnp.where(y > 0, y, 0)

    first = function.__code__.co_firstlineno
    found = [x for x in calls(opspec_jax.record(function, X, gradients=False)) if x.op == "where"]
    assert [(node.layer, node.source) for node in found] == [
        ("block.gate", f"test_jax_functions.py:{first + 2}"),
        ("", f"test_jax_functions.py:{first + 3}"),
    ]


def test_a_custom_gradient_is_part_of_the_graph():
    trace = opspec_jax.record(jax_sweep.straight_through, X, gradients=X)
    np.testing.assert_array_equal(gradient_of(trace, nodes_of(trace, INPUT)["0"]), X)
    assert_sound(trace)


def test_a_custom_gradient_that_is_not_linear_is_opaque():
    @jax.custom_vjp
    def clipped(x):
        return x

    clipped.defvjp(lambda x: (x, None), lambda _, grad: (jnp.clip(grad, -1, 1),))
    trace = opspec_jax.record(clipped, X, gradients=X)
    assert trace._summary.outside == {"clipped": 1}
    np.testing.assert_array_equal(gradient_of(trace, nodes_of(trace, INPUT)["0"]), X.clip(-1, 1))


def test_what_has_no_spelling_is_opaque_and_stays_connected():
    trace = opspec_jax.record(lambda x: abs(jnp.fft.rfft(x)), X, gradients=False)
    (node,) = (node for node in trace._nodes if node.op == OPAQUE)
    assert [link.node.op for link in node.feeds.values()] == [INPUT]


def test_a_call_of_an_op_is_one_node_with_its_statistics():
    def function(x):
        return opspec_jax.batch_norm(x, x[0], None, x[1], x[2], training=True)

    trace = opspec_jax.record(function, X)
    (node,) = calls(trace)
    assert set(node.outputs) == {"y", "running_mean", "running_var", "grad_x", "grad_weight"}
    assert_sound(trace)


def test_a_transposed_convolution_has_its_weights_gradient():
    def function(x, weight):
        return jax.lax.conv_transpose(x, weight, (2,), "SAME")

    trace = opspec_jax.record(function, X[None], X.reshape(3, 4, 1))
    (node,) = calls(trace)
    assert node.op == "conv_transpose2d" and "grad_weight" in node.outputs
    assert_sound(trace)


def test_a_draw_is_one_node():
    trace = jax_sweep.recorded("dropout", "float32")
    assert [node.function for node in trace._nodes if node.op == RANDOM] == ["bernoulli"]
    assert_sound(trace)


def test_a_function_without_a_derivative_says_so():
    def function(x):
        return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    with pytest.warns(UserWarning, match="no gradients: JAX cannot differentiate pure_callback"):
        assert opspec_jax.record(function, X)._summary.outside == {"pure_callback": 1}
    with pytest.raises(ValueError, match="cannot differentiate"):
        opspec_jax.record(function, X, gradients=X)


def test_misuse_is_named():
    with pytest.raises(TypeError, match="takes a function or an NNX module, not dict"):
        opspec_jax.record({}, X)
    with pytest.raises(TypeError, match="call it outside jit"):
        jax.jit(lambda x: opspec_jax.record(jnp.sin, x))(X)
    with pytest.raises(TypeError, match=r"cannot follow a mutable jax\.Ref"):
        opspec_jax.record(lambda x: jax.new_ref(x)[...], X)
    with pytest.raises(TypeError, match="reads an array's value into Python"):
        opspec_jax.record(lambda x: x if x.sum() > 0 else -x, X)
