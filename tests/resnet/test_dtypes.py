"""`opspec resnet --dtype`."""

import json

import pytest

from opspec.files import InputError
from opspec.runtime.reference import NumpyBackend
from opspec_conformance.resnet import network
from support.resnet import first_fault, run_tiny


@pytest.fixture(autouse=True)
def two_blocks_for_eighteen(monkeypatch):
    monkeypatch.setitem(network._BLOCKS, 18, (1, 1))


class WrongInBfloat16(NumpyBackend):
    def linear(self, x, weight, bias):
        y = super().linear(x, weight, bias)
        return y * y.dtype.type(1.03) if y.dtype.name == "bfloat16" else y


@pytest.mark.parametrize("dtype", ["bfloat16", "mixed"])
def test_a_fault_that_only_bfloat16_has_is_found(dtype):
    assert first_fault(run_tiny(WrongInBfloat16, settings={"dtype": dtype})).layer == "fc"


def test_mixed_precision_keeps_the_norms_parameters_in_float32_and_its_baseline_repeats(tmp_path):
    seen, path = set(), tmp_path / "baseline.json"

    class Watched(NumpyBackend):
        def batch_norm(self, x, weight, *others, **attrs):
            seen.add((x.dtype.name, weight.dtype.name))
            return super().batch_norm(x, weight, *others, **attrs)

    settings = {"dtype": "mixed", "optimizer": "momentum"}
    assert run_tiny(Watched, settings=settings, save_baseline=path).status == "pass"
    assert ("bfloat16", "float32") in seen and ("bfloat16", "bfloat16") not in seen
    assert json.loads(path.read_text())["format"] == 2
    assert run_tiny(Watched, baseline=path).baseline[0].verdict == "identical"


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "mixed"])
def test_torch_trains_in_it(dtype):
    report = run_tiny("torch", settings={"dtype": dtype}, modes=["eager"])
    assert report.status == "pass", report.comparisons[0].faults


def test_a_backend_must_declare_it():
    class Single(NumpyBackend):
        dtypes = ("float32",)

    with pytest.raises(InputError, match="trains in bfloat16, which numpy does not declare"):
        run_tiny(Single, settings={"dtype": "mixed"})
