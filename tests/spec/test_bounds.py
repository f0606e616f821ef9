import numpy as np
import pytest

from opspec.expected import Expected
from opspec.ops import OPS
from opspec.spec.call import Call
from opspec.spec.rounding import Precision
from opspec_conformance.engine.assess import Assessor
from opspec_conformance.engine.judge import expected_for

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("value", "bound", "actual", "right"),
    [
        (1, 0.1, 1.05, True),
        (1, 0.1, 1.2, False),
        (1, 0, 1.001, False),
        (0, 0, -0.0, True),
        (1, 1e30, NAN, False),
        (1, INF, NAN, True),
        (NAN, 0, NAN, True),
        (NAN, 0, 0, False),
        (NAN, 0, INF, False),
        (INF, 0, INF, True),
        (INF, 0, -INF, False),
        (INF, 0, NAN, False),
        (INF, 0, 65504, False),
        (7e4, 40, INF, True),
        (7e4, 40, 65504, False),
        (6e4, 40, INF, False),
    ],
)
def test_one_element(value, bound, actual, right):
    expected = Expected(np.array([value], float), np.array([bound], float), "float16")
    assert (expected.share_of_bound(np.array([actual], np.float16)) <= 1).all() == right


def test_integers_are_exact_until_the_sum_outgrows_its_type():
    def bound(value):
        return expected_for(Call.of(OPS["linear"], *[np.full((1, 4), value, np.float32)] * 2))[
            "y"
        ].bound

    assert bound(2048) == 0
    assert bound(2049) > 0


def test_repeated_terms_get_the_worst_case_factor():
    p, varied = Precision("float32"), np.random.default_rng(0).normal(size=(1, 4096))
    assert p.repeats(varied, [1]) < 1e-3
    assert p.repeats(np.full((1, 4096), 100.1), [1]) == 1
    assert p.repeats(1e6 + varied, [1]) > 0.4


def test_a_sequential_sum_of_equal_values_conforms():
    x = np.full((1, 1, 512, 512), 100.1, np.float32)
    drifted = np.cumsum(x, dtype=np.float32)[-1:].reshape(1, 1) / np.float32(x.size)
    assert abs(drifted - 100.1) > 0.05
    assert Assessor(Call.of(OPS["global_avg_pool2d"], x)).assess({"y": drifted}).status == "pass"


def test_a_bound_that_admits_anything_is_vacuous():
    x = np.full((65536, 1), 100.1, np.float32)
    normalised = Assessor(Call.of(OPS["batch_norm"], x, training=True))
    assert normalised.assess({"y": np.full_like(x, 0.992)}).status == "vacuous"
    assert Assessor(Call.of(OPS["relu"], -x)).assess({"y": np.zeros_like(x)}).status == "pass"
