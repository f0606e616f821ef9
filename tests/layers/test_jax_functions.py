import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import opspec
import opspec_jax
from opspec_jax.layers import functions
from support.layers import LOCAL, Batch, run_ranks

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("jax_shards.py")


@pytest.fixture(params=["native", "composed"])
def route(request, monkeypatch):
    assert functions._ops().name == "jax-native"
    if request.param == "composed":
        monkeypatch.setattr(functions, "_NATIVE", None)
    return request.param


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return run_ranks(SCRIPT, 1, tmp_path_factory.mktemp("jax"))[0]


def both_passes(batch, x, state, grad, **options):
    def forward(x, weight, bias):
        y, *new = opspec_jax.inplace_abn(x, weight, bias, *state[2:], **batch.attrs, **options)
        return y, new

    y, pull, new = jax.vjp(forward, x, *state[:2], has_aux=True)
    keys = ("y", "running_mean", "running_var", "grad_x", "grad_weight", "grad_bias")
    values = zip(keys, (y, *new, *pull(grad)), strict=True)
    return {key: value for key, value in values if value is not None}


@pytest.mark.parametrize("batch", LOCAL[:1], ids=str)
def test_with_no_axis_it_is_the_plain_op(route, batch):
    (x, *state), grad = batch.arrays()
    batch.assert_right(jax.device_get(both_passes(batch, x, state, grad)))


def test_count_alone_masks_a_padded_batch(route):
    (x, *state), grad = Batch().arrays()
    x, grad = (np.concatenate([array, np.full_like(array, np.inf)]) for array in (x, grad))
    results = jax.jit(lambda n: both_passes(Batch(), x, state, grad, count=n))(4)
    Batch().assert_right({key: np.asarray(value)[:4] for key, value in results.items()})


def test_vmap_s_named_axis_synchronises_too(route):
    batch = Batch((2, 2))
    (x, *state), grad = batch.arrays()
    mapped = jax.vmap(lambda x, g: both_passes(batch, x, state, g, axis_name="i"), axis_name="i")
    results = jax.jit(mapped)(*(array.reshape(2, 2, *x.shape[1:]) for array in (x, grad)))
    batch.assert_right(*({key: np.asarray(v)[i] for key, v in results.items()} for i in (0, 1)))


def test_backward_keeps_one_full_tensor(route):
    x = jnp.arange(96.0).reshape(32, 3)
    for function, kept in (
        (lambda x: opspec_jax.inplace_abn(x, training=True)[0], "output"),
        (lambda x: opspec_jax.inplace_abn(x, training=True, count=30)[0], "output"),
        (opspec_jax.hswish, "input"),
    ):
        y, pull = jax.vjp(function, x)
        (large,) = [leaf for leaf in jax.tree.leaves(pull) if np.shape(leaf) == x.shape]
        np.testing.assert_array_equal(large, y if kept == "output" else x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "relu"}, "relu cannot be inverted"),
        ({"activation_param": 0, "count": 2}, "above 0"),
        ({"count": 1}, "at least two values"),
        ({"count": 5}, "from 0 to 4"),
        ({"count": 2.0}, "one integer"),
    ],
)
def test_misuse_is_refused(options, message):
    with pytest.raises(opspec.SpecError, match=message):
        opspec_jax.inplace_abn(jnp.ones((4, 3)), training=True, **options)


def test_a_traced_count_of_one_gives_nan(route):
    call = jax.jit(lambda n: opspec_jax.inplace_abn(jnp.ones((4, 3)), training=True, count=n))
    assert jnp.isnan(call(1)[0][0]).all()


@pytest.mark.parametrize(("kind", "batch"), runpy.run_path(SCRIPT)["CALLS"], ids=str)
def test_shards_give_the_joined_batch_s_results(found, kind, batch):
    batch.assert_right(found[f"{kind} {batch}"])


def test_so_they_do_unchecked_and_along_two_axes(found):
    Batch((3, 1)).assert_right(found["unchecked"])
    Batch((3, 1, 0, 2)).assert_right(found["two axes"])


@pytest.mark.parametrize("key", ["unsynchronised", "unsynchronised op"])
def test_with_no_axis_name_each_shard_is_on_its_own(found, key):
    np.testing.assert_allclose(*found[key], rtol=1e-5, atol=1e-5)


def test_each_pass_is_one_collective(found):
    assert found["collectives"] == ["all_reduce"] * 2


def test_the_flax_example_learns_alike_on_one_device_and_three(found):
    (alone, _), (shared, accuracy) = found["flax"]
    np.testing.assert_allclose(shared[:5], alone[:5], rtol=1e-4)
    assert accuracy > 0.85
