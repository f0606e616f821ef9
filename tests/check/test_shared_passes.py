"""A pass is reused for the same bits from a later backend, and for nothing else."""

import json

import numpy as np
import pytest

from opspec.ops import OPS
from opspec.spec.call import Call
from opspec_conformance.engine.assess import Assessor
from support.commands import backend_file, run
from support.correct import Tf32
from support.plain import Plain

X = np.random.default_rng(0).standard_normal((4, 4), dtype=np.float32)
CALL = Call.of(OPS["linear"], X, X, grad=X)


def test_the_same_bits_are_not_judged_twice(monkeypatch):
    first = Assessor(CALL, []).attempt(Plain())
    monkeypatch.delattr(Assessor, "assess")
    assert Assessor(CALL, [first]).attempt(Plain()) is first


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

    first = Assessor(CALL, []).attempt(Plain())
    second = Assessor(CALL, [first]).attempt(Spoilt())
    assert (first.status, second.status, second.digest) == ("pass", "fail", b"")


def test_a_pass_under_a_declared_accuracy_covers_no_other_backend():
    class Undeclared(Tf32):
        accuracy = ()

    first = Assessor(CALL, []).attempt(Tf32())
    second = Assessor(CALL, [first]).attempt(Undeclared())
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
