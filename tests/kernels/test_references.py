"""`assert_matches` with the references that users write: upcast, layers, hand-written gradients."""

import copy
import warnings

import jax
import jax.numpy as jnp
import paddle
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from opspec_conformance import assert_matches
from support.fused_torch import (
    LAYER_NORM,
    attention,
    gradient_times,
    layer_norm,
    stock_attention,
    wide,
)
from support.matches import drawn, failure


def upcast(function, dtype):
    return lambda *xs: function(*(x.to(dtype) for x in xs)).to(xs[0].dtype)


@pytest.mark.parametrize(
    ("dtype", "wider"), [(torch.bfloat16, torch.float32), (torch.float32, torch.float64)]
)
@pytest.mark.parametrize(
    ("stock", "plain", "count"), [(stock_attention, attention, 3), (torch.tanh, torch.tanh, 1)]
)
def test_a_kernel_need_not_follow_the_references_upcast(stock, plain, count, dtype, wider):
    inputs = [drawn(1, 2, 24, 16, dtype=dtype, seed=seed) for seed in range(count)]
    assert_matches(stock, upcast(plain, wider), *inputs)
    factor = 1.02 if dtype == torch.bfloat16 else 1.0001
    assert "the output" in failure(lambda *xs: stock(*xs) * factor, upcast(plain, wider), *inputs)


def test_an_upcast_binds_where_it_matters_or_is_demanded():
    def centred(x):
        return x - x.mean(-1, keepdim=True)

    x, reference = drawn(16, 64, dtype=torch.bfloat16).detach(), upcast(centred, torch.float32)
    assert_matches(centred, reference, x)
    assert "the output" in failure(centred, reference, x, accuracy="rounds-once")
    assert "leave those casts out" in failure(centred, reference, x + 20)
    in_float32 = failure(lambda x: centred(x).float(), lambda x: centred(x.float()), x)
    assert in_float32.startswith("the kernel differs")


def test_more_replays_find_a_fault_of_five_roundings():
    inputs = [drawn(1, 2, 32, 16, dtype=torch.bfloat16, seed=seed).detach() for seed in range(3)]
    assert "too large" in failure(wide(lambda *xs: attention(*xs) * 1.02), attention, *inputs)


def test_a_half_tensor_that_is_further_off_than_any_replay_does_not_pass():
    kernel, inputs = LAYER_NORM.faulty["eps 1e-3"], LAYER_NORM.tensors("bfloat16")
    assert "the gradient of x" in failure(kernel, layer_norm, *inputs)


def test_a_gradient_that_sums_many_rows_keeps_a_sharp_bound():
    x, gain = drawn(1024, 64, dtype=torch.bfloat16), drawn(64, dtype=torch.bfloat16, seed=1)
    assert_matches(wide(torch.mul), torch.mul, x, gain)
    short = failure(lambda x, g: torch.cat([x[:-8] * g, x[-8:] * g.detach()]), torch.mul, x, gain)
    assert short.startswith("the kernel differs") and "the gradient of input 1" in short


def test_a_wrong_activation_shows_between_two_long_float32_products():
    def mlp(x, up, down, form="none"):
        return F.gelu(x @ up, approximate=form) @ down

    shapes = (4, 768), (768, 3072), (3072, 256)
    inputs = [drawn(*shape, seed=n).detach() / 27**n for n, shape in enumerate(shapes)]
    assert "the output" in failure(lambda *xs: mlp(*xs, "tanh"), mlp, *inputs)


@pytest.mark.parametrize("first", [1.0, 1e5])
def test_a_long_sum_may_be_taken_term_by_term(first):
    def in_turn(x, weight):
        return sum(x[:, k, None] * weight[k] for k in range(len(weight)))

    x, weight = drawn(16, 1024).detach().abs(), drawn(1024, 32, seed=1).detach().abs()
    x[:, 0] *= first
    assert_matches(
        lambda *xs: F.layer_norm(in_turn(*xs), [32]),
        lambda x, w: F.layer_norm(x @ w, [32]),
        x,
        weight,
    )


