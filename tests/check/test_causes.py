"""A cause is right or absent, one fault is one group, and a cause can be accepted."""

import json
from functools import cache

import numpy as np
import pytest

import opspec
from opspec.files import InputError
from opspec.ops import OPS
from opspec_conformance import assert_conforms
from opspec_conformance.causes.catalogue import acceptable, theories_of
from opspec_conformance.check.grouping import clusters
from opspec_conformance.check.report import Harm
from opspec_conformance.reporting.cause_table import MARK, table
from support.commands import ROOT, backend_file, run
from support.naming import complaints, groups, outcomes
from support.plain import Plain
from support.power import FAULTS

RIGHT = opspec.load("numpy")
FEW = {"largest": 800, "part": 7}
BIASED = FAULTS["biased-running-variance"].backend


def ids(found):
    return [group.cause and group.cause.id for group in found]


def statuses(backend, op, *accept, **options):
    return {case.outcome.status for case in outcomes(backend(), op, accept, **FEW | options)}


@pytest.mark.parametrize(
    "name",
    [
        *("pool-last-tie", "elu-without-expm1", "softmax-clips", "half-matmul", "relu-drops-nan"),
        *(
            "elu-some-ulps-off",
            "softmax-clips-at-60",
            "variance-over-n-plus-1",
            "linear-keeps-12-bits",
        ),
        *("labels-8-bit", "leaky-slope-halved", "float64-noise", "eps-outside-root"),
        *("pool-padding-swapped", "pool-ignores-dilation"),
    ],
)
def test_a_fault_is_one_group_with_the_right_name_or_none(name):
    found = groups(FAULTS[name].backend(), FAULTS[name].op, **FEW)
    assert found and list(complaints(FAULTS[name], found)) == []


class BiasedAndWrongGradient(BIASED):
    def norm_gradients(self, dz, unit, gain, training):
        dx, dscale, dbias = super().norm_gradients(dz, unit, gain, training)
        return dx + 0.25, dscale, dbias


class BiasedButNotWhenLarge(BIASED):
    def stored_variance(self, variance, count, unbiased):
        return variance * (1.01 if len(variance) > 4000 else 1)


def test_two_faults_are_two_groups_and_the_convention_comes_last():
    found = groups(BiasedAndWrongGradient(), "batch_norm", dtypes=["float32"], **FEW)
    assert ids(found) == [None, "biased-variance"]
    assert [group.harm for group in found] == [Harm.ORDINARY, Harm.CONVENTION]


def test_two_faults_with_no_name_are_two_groups():
    class Two(Plain):
        def linear(self, x, weight, bias):
            y = super().linear(x, weight, bias)
            return np.roll(y, 1) if x.ndim == 3 else y

        def linear_grad(self, *tensors):
            dx, dweight, dbias = super().linear_grad(*tensors)
            return dx, np.roll(dweight, 1), dbias

    found = groups(Two(), "linear", dtypes=["float32"], largest=800, part=2)
    assert sorted(group.typical[0].wrong[0] for group in found) == ["grad_weight", "y"]


def test_a_passing_case_of_the_same_form_contradicts_a_cause():
    class Moody(Plain):
        def linear(self, x, weight, bias):
            return super().linear(x, weight, None if x.size and x.flat[0] > 0 else bias)

    assert ids(groups(Moody(), "linear", dtypes=["float32"], largest=800, part=2)) == [None]


def test_a_large_failure_that_does_not_repeat_keeps_its_group():
    class Once(Plain):
        failed = False

        def relu(self, x):
            fails, self.failed = not self.failed, True
            return super().relu(x) + x.dtype.type(fails)

    (case,) = outcomes(Once(), "relu", cases=["relu/float32/large/plain-w=65539"])
    assert case.size > 5000 and case.trial is None
    assert [group.cases for group in clusters([case])] == [[case]]


def test_a_cause_is_accepted_and_a_second_fault_is_not():
    assert statuses(BIASED, "batch_norm", "biased-variance", part=20) <= {
        "pass",
        "accepted",
        "vacuous",
    }
    assert "fail" in statuses(BiasedAndWrongGradient, "batch_norm", "biased-variance", part=40)
    large = {"cases": ["batch_norm/float32/large/plain-c=4099"], "largest": 10**6, "part": 1}
    assert statuses(BIASED, "batch_norm", "biased-variance", **large) == {"accepted"}
    assert statuses(BiasedButNotWhenLarge, "batch_norm", "biased-variance", **large) == {"fail"}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("softmax-clips-at-60", "softmax-clipped"),
        ("softmax-coarse-exp", "narrow-sums"),
        ("relu-nan-gives-7", "nan-dropped"),
        ("relu-slope-2-at-0", "kink-slope"),
    ],
)
def test_a_near_miss_is_not_accepted(name, cause):
    assert "fail" in statuses(FAULTS[name].backend, FAULTS[name].op, cause, part=3)


@cache
def norm_inputs():
    rng = np.random.default_rng(0)
    shapes = ((4, 3, 5), 3, 3, 3, 3)
    return [rng.uniform(0.5, 2, shape).astype(np.float32) for shape in shapes]


