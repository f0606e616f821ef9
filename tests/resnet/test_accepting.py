"""A run goes on after an accepted cause, and still finds any other fault."""

from opspec.runtime.reference import NumpyBackend
from support import resnet as planted
from support.resnet import first_fault, run_tiny


class Biased(NumpyBackend):
    name = "biased"

    def batch_norm(self, *tensors, **attrs):
        return super().batch_norm(*tensors, **attrs | {"unbiased": False})


def test_changed_statistics_are_accepted_and_the_rest_is_compared_across_backends():
    report = run_tiny(Biased, NumpyBackend, accept=["biased-variance", "tf32"])
    assert (report.status, report.accepted) == ("pass", ["biased-variance"])
    own, _, across = report.comparisons
    assert "float64 step" in own.checks and across.tensors > 0
    assert report.notes == ["tf32 was accepted, but no result needed it"]


def test_the_float64_step_follows_a_cause_that_changes_the_results():
    report = run_tiny(planted.LateEps, accept=["eps-1e-4"])
    (pair,) = report.comparisons
    assert (report.status, pair.accepted) == ("pass", {"eps-1e-4": ["layer4.1.bn1"]})
    assert "float64 step" in pair.checks


def test_another_fault_is_still_found():
    class Both(Biased, planted.GradientOffByAPercent):
        pass

    fault = first_fault(run_tiny(Both, accept=["biased-variance"]))
    assert (fault.layer, fault.cause_id) == ("layer2.1.conv1", "constant-factor")
