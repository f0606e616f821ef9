"""The tests of a whole half tensor: what they must catch, and what they must let pass."""

from dataclasses import replace

import numpy as np
import pytest

from opspec.ops import OPS
from opspec.spec.call import Call
from opspec.spec.dtypes import HALVES, round_to, widen
from opspec_conformance import assert_conforms
from opspec_conformance.cases.plan import Selection, plan
from opspec_conformance.engine.assess import Assessor
from opspec_conformance.engine.judge import expected_for, judge
from support.correct import Inverting
from support.faulty_halves import ROUNDING_OPS, Truncating
from support.power import false_alarms
from support.stepwise import Stepwise, StepwiseAutodiff, StepwiseReciprocals

STYLES = (Stepwise, StepwiseReciprocals, StepwiseAutodiff)


def cases(op, dtype="bfloat16"):
    """The stratum made for these tests, then the plainest cases."""
    sketches = plan(Selection([op], strata=["rounding", "attrs"]), [dtype], graphs=False)
    return sorted(sketches, key=lambda sketch: sketch.stratum != "rounding")


def fails(backend, sketches):
    return any(Assessor(one.build()).attempt(backend, False).status == "fail" for one in sketches)


@pytest.mark.parametrize("op", OPS)
def test_each_result_and_gradient_fails_if_it_is_3_percent_off(op):
    unseen = None
    for sketch in cases(op):
        expected = expected_for(sketch.build())
        unseen = unseen or {(name, factor) for name in expected for factor in (0.97, 1.03)}
        for name, factor in [pair for pair in unseen if pair[0] in expected]:
            off = round_to(expected[name].value * factor, expected[name].dtype)
            if not judge(expected, {name: off})[0].ok:
                unseen.remove((name, factor))
        if not unseen:
            return
    pytest.fail(f"passes: {unseen}")


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("op", ROUNDING_OPS)
def test_a_store_that_truncates_fails(op, dtype):
    assert fails(Truncating(), cases(op, dtype))


@pytest.mark.parametrize("factor", 1 - 2.0**-8 * np.linspace(0.5, 1, 11))
def test_a_constant_that_rounds_down_is_not_taken_for_truncation(factor):
    x = round_to(np.random.default_rng(0).normal(size=4096), "bfloat16")
    y = round_to(np.where(x > 0, widen(x), widen(x) * 0.013 * factor), "bfloat16")
    assert_conforms("leaky_relu", y, x, slope=0.013)


@pytest.mark.parametrize("op", ["hswish", "sigmoid", "elu", "softmax", "cross_entropy"])
def test_step_by_step_kernels_pass_on_repeated_and_clustered_values(op):
    first, fills = OPS[op].inputs[0], ("constant", "ties", "small", "offset", "saturating")
    sketches = [cases(op, dtype)[0] for dtype in HALVES]
    assert not false_alarms([replace(s, fills={first: fill}) for s in sketches for fill in fills])


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("op", ["batch_norm", "inplace_abn"])
def test_errors_that_a_channel_shares_are_rounding(op, style):
    rng = np.random.default_rng(0)
    for shape, mean, spread in (((900, 1), 0.3, 1), ((300, 3), 5, 0.2), ((6, 200), -2.3, 0.05)):
        x, grad = (round_to(rng.normal(m, spread, shape), "bfloat16") for m in (mean, 1))
        weight, bias = round_to(rng.normal(size=(2, shape[1])), "bfloat16")
        call = Call.of(OPS[op], x, weight, bias, grad=grad, training=True)
        assert not Assessor(call).attempt(style(), diagnose=False).is_bad


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("op", Stepwise.differs_in)
def test_rounds_once_tells_float32_inside_from_step_by_step(op, dtype):
    def strict(base):
        return type("Strict", (base,), {"accuracy": ("rounds-once",)})()

    assert fails(strict(Stepwise), cases(op, dtype))
    assert not fails(strict(Inverting), cases(op, dtype)[:2])


def test_rounds_once_is_half_an_ulp():
    x = round_to([-1.9], "bfloat16")
    exact = widen(x) * 0.9975
    nearest = round_to(exact, "bfloat16")
    other = (nearest.view(np.uint16) + 1).view(x.dtype)
    assert 0.5 < abs(widen(other) - exact) * 128 < 0.9
    assert_conforms("leaky_relu", other, x, slope=0.9975)
    assert_conforms("leaky_relu", nearest, x, slope=0.9975, accuracy="rounds-once")
    with pytest.raises(AssertionError, match="more than rounding"):
        assert_conforms("leaky_relu", other, x, slope=0.9975, accuracy="rounds-once")
