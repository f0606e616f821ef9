"""`assert_conforms`, `compare --op`, `show` and `check`, when the name is a primitive's."""

import numpy as np
import pytest

from opspec import SpecError
from opspec.files import InputError
from opspec.ops import MAIN_OPS, OPS
from opspec_conformance import assert_conforms
from opspec_conformance.cases.plan import Selection
from opspec_conformance.check.report import CheckReport, Subject
from opspec_conformance.engine.outcome import Outcome, Status
from support.commands import run

X = np.float32([[0.1, 0.2, 0.3], [4, 5, 6]])


def test_results_and_gradients_are_judged():
    assert_conforms("mul", X * 0.1, X, 0.1)
    assert_conforms("pow", {"y": X * X, "grad_x": 2 * X}, X, 2, grad=np.ones_like(X))
    assert_conforms("less", X < 1, X, 1)
    assert_conforms("where", np.where(X < 1, X, 0), X < 1, X, 0)
    assert_conforms("join", np.hstack([X, X]), X, X, axis=1)
    with pytest.raises(AssertionError, match="more than rounding"):
        assert_conforms("sum", X.mean(1), X, axes=1)
    with pytest.raises(AssertionError, match="must be exact"):
        assert_conforms("argmax", X.argmin(1), X, axis=1)


def test_a_python_int_takes_the_type_of_an_integer_tensor():
    x = np.int8([100, -3])
    assert_conforms("mul", x * np.int8(2), x, 2)
    with pytest.raises(SpecError, match="int8 cannot hold y=300"):
        assert_conforms("mul", x, x, 300)


def test_check_says_that_a_primitive_has_no_cases():
    with pytest.raises(InputError, match="mul is a primitive"):
        Selection(["mul"])


@pytest.mark.slow
def test_compare_judges_a_result_of_ones_own_and_runs_no_backend(tmp_path):
    for name, array in {"x": X, "right": X.cumsum(1), "wrong": X.cumsum(0)}.items():
        np.save(tmp_path / name, array)
    call = ("compare", "x.npy", "--op", "cumsum", "--attr", "axis=1")
    assert run(*call, "--actual", "right.npy", cwd=tmp_path).returncode == 0
    assert run(*call, "--actual", "wrong.npy", cwd=tmp_path).returncode == 1
    refused = run(*call, "--on", "numpy", cwd=tmp_path)
    assert (refused.returncode, "is a primitive" in refused.stderr) == (2, True)


@pytest.mark.slow
def test_show_has_the_primitives_last():
    lines = run("show").stdout.splitlines()
    assert tuple(line.partition("(")[0] for line in lines[:6]) == MAIN_OPS
    assert "cumsum" in lines[-1]
    assert "cumsum.axis" in run("show", "cumsum").stdout


def test_a_report_lists_the_main_ops_first():
    report = CheckReport(backends=[subject := Subject("mine")])
    for op in sorted(OPS.own):
        report.add(subject, op, f"{op}/0", Outcome(Status.PASS))
    assert tuple(report.ops[:7]) == (*MAIN_OPS, "add")
