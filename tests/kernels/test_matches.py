"""`assert_matches`, on kernels that are right, that are wrong, and that cannot be judged."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from opspec import SpecError
from opspec_conformance import assert_matches
from support import fused_jax, fused_paddle, fused_torch
from support.fused_torch import ATTENTION, LAYER_NORM, gradient_times, in_tail, wide
from support.matches import drawn, failure

SAMPLE = [
    *((p, "float32") for p in fused_torch.PROBLEMS[::2] + fused_paddle.PROBLEMS),
    *((p, "bfloat16") for p in fused_torch.PROBLEMS[1::2]),
    (fused_jax.PROBLEMS[2], "float16"),
    (fused_torch.GELU, "float64"),
]


@pytest.mark.parametrize(
    ("problem", "dtype"), SAMPLE, ids=[f"{p.framework} {p.name} {dtype}" for p, dtype in SAMPLE]
)
def test_a_sample_of_the_score(problem, dtype):
    tensors = problem.tensors(dtype)
    right = [kernel for name, kernel in problem.correct.items() if name != "inductor"][-1]
    assert max(assert_matches(right, problem.reference, *tensors).values()) <= 1
    text = failure([*problem.faulty.values()][-1], problem.reference, *tensors)
    assert text.startswith("the kernel differs")


def test_a_failure_says_what_is_wrong_where_and_which_side_is_nearer():
    text = failure(lambda x: in_tail(F.silu(x), 5, 1.001), F.silu, drawn(16, 37).detach())
    assert "80 of 592 elements are wrong, all in the last 5 (32 to 36) of axis 1" in text
    assert re.search(r"at worst, at \[\d+, 3\d\] it is \S+ for \S+, and the bound is", text)
    assert "the reference is nearer to float64" in text


def test_only_the_wrong_gradient_is_named():
    text = failure(
        ATTENTION.faulty["key gradient unscaled"],
        ATTENTION.reference,
        *ATTENTION.tensors("float32"),
    )
    assert re.findall(r"^  (\S.*?):", text, re.M) == ["the gradient of k"]


def test_torch_sums_the_bias_gradient_of_layer_norm_in_bfloat16():
    """As a kernel that is a fault. As the reference it is none of the kernel's."""
    stock, tensors = LAYER_NORM.correct["stock"], LAYER_NORM.tensors("bfloat16")
    assert "the gradient of bias" in failure(stock, LAYER_NORM.reference, *tensors)
    assert "the gradient of bias" in assert_matches(wide(LAYER_NORM.reference), stock, *tensors)


@pytest.mark.parametrize(
    ("reference", "x", "words"),
    [
        (torch.relu, -drawn(8, 8).abs().detach(), "all zeros would pass"),
        (lambda x: (x + 1e3) - 1e3, drawn(8, 8, dtype=torch.bfloat16).detach() / 8, "all zeros"),
        (lambda x: 1 / (x - x.mean()), torch.full((7,), 0.1), "most elements have no bound"),
    ],
)
def test_inputs_that_cannot_tell_a_fault_are_undecided(reference, x, words):
    text = failure(reference, reference, x)
    assert text.startswith("undecided") and words in text


def test_a_gradient_that_is_zero_in_theory_is_checked_all_the_same():
    def reference(x, shift):
        return (x + shift).softmax(-1)

    x, shift = drawn(8, 16), drawn(8, 1, seed=1)
    assert "the gradient of shift" in assert_matches(
        lambda x, _: x.softmax(-1), reference, x, shift
    )
    leaks = failure(lambda x, s: reference(x, s) + (s - s.detach()) * 1e-3, reference, x, shift)
    assert "the gradient of shift: 8 of 8" in leaks


def test_trees_settings_shared_tensors_and_views_are_passed_on():
    @dataclasses.dataclass
    class Result:
        y: torch.Tensor
        index: torch.Tensor

    def reference(pair, options):
        assert pair[0] is pair[1] and pair[0].stride() == (1, 12) and pair[0].storage_offset() == 1
        return Result(pair[0] * pair[1] * options["scale"], pair[0].argmax(-1))

    x = drawn(6, 12).T[1:9]
    shares = assert_matches(reference, reference, (x, x), {"scale": 3})
    assert list(shares) == ["output y", "output index", "the gradient of pair.0"]

    def kernel(pair, options):
        return Result(reference(pair, options).y, pair[0].argmin(-1))

    assert "output index: 8 of 8" in failure(kernel, reference, (x, x), {"scale": 3})