class Binarised(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.sign()

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.sign().T, (x.T @ grad) * (weight.abs() < 1)


def test_torchs_hand_written_gradient_gets_a_bound():
    apply = Binarised.apply

    def reference(x, weight):
        return apply(x * x.sigmoid(), weight / 3)

    inputs = drawn(6, 8), drawn(8, 4, seed=1) * 3
    assert len(assert_matches(lambda x, w: apply(F.silu(x), w * (1 / 3)), reference, *inputs)) == 3
    text = failure(lambda x, w: reference(x, gradient_times(w, 1.001)), reference, *inputs)
    assert text.startswith("the kernel differs") and "the gradient of weight" in text


def test_paddles_hand_written_gradient_gets_a_bound():
    class Scaled(paddle.autograd.PyLayer):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.factor = factor
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.factor

    def reference(x):
        return Scaled.apply(x * paddle.nn.functional.sigmoid(x), -1.0)

    x, silu = paddle.linspace(-3, 3, 50), paddle.nn.functional.silu
    x.stop_gradient = False
    assert_matches(lambda x: Scaled.apply(silu(x), -1.0), reference, x)
    text = failure(lambda x: Scaled.apply(silu(x), -1.001), reference, x)
    assert text.startswith("the kernel differs")


def test_jaxs_hand_written_gradient_gets_a_bound_and_a_kernel_may_donate():
    reversed_ = jax.custom_vjp(lambda x: x)
    reversed_.defvjp(lambda x: (x, None), lambda _, grad: (-grad,))
    x = jnp.linspace(-3, 3, 50)

    def reference(x):
        return jnp.sin(reversed_(x * 3))

    assert len(assert_matches(jax.jit(reference), reference, x)) == 2
    assert len(assert_matches(jax.jit(jax.nn.silu, donate_argnums=0), jax.nn.silu, x)) == 2


def test_two_layers_are_judged_with_their_parameters_and_buffers():
    class Leaky(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x) + (self.bias - self.bias.detach()) / 100

    plain, x = nn.BatchNorm1d(8), drawn(16, 8)
    shares = assert_matches(copy.deepcopy(plain), plain, x)
    assert {"the gradient of layer.weight", "the updated layer.running_var"} < shares.keys()
    assert "the gradient of layer.bias" in failure(Leaky(8), plain, x)
    assert "the updated layer.running_mean" in failure(nn.BatchNorm1d(8, momentum=0.2), plain, x)
    assert plain.num_batches_tracked == 0 and isinstance(plain.weight, nn.Parameter)


def test_two_paddle_layers_too_and_one_with_no_backward_pass():
    plain = paddle.nn.Linear(4, 3)
    shares = assert_matches(copy.deepcopy(plain), plain, paddle.randn([5, 4]))
    assert "the gradient of layer.weight" in shares

    class ForwardOnly(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x).detach()

    assert len(assert_matches(ForwardOnly(8), nn.LayerNorm(8), drawn(4, 8).detach())) == 1


def test_what_was_not_checked_is_said():
    layer = nn.Linear(8, 4)
    with pytest.warns(UserWarning, match="their gradients were not compared"):
        assert_matches(lambda x: x @ layer.weight.T + layer.bias, layer, drawn(4, 8))
    with pytest.warns(UserWarning, match="each input repeats one value"):
        assert_matches(lambda x: x.softmax(0), lambda x: x.softmax(1), torch.ones(8, 8))
    with warnings.catch_warnings(action="error"):
        assert_matches(layer_norm, layer_norm, drawn(4, 8), torch.ones(8), torch.zeros(8))


def test_a_kernel_may_overwrite_an_input_only_with_its_result():
    def spoils(x):
        return x.exp_() * 2

    x = drawn(4, 8).detach()
    assert_matches(lambda x: x.exp_().mul_(2), lambda x: x.exp() * 2, x)
    assert "the input x: the kernel overwrites it" in failure(spoils, lambda x: x.exp() * 2, x)


def test_python_numbers_among_the_results_count():
    x = drawn(4)
    assert_matches(lambda x: (x.exp(), 3, 0.5), lambda x: (x.exp(), 3, 0.5), x)
    assert "gives 3, and" in failure(lambda x: (x.exp(), 3), lambda x: (x.exp(), 4), x)
    assert "output 1 is undecided" in failure(lambda x: (x.exp(), 0.5), lambda x: (x.exp(), 0.6), x)


def test_a_compiled_reference_and_complex_results_are_judged():
    reference = torch.compile(lambda x: torch.complex(x.cos(), x.sin()) * 2, backend="eager")
    assert_matches(lambda x: torch.polar(x * 0 + 2, x), reference, drawn(20))
    assert "index (1) of axis 1" in failure(lambda x: reference(-x), reference, drawn(20).detach())


def test_quantised_integers_may_be_off_by_what_rounding_does():
    def quantised(x, rounded=torch.round):
        return rounded(x / (x.abs().amax(-1, keepdim=True) / 127)).clamp(-127, 127).to(torch.int8)

    x = drawn(32, 64, dtype=torch.bfloat16).detach()
    assert_matches(lambda x: quantised(x.float()), quantised, x)
    assert failure(lambda x: quantised(x, torch.trunc), quantised, x).startswith("the kernel")


def test_a_parallel_scan_matches_its_loop():
    def loop(a, b):
        states = [b[0]]
        for t in range(1, 16):
            states.append(a[t] * states[-1] + b[t])
        return torch.stack(states)

    def scan(a, b, strides=(1, 2, 4, 8)):
        for n in strides:
            a, b = torch.cat([a[:n], a[n:] * a[:-n]]), torch.cat([b[:n], a[n:] * b[:-n] + b[n:]])
        return b

    inputs = (drawn(16, 512) + 2).sigmoid(), drawn(16, 512, seed=1)
    assert_matches(scan, loop, *inputs)
    assert "the gradient of a" in failure(lambda a, b: scan(a, b, (1, 2, 4)), loop, *inputs)


def test_stock_kernels_that_lose_digits_which_their_references_keep():
    def variance(x):
        return (x - x.mean(-1, keepdim=True)).square().mean(-1)

    x = drawn(8, 64, dtype=torch.bfloat16) + 20
    assert_matches(wide(lambda x: x.var(-1, correction=0)), variance, x)
    assert "the gradient of x" in failure(lambda x: x.var(-1, correction=0), variance, x)

    def loss(x):
        return F.binary_cross_entropy_with_logits(x, torch.zeros_like(x), reduction="none")

    x = torch.linspace(-8, 8, 64, dtype=torch.bfloat16)
    assert loss(x)[0] == 0 < F.softplus(x)[0]
    assert_matches(wide(loss), F.softplus, x)
    assert "the output" in failure(loss, F.softplus, x)


def test_paddles_group_norm_has_a_wrong_gradient_with_no_weight():
    def reference(x):
        return paddle.nn.functional.layer_norm(x.reshape([2, 2, 75]), [75]).reshape(x.shape)

    x, norm = paddle.to_tensor(drawn(2, 6, 5, 5).detach().numpy()), paddle.nn.functional.group_norm
    x.stop_gradient = False
    assert_matches(lambda x: norm(x, 2, weight=paddle.ones([6])), reference, x)
    assert "the gradient of x" in failure(lambda x: norm(x, 2), reference, x)
