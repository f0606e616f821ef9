"""The conformance suite on the emulated kernels: samples, in each order of the threads."""

import json
import sys

import pytest

from support.cuda import BACKENDS, CUDA_OPS, environment, run
from support.results import assert_all_judged_and_passed

pytestmark = pytest.mark.slow


def check(report, target, order, *options):
    command = [sys.executable, "-m", "opspec_conformance", "check", f"{BACKENDS}:{order}"]
    done = run(*command, *options, "--json", report, env=environment(target))
    assert report.exists(), done.stdout
    return done, json.loads(report.read_text())["results"]


@pytest.mark.parametrize(
    ("target", "order", "shard"),
    [
        ("emulated", "Forward", "1/6"),
        ("emulated", "Reverse", "2/24"),
        ("emulated", "Shuffled", "3/24"),
        ("emulated", "Unaligned", "4/24"),
        ("sanitized", "Shuffled", "5/24"),
    ],
)
def test_the_five_ops_conform(tmp_path, target, order, shard):
    ops = [f"--op={name}" for name in CUDA_OPS]
    done, results = check(tmp_path / "report.json", target, order, *ops, "--shard", shard)
    assert done.returncode == 0, done.stdout
    assert_all_judged_and_passed(results, CUDA_OPS)


def test_the_suite_fails_kernels_that_lack_their_barrier(tmp_path):
    sample = ["--op=batch_norm", "--dtype=float32", "--shard=1/20"]
    done, results = check(tmp_path / "report.json", "no_barrier", "Forward", *sample)
    assert done.returncode == 1
    assert "fail" in {row["status"] for row in results}
