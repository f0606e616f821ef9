"""`opspec_jax.assert_modes_agree` on users' own functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from opspec_jax import assert_modes_agree

RNG = np.random.default_rng(0)
WEIGHTS, X = (
    {"w": RNG.standard_normal((16, 16), np.float32)},
    RNG.standard_normal((8, 16), np.float32),
)


def block(weights, x, heads, middle=lambda h: h):
    h = middle(x @ weights["w"] / 3).reshape(len(x), heads, -1)
    return {"y": jax.nn.softmax(jax.nn.gelu(h)), "size": jnp.sqrt((h * h).mean())}


def compiled_only(change):
    def function(weights, x):
        return block(weights, x, 2, lambda h: h if jax.config.jax_disable_jit else change(h))

    return function


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_xlas_fusions_are_rounding(dtype):
    weights, x = jax.tree.map(lambda array: jnp.asarray(array, dtype), (WEIGHTS, X))
    agreement = assert_modes_agree(block, weights, x, 2, strict=True)
    assert (agreement.check, agreement.tensors) == ("float64", 4)


def test_a_function_that_only_moves_data_agrees_bit_for_bit():
    assert assert_modes_agree(lambda x: x.T[::-1], X).check == "bit for bit"


@pytest.mark.parametrize(
    ("change", "place"),
    [
        (lambda h: h * 1.001, "output size"),
        (lambda h: h + (h - jax.lax.stop_gradient(h)) / 100, "the gradient of weights.w"),
    ],
)
def test_a_fault_under_jit_alone_fails(change, place):
    with pytest.raises(AssertionError, match=f"jit differs from op by op, first in {place}"):
        assert_modes_agree(compiled_only(change), WEIGHTS, X)


def test_numbers_and_numpys_arrays_among_the_results_are_no_difference():
    def function(x):
        return jax.nn.softmax(jax.nn.gelu(x / 3)), len(x), 0.5, np.arange(3.0)

    assert assert_modes_agree(function, X, strict=True).tensors == 5


def test_nan_in_both_modes_fails():
    with pytest.raises(AssertionError, match="NaN"):
        assert_modes_agree(jnp.log, X)