def test_an_input_that_the_reference_overwrites_is_a_result_and_the_users_stays():
    def reference(x, residual):
        residual += x

    x, residual = drawn(4, 8).detach(), drawn(4, 8, seed=1).detach()
    before = residual.clone()
    assert list(assert_matches(reference, reference, x, residual)) == ["the updated residual"]
    assert "the updated residual" in failure(lambda x, residual: None, reference, x, residual)
    assert torch.equal(residual, before)


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (lambda x: x.exp().double(), "gives float64[4, 8], and the reference gives float32[4, 8]"),
        (lambda x: x.exp().T, "gives float32[8, 4]"),
        (lambda x: (x.exp(), x), "the kernel gives output 0, output 1"),
        (lambda x: x.detach().exp(), "no gradient flows back from the output of the kernel"),
        (lambda x: x.exp().masked_fill(x > 1.2, torch.nan), "it is nan for"),
    ],
)
def test_a_result_of_another_form_fails(kernel, words):
    assert words in failure(kernel, torch.exp, drawn(4, 8))


def test_the_references_own_way_to_stop_a_gradient_counts():
    def reference(x):
        with torch.no_grad():
            scale = x.abs().amax()
        return x / scale

    assert_matches(lambda x: x / x.abs().amax().detach(), reference, drawn(4, 8))
    assert "the gradient of x" in failure(lambda x: x / x.abs().amax(), reference, drawn(4, 8))


def test_a_hand_written_gradient_in_the_reference_is_never_ignored():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.sin())
        backward = staticmethod(lambda ctx, grad: 2 * grad)

    assert_matches(Doubled.apply, Doubled.apply, drawn(4, 8))
    assert "the gradient of input 0" in failure(torch.sin, Doubled.apply, drawn(4, 8))


def test_a_function_with_no_bound_is_undecided_unless_the_kernel_is_far_off():
    x = drawn(4, 8).detach().abs() + 1
    assert "it depends on" in failure(
        lambda x: torch.fft.fft(x.double()).abs().float(), lambda x: torch.fft.fft(x).abs(), x
    )
    far = failure(lambda x: torch.fft.fft(x).abs() * 1.01, lambda x: torch.fft.fft(x).abs(), x)
    assert far.startswith("the kernel differs") and "as far in float64" in far
    narrow = failure(
        lambda x: torch.fft.fft(x.float()).abs() * 1.01, lambda x: torch.fft.fft(x).abs(), x
    )
    assert narrow.startswith("undecided") and "A fault is likely" in narrow


def test_rounding_once_can_be_demanded():
    def reference(x):
        return (x * 3 + 1).exp() / 7

    x = drawn(32, 32, dtype=torch.bfloat16)
    assert_matches(wide(reference), reference, x, accuracy="rounds-once")
    assert "the output" in failure(reference, reference, x, accuracy="rounds-once")
    assert "too large" in failure(wide(lambda x: reference(gradient_times(x, 1.03))), reference, x)


def test_a_jax_kernel_with_no_derivative_is_judged_forward_only():
    def kernel(x):
        return jax.pure_callback(np.tanh, x, x)

    x = jnp.linspace(-2, 2, 16)
    assert list(assert_matches(kernel, jnp.tanh, x)) == ["the output"]
    assert len(assert_matches(jax.jit(jnp.tanh), jnp.tanh, x)) == 2


def test_wrong_arguments_are_refused():
    with pytest.raises(TypeError, match="two functions"):
        assert_matches(drawn(2), drawn(2))
    with pytest.raises(TypeError, match="tensors of one framework"):
        assert_matches(np.exp, np.exp, np.ones(2))
    with pytest.raises(TypeError, match="returns no tensor"):
        assert_matches(torch.exp, lambda x: x.sum().item(), drawn(2))
    with pytest.raises(SpecError, match="did you mean tf32"):
        assert_matches(torch.exp, torch.exp, drawn(2), accuracy="tf3")


def test_a_stock_kernel_may_work_out_afresh_what_the_reference_keeps():
    assert_matches(F.silu, lambda x: x / (1 + torch.exp(-x)), (drawn(2000) * 30))
    assert_matches(lambda x: (1 + x.tanh()) / 2, lambda x: torch.sigmoid(2 * x), drawn(500) * 4)
    tensors = [30 * drawn(1, 1, 64, 32, seed=seed) for seed in range(3)]
    assert_matches(fused_torch.stock_attention, fused_torch.attention, *tensors)
