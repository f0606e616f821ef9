"""The bound that is propagated through a graph, and a graph as one op."""

import numpy as np
import pytest

from opspec import SpecError
from opspec.expected import expect
from opspec.graph import judging
from opspec.graph.composite import Composite
from opspec.graph.judging import judge
from opspec.graph.propagate import multiple_of_spread, propagate
from opspec.graph.replay import Graph
from opspec.graph.symbols import Symbol, apply
from opspec.graph.wording import places
from opspec.spec.call import Call
from opspec.spec.dtypes import FORMATS, round_to
from opspec.spec.op import describe


def drawn(*shape, dtype="float32", seed=0):
    return round_to(np.random.default_rng(seed).standard_normal(shape), dtype)


def leaf(array):
    return Symbol(describe(array))


def centred(x):
    return apply("sub", x, apply("mean", x, axes=[-1], keepdims=True))


@pytest.mark.parametrize("dtype", FORMATS)
def test_each_step_may_round_and_no_more(dtype):
    x = drawn(64, 32, dtype=dtype)
    symbol = leaf(x)
    graph = apply("mul", apply("exp", symbol), apply("broadcast_add", symbol, 8.0))
    (y,) = propagate([graph], {symbol: x}).results
    stepwise = np.exp(x) * (x + x.dtype.type(8))
    assert y.share_of_bound(stepwise).max() <= 1
    assert y.share_of_bound(y.value * (1 + 128 * FORMATS[dtype].u)).min() > 1


def test_cancellation_widens_only_the_elements_that_have_it():
    x = drawn(2, 64) + np.float32([[0], [1e4]])
    symbol = leaf(x)
    (y,) = propagate([centred(symbol)], {symbol: x}).results
    assert y.share_of_bound(x - x.mean(-1, keepdims=True)).max() <= 1
    assert y.bound[0].max() < 1e-4 < y.bound[1].min()


def test_errors_cancel_in_a_deep_graph():
    """The worst case of 30 rotations grows by a factor of about 5 with each."""
    x, turn = drawn(8, 32), np.float32(np.linalg.qr(drawn(32, 32, seed=1))[0])
    arrays = {leaf(x): x, leaf(turn): turn}
    y, matrix = arrays
    for _ in range(30):
        y, x = apply("matmul", y, matrix), x @ turn
    (y,) = propagate([y], arrays).results
    assert y.share_of_bound(x).max() <= 1 and y.bound.max() < 2e-3


def test_beside_a_kink_either_slope_is_right_and_elsewhere_only_one():
    x = np.float32([1 / 3, 0.7, 0.1])
    symbol = leaf(x)
    y = apply("relu", apply("sub", apply("mul", symbol, 3.0), 1.0))
    gradient = propagate([y], {symbol: x}, [np.ones(3)]).gradients[symbol]
    for slope in (0, 3):
        assert gradient.share_of_bound(np.float32([slope, 3, 0])).max() <= 1
    assert (gradient.share_of_bound(np.float32([3, 0, 3])) > 1).tolist() == [False, True, True]


def test_moved_data_is_exact_and_a_pole_is_free():
    x = drawn(4, 4)
    x[0] = 0.1
    symbol = leaf(x)
    results = [apply("transpose", symbol, axes=(1, 0)), apply("div", 1.0, centred(symbol))]
    moved, inverse = propagate(results, {symbol: x}).results
    assert not moved.bound.any()
    assert np.isinf(inverse.bound).all(1).tolist() == [True, False, False, False]


def test_the_multiple_keeps_its_chance_of_a_false_alarm(monkeypatch):
    monkeypatch.setattr("opspec.graph.propagate.FALSE_ALARM", 0.01)
    draws = np.random.default_rng(0).standard_normal((17, 20_000, 10))
    ratios = np.abs(draws[0]) / np.sqrt(np.mean(draws[1:] ** 2, 0))
    assert 0 < np.mean(ratios.max(1) > multiple_of_spread(16, 10)) < 0.01


@pytest.mark.parametrize("is_costly", [False, True])
def test_a_half_tensor_is_judged_as_a_whole_too(is_costly, monkeypatch):
    monkeypatch.setattr(judging, "_COSTLY_ELEMENTS", 0 if is_costly else 1 << 30)
    x = drawn(8, 32, 64, dtype="bfloat16")
    symbol, rng = leaf(x), np.random.default_rng(1)
    graph = Graph([apply("mul", apply("tanh", centred(symbol)), symbol)], {symbol: x})
    exact = np.tanh(np.float64(x) - np.float64(x).mean(-1, keepdims=True)) * np.float64(x)
    factors = {
        "": 1,
        "too large on the whole": 1.016,
        "too small at index 5 of axis 0": 1 - 0.02 * (np.arange(8) == 5)[:, None, None],
        "root mean square": 1 + 0.04 * rng.choice([-1, 1], x.shape),
    }
    for words, factor in factors.items():
        ((judged,),) = judge(graph, [[round_to(exact * factor, "bfloat16")]])
        assert judged.is_wrong == bool(words)
        assert not words or words in judged.excess.text


@pytest.mark.parametrize(
    ("where", "words"),
    [
        (np.s_[:, :, 32:], "all in the last 5 (32 to 36) of axis 2"),
        (np.s_[2], "all at index 2 of axis 0"),
        (np.s_[3, 0], "all at the last index (3) of axis 0 and at index 0 of axis 1"),
        (np.s_[:, 1::4], "all at indices 1 to 33 in steps of 4 of axis 1"),
        (np.s_[:, np.arange(37), np.arange(37)], "all on the diagonal"),
        (np.s_[:], "spread over the whole tensor"),
    ],
)
def test_the_place_of_the_wrong_elements_is_named(where, words):
    wrong = np.zeros((4, 37, 37), bool)
    wrong[where] = True
    assert places(wrong) == words


def test_a_composite_is_judged_like_any_op():
    x, grad = drawn(5, 7), drawn(5, 7, seed=1)
    symbol = leaf(x)
    op = Composite("centre", centred(symbol), {"x": symbol})
    expected = expect(op, [x], {}, grad)
    for name, given in (("y", x), ("grad_x", grad)):
        assert expected[name].share_of_bound(given - given.mean(-1, keepdims=True)).max() <= 1
        assert expected[name].share_of_bound(given - given[:, 1:].mean(-1, keepdims=True)).max() > 1
    with pytest.raises(SpecError, match=r"centre\.inputs"):
        Call.of(op, x[1:])
    with pytest.raises(SpecError, match="none of its inputs"):
        Composite("sum", apply("add", symbol, leaf(x)), {"x": symbol})
