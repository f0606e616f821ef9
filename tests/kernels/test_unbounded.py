"""`assert_matches` where a bound alone would pass too much: at ties, poles and side effects."""

import warnings

import numpy as np
import pytest
import torch

from opspec_conformance import assert_matches
from support.matches import drawn, failure


def with_few_ties():
    x = drawn(12, 20).detach()
    x[:3, 4] = x[:3, 9] = 7
    return x


def doubling(backward):
    class Doubles(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x.data
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return backward(ctx.x, grad)

    return Doubles.apply


def double(x):
    return x * 2


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("first", "right"),
    [([4, 9], True), ([9, 4], True), ([4, 4], False), ([4, 5], False), ([9, -16], False)],
)
def test_a_top_k_may_name_only_the_rivals_of_a_tie_and_each_once(first, right, axis):
    def reference(x):
        return (x * 1.1).topk(3, axis).indices.int()

    def kernel(x):
        indices = reference(x)
        indices.movedim(axis, 1)[:3, :2] = torch.tensor(first)
        return indices

    x = with_few_ties().movedim(1, axis)
    if right:
        assert_matches(kernel, reference, x)
    else:
        assert failure(kernel, reference, x).startswith("the kernel differs")


def test_an_argmin_may_name_only_the_rivals_of_a_tie():
    def reference(x):
        return (x * -1.1).argmin(-1)

    def adds_them(x):
        return ((x == x.amax(-1, keepdim=True)) * torch.arange(20)).sum(-1)

    assert_matches(lambda x: 19 - x.flip(-1).argmax(-1), reference, with_few_ties())
    assert "3 of 12 elements" in failure(adds_them, reference, with_few_ties())


def test_an_input_that_is_exactly_a_half_goes_to_even():
    x = torch.arange(-20, 20) / 2
    assert_matches(lambda x: x.double().round().float(), torch.round, x)
    assert "10 of 40" in failure(lambda x: (x.abs() + 0.5).floor() * x.sign(), torch.round, x)


@pytest.mark.parametrize("junk", [7.0, torch.nan])
def test_an_element_with_no_bound_does_not_pass_if_it_is_far_off(junk):
    def reference(x, drop):
        return (x + drop * torch.finfo(x.dtype).min).softmax(-1)

    x, drop = drawn(8, 9).detach(), (torch.arange(8) == 3)[:, None]
    assert_matches(lambda x, drop: (x * ~drop).softmax(-1), reference, x, drop)
    text = failure(lambda x, drop: x.softmax(-1).masked_fill(drop, junk), reference, x, drop)
    assert text.startswith("undecided") and "9 of 72 elements have no bound" in text


def test_an_integer_at_a_step_does_not_pass_if_it_is_far_off():
    def reference(x):
        return (x * 10).floor().long()

    x = torch.cat([drawn(20).detach(), torch.tensor([0.3])])
    assert_matches(lambda x: reference(x.double() - 2e-8), reference, x)
    assert "it is 999" in failure(lambda x: reference(x).masked_fill(x == 0.3, 999), reference, x)


def test_a_gradient_at_a_pole_may_be_infinite():
    def reference(a, b, c):
        return a / (b * 1.1 - c)

    a, b, c = (drawn(3000, dtype=torch.bfloat16, seed=seed) for seed in range(3))
    assert reference(a, b, c).isinf().any()
    assert_matches(reference, reference, a, b, c)


@pytest.mark.parametrize("scale", [1, 1.1])
def test_an_element_is_never_in_doubt_against_itself(scale):
    def largest(compare):
        return lambda x: (y := x * scale) * compare(y, y.topk(5).values[:, -1:])

    x = drawn(20, 30)
    assert_matches(lambda x: largest(torch.ge)(x.double()).float(), largest(torch.ge), x)
    assert "the output: 20 of 600" in failure(largest(torch.gt), largest(torch.ge), x)


def test_a_maximum_that_has_a_rival_stays_in_doubt():
    """Noise alone would seldom let the rival win."""

    def reference(x):
        y = x * 1.1
        return (y >= y.amax(-1, keepdim=True)) + 1.0

    x = 1 + drawn(64, 1).detach().abs() / 8
    x = torch.cat([x, x * (1 - 2.0**-21), x / 2], -1)
    assert_matches(lambda x: reference(x[:, [1, 0, 2]]), reference, x)


def test_a_formula_that_only_loses_small_elements_is_told_from_a_wrong_one():
    x = drawn(2000).detach().clamp(max=0.5)
    assert "may only take steps" in failure(lambda x: x.exp() - 1, torch.expm1, x)
    assert "may only take steps" not in failure(lambda x: x.expm1() + 1e-5, torch.expm1, x)


@pytest.mark.parametrize("shape", [(5, 7), (9,)])
def test_an_incoming_gradient_need_not_be_contiguous(shape):
    def ignores_strides(x, grad):
        return grad.as_strided(x.shape, x.stride()) * 2

    def refuses(x, grad):
        assert grad.is_contiguous()
        return grad * 2

    assert "are not contiguous" in failure(doubling(ignores_strides), double, drawn(*shape))
    with pytest.warns(UserWarning, match="refuses an incoming gradient"):
        assert_matches(doubling(refuses), double, drawn(*shape))


def test_a_backward_pass_may_overwrite_a_tensor_only_with_a_gradient():
    x, in_place = drawn(4, 8), doubling(lambda x, grad: grad.mul_(2))
    spoils = failure(doubling(lambda x, grad: grad * x.fill_(2)), double, x)
    assert "the input x: the backward pass of the kernel overwrites it" in spoils
    spoils = failure(doubling(lambda x, grad: grad.mul_(4) / 2), double, x)
    assert "the incoming gradient of the output: the backward pass" in spoils
    with pytest.warns(UserWarning, match="leaves a gradient in the incoming gradient"):
        assert_matches(in_place, double, x)
    with warnings.catch_warnings(action="error"):
        assert_matches(in_place, in_place, x)


def test_a_loss_gets_a_negative_incoming_gradient():
    assert "the gradient of x" in failure(doubling(lambda x, g: g.abs() * 2), double, drawn())


def test_numpys_arrays_among_the_results_count():
    def giving(array):
        return lambda x: (x.exp(), array)

    x = drawn(4)
    assert_matches(giving(np.arange(3.0)), giving(np.arange(3.0)), x)
    assert "gives [0, 1], and" in failure(giving(np.arange(2)), giving(np.arange(3)), x)
    assert "output 1 is undecided" in failure(giving(np.float32(1)), giving(np.float32(2)), x)
