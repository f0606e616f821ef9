"""`opspec resnet --dtype`."""

import json

import pytest

from opspec.files import InputError
from opspec.runtime.reference import NumpyBackend
from opspec_conformance.resnet import network
from opspec_jax.backend.adapter import JaxBackend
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
@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_a_framework_trains_in_it(framework, dtype):
    report = run_tiny(framework, settings={"dtype": dtype}, modes=["eager"])
    assert report.status == "pass", report.comparisons[0].faults


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "layers"), [(1, []), (1.1, ["maxpool"])])
def test_jit_may_pool_values_that_it_has_not_rounded(factor, layers, monkeypatch):
    monkeypatch.setitem(network._BLOCKS, 18, (1,))

    class Pooling(JaxBackend):
        dtypes = ("bfloat16", "float32")

        def compile(self, function, mode):
            jitted = super().compile(function, mode)

            def run(*arguments):
                self.factor = factor
                result, self.factor = jitted(*arguments), 1
                return result

            return run

        def max_pool2d(self, x, **attrs):
            return super().max_pool2d(x, **attrs) * getattr(self, "factor", 1)

    report = run_tiny(Pooling, settings={"dtype": "bfloat16"}, reference=False)
    assert [fault.layer for pair in report.comparisons for fault in pair.faults] == layers


def test_a_backend_must_declare_it():
    class Single(NumpyBackend):
        dtypes = ("float32",)

    with pytest.raises(InputError, match="trains in bfloat16, which numpy does not declare"):
        run_tiny(Single, settings={"dtype": "mixed"})


@pytest.mark.parametrize("dtype", ["bfloat16", "mixed"])
@pytest.mark.parametrize("backend", ["numpy", "native"])
def test_all_six_ops_train_in_it(backend, dtype):
    assert run_tiny(backend, settings={"dtype": dtype, "variant": "all-ops"}).status == "pass"
