"""A fixed sample of the cases on each real backend. `make check-full` runs the rest."""

import json

import pytest

from support.commands import ROOT, run
from support.native import NATIVE_OPS
from support.results import assert_all_judged_and_passed

pytestmark = pytest.mark.slow

SIX = [word for op in NATIVE_OPS for word in ("--op", op)]


def check(tmp_path, *arguments):
    result = run("check", *arguments, "--jobs", 1, "--json", tmp_path / "report.json")
    return result, json.loads((tmp_path / "report.json").read_text())


@pytest.mark.parametrize(
    ("backend", "arguments"),
    [
        ("torch", ["--shard", "1/20"]),
        ("paddle", ["--shard", "1/20"]),
        ("jax", ["--shard", "1/80"]),
        ("native", [*SIX, "--shard", "1/4"]),
        ("torch-native", [*SIX, "--shard", "2/24"]),
        ("paddle-native", [*SIX, "--shard", "3/24"]),
        ("jax-native", [*SIX, "--shard", "4/40"]),
    ],
)
def test_the_backend_conforms(tmp_path, backend, arguments):
    result, report = check(tmp_path, backend, *arguments)
    assert result.returncode == 0, result.stdout
    assert_all_judged_and_passed(report["results"], NATIVE_OPS, immutable="jax" in backend)


def test_stock_paddles_faults_are_found_and_named(tmp_path):
    ops = ["--op", "conv2d", "--op", "max_pool2d", "--op", "hswish"]
    strata = ["--stratum", "attrs", "--stratum", "values"]
    result, report = check(tmp_path, "paddle-raw", *ops, *strata, "--dtype", "float32")
    assert result.returncode == 1
    assert {(group["op"], group["cause"]) for group in report["groups"]} >= {
        ("conv2d", 'the dilation is dropped when the padding is "same"'),
        ("max_pool2d", "NaN is dropped: it must propagate"),
        ("max_pool2d", "the maximum starts from -3.4e38, not from -inf"),
        ("max_pool2d", "ceil mode keeps a last window that starts past the input"),
        ("hswish", "an intermediate value overflows, though the result fits"),
    }


@pytest.mark.parametrize(
    ("ops", "code"),
    [
        (["conv2d", "hswish", "batch_norm", "avg_pool2d", "relu", "softmax"], 0),
        (["max_pool2d", "pad", "elu", "sigmoid"], 1),
    ],
)
def test_onnxruntime_passes_and_fails_the_ops_that_the_docs_say(tmp_path, ops, code):
    chosen = [word for op in ops for word in ("--op", op)]
    backend = f"{ROOT}/examples/onnxruntime_backend.py:Ort"
    result, report = check(tmp_path, backend, *chosen, "--shard", "1/4" if code else "1/16")
    assert result.returncode == code, result.stdout
    assert {r["op"] for r in report["results"] if r["status"] == "pass"} == set(ops)
    assert {group["op"] for group in report["groups"]} == set(ops if code else ())
