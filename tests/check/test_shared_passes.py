"""A pass is reused for the same bits from a later backend, and for nothing else."""

import json

import numpy as np
import pytest

from opspec_conformance.check import outcome
from opspec_conformance.problem import Problem
from support.commands import backend_file, run
from support.correct import Tf32
from support.plain import Plain

X = np.random.default_rng(0).standard_normal((4, 4), dtype=np.float32)
PROBLEM = Problem.of("linear", X, X, grad=X)


def test_the_same_bits_are_not_judged_twice(monkeypatch):
    first = outcome.attempt(Plain(), PROBLEM, passes=[])
    monkeypatch.delattr(outcome, "assess")
    assert outcome.attempt(Plain(), PROBLEM, passes=[first]) is first


@pytest.mark.parametrize(
    "spoil",
    [
        lambda dx: dx * np.float32(1.001),
        lambda dx: dx.reshape(2, 8),
        lambda dx: dx.view(np.int32),
        lambda dx: None,
    ],
)
def test_other_results_are_judged_afresh(spoil):
    class Spoilt(Plain):
        def linear_grad(self, *tensors):
            dx, *others = super().linear_grad(*tensors)
            return spoil(dx), *others

    first = outcome.attempt(Plain(), PROBLEM, passes=[])
    second = outcome.attempt(Spoilt(), PROBLEM, passes=[first])
    assert (first.status, second.status, second.digest) == ("pass", "fail", b"")


def test_a_pass_under_a_declared_accuracy_covers_no_other_backend():
    class Undeclared(Tf32):
        accuracy = ()

    first = outcome.attempt(Tf32(), PROBLEM, passes=[])
    second = outcome.attempt(Undeclared(), PROBLEM, passes=[first])
    assert (first.status, second.status) == ("pass", "fail")


def test_a_backend_gets_the_same_report_after_another_as_alone(tmp_path):
    mine = backend_file(tmp_path, "    def hswish(self, x): return x * np.clip(x + 3, 0, 6) / 6")
    (tmp_path / "first").mkdir()
    first = backend_file(tmp_path / "first", "    def hswish(self, x): return right(x)", "first")
    reports = []
    for backends in ([mine], [first, mine]):
        path = tmp_path / "report.json"
        run("check", *backends, "--op", "hswish", "--json", path)
        results = json.loads(path.read_text())["results"]
        reports.append([result for result in results if result["backend"] == "mine"])
    assert reports[0] == reports[1]
    assert {result["status"] for result in reports[0]} == {"pass", "fail"}