def test_several_causes_may_act_on_one_call():
    result = RIGHT.batch_norm(*norm_inputs(), training=True, unbiased=False, momentum=0.9)

    def check(*accept):
        assert_conforms("batch_norm", result, *norm_inputs(), training=True, accept=accept)

    check("biased-variance", "momentum-reversed")
    with pytest.raises(AssertionError, match="running_var"):
        check("momentum-reversed")


def test_causes_that_fit_equally_are_undecided():
    result = RIGHT.batch_norm(*norm_inputs(), training=True, momentum=0.0)
    with pytest.raises(AssertionError, match=r"undecided.*momentum-reversed.*statistics-frozen"):
        assert_conforms("batch_norm", result, *norm_inputs(), training=True, momentum=1.0)


def test_one_call_gets_no_name_by_luck():
    x, weight, bias = (np.float32(value) for value in ([[1, 2]], [[1, 1]], [1]))
    with pytest.raises(AssertionError) as failure:
        assert_conforms("linear", np.float32([[3]]), x, weight, bias)
    assert "cause" not in str(failure.value)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("biased-varience", "did you mean biased-variance"),
        *(
            (name, "cannot be accepted")
            for name in ("all-zeros", "constant-factor", "process-damaged")
        ),
    ],
)
def test_a_bad_id_is_refused(name, words):
    with pytest.raises(InputError, match=words):
        acceptable([name])


def test_the_command_shows_one_element_and_accepts(tmp_path):
    body = "    def hswish(self, x):\n        return np.where(np.isnan(x), np.float32(0), right(x))"
    command = ("check", backend_file(tmp_path, body), "--op", "hswish", "--stratum", "values")
    failed = run(*command, "--jobs", 1)
    assert failed.returncode == 1 and "[nan-dropped]" in failed.stdout
    assert "\n    x = [nan]\n" in failed.stdout

    path, accept = tmp_path / "report.json", ("--accept", "nan-dropped", "--accept", "tf32")
    accepted = run(*command, "--jobs", 1, *accept, "--json", path)
    assert accepted.returncode == 0
    assert accepted.stdout.rstrip().endswith("accepted; accepting nan-dropped.")
    assert "tf32 was accepted, but no result needed it" in accepted.stdout
    results = json.loads(path.read_text())["results"]
    assert {(r["status"], *r["accepted"]) for r in results} - {("unsupported",)} == {
        ("pass",),
        ("accepted", "nan-dropped"),
    }


def test_the_docs_list_every_id():
    page = (ROOT / "docs" / "causes.md").read_text()
    assert page.partition(MARK)[2] == table(), "run `make docs`"


def test_a_shortcut_for_an_unchanged_size_is_not_called_aligned_corners():
    class Copies(Plain):
        def resize(self, x, *, size, **attrs):
            same = attrs["layout"] == "NCHW" and x.shape[2:] == size
            return x.copy() if same else Plain.resize(self, x, size=size, **attrs)

    found = groups(Copies(), "resize", strata=["attrs"], dtypes=["float32"], largest=800)
    assert found and "resize-align-corners" not in ids(found)


def test_squares_that_overflow_are_not_called_narrow_sums():
    class HalfSquares(Plain):
        def moments(self, rows):
            mean = self.mean(rows, 1)
            return mean, self.mean(np.square(rows - mean).astype(self.stored) * rows**0, 1)

    found = groups(HalfSquares(), "group_norm", strata=["values"], dtypes=["float16"], largest=800)
    assert ids(found) == ["squares-overflow"]


def test_the_maximum_of_a_first_block_is_not_called_no_maximum():
    class FirstBlock(Plain):
        def shift(self, x, axis):
            block = x[..., :1024] if axis == x.ndim - 1 else x
            return x - block.max(axis, keepdims=True, initial=-np.inf)

    found = groups(FirstBlock(), "log_softmax", strata=["large"], dtypes=["float32"])
    assert found and "softmax-unshifted" not in ids(found)


def test_a_maximum_from_a_low_number_is_not_called_one_from_zero():
    class FromLow(Plain):
        def shift(self, x, axis):
            return x - x.max(axis, keepdims=True, initial=-1e30)

    found = groups(FromLow(), "softmax", strata=["values"], dtypes=["float32"])
    assert found and "max-from-zero" not in ids(found)


def test_a_floor_under_eps_is_caught():
    class Floored(Plain):
        def inverse_std(self, variance, eps):
            return Plain.inverse_std(self, variance, max(eps, 1e-12))

    assert groups(Floored(), "rms_norm", strata=["values"], dtypes=["float32"], largest=800)


def test_an_offset_that_wraps_in_a_large_table_is_caught():
    class Wraps(Plain):
        def embedding(self, indices, weight, *, padding_index):
            offsets = indices[..., None] * weight.shape[1] + np.arange(weight.shape[1])
            return weight.ravel()[offsets % 2**21]

    assert groups(Wraps(), "embedding", strata=["models"], dtypes=["float32"], largest=3_000_000)


def test_an_id_has_one_meaning():
    causes = {theory.cause for op in OPS.values() for theory in theories_of(op)}
    assert len({cause.id for cause in causes}) == len(causes)
