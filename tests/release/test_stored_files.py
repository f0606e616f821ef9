"""The commands open what the release stored, and new reports keep the old keys."""

import numpy as np
import pytest

from support.commands import run
from support.released import BENCH, read_json, values

pytestmark = pytest.mark.slow


@pytest.fixture
def opspec(samples):
    """Run a command among the samples, and demand its exit code."""

    def command(*arguments, exits):
        result = run(*arguments, cwd=samples)
        assert result.returncode == exits, result.stdout + result.stderr
        # Python's own exit code for an exception is 1 too.
        assert "Traceback" not in result.stderr
        return result.stdout

    return command


def keys(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in keys(item, f"{path}[]")}
    if isinstance(value, dict):
        return {path}.union(*(keys(v, f"{path}/{k}") | {f"{path}/{k}"} for k, v in value.items()))
    return set()


def new_report(samples, like):
    old, new = read_json(samples / like), read_json(samples / "new.json")
    assert keys(old) - keys(new) == set()
    assert new["kind"] == old["kind"]
    return new


def test_shards_merge(opspec, samples):
    printed = opspec("merge", "shard1.json", "shard2.json", "--json", "new.json", exits=1)
    assert "another slope on the kinks" in printed
    merged = new_report(samples, like="shard1.json")
    shards = [read_json(samples / f"shard{number}.json") for number in (1, 2)]
    recorded = {result["case"]: result for shard in shards for result in shard["results"]}
    assert len(merged["results"]) == len(recorded) == 90
    for result in merged["results"]:
        assert recorded[result["case"]].items() <= result.items()
    failed = sorted(case for case, result in recorded.items() if result["status"] == "fail")
    assert sorted(case for group in merged["groups"] for case in group["cases"]) == failed


def test_a_saved_case_replays(opspec):
    case = "saved/kinked_hswish_1.safetensors"
    assert "grad_x" in opspec("replay", case, "kinked.py:Kinked", exits=1)
    opspec("replay", case, "numpy", exits=0)


def test_a_backend_checks_with_its_known_failures(opspec, samples):
    opspec("check", "kinked.py:Kinked", "--known", "known.txt", "--json", "new.json", exits=0)
    found = {(r["op"], r["status"]) for r in read_json(samples / "new.json")["results"]}
    assert found >= {("hswish", "known"), ("add", "pass"), ("max_pool2d", "pass")}


def test_exported_cases_verify(opspec, samples):
    opspec("verify", "exported", "--json", "new.json", exits=0)
    (result,) = read_json(samples / "new.json")["results"]
    assert (result["status"], result["gradients"]) == ("pass", True)


def test_a_new_export_keeps_its_keys(opspec, samples):
    opspec("export", "new", "--case", "max_pool2d/float32/attrs/default", exits=0)
    (samples / "new" / "manifest.json").rename(samples / "new.json")
    new_report(samples, like="exported/manifest.json")


def test_a_baseline_holds(opspec, samples):
    opspec("resnet", "paddle", "--baseline", "baseline.json", "--json", "new.json", exits=0)
    report = new_report(samples, like="resnet-report.json")
    assert read_json(samples / "baseline.json")["settings"].items() <= report["settings"].items()
    # Another processor may round differently.
    assert [entry["verdict"] for entry in report["baseline"]] in (["identical"], ["rounding"])


def test_traces_of_a_faithful_port_agree(opspec, samples):
    opspec("compare", "torch.trace", "faithful.trace", "--json", "new.json", exits=0)
    assert read_json(samples / "new.json")["verdict"] == "rounding"


def test_traces_with_another_eps_differ(opspec, samples):
    opspec("compare", "torch.trace", "other-eps.trace", "--json", "new.json", exits=1)
    report = new_report(samples, like="comparison.json")
    difference = report["differences"][0]
    assert (report["verdict"], difference["layer"]) == ("attribute", "1")
    assert "eps" in difference["message"]


def test_an_op_comparison_keeps_its_keys(opspec, samples):
    np.save(samples / "x.npy", values(2, 3))
    opspec("compare", "--op", "hswish", "x.npy", "--on", "numpy", "--json", "new.json", exits=0)
    new_report(samples, like="op-comparison.json")


def test_a_benchmark_report_keeps_its_keys(opspec, samples):
    opspec(*BENCH, "--threads", 1, "--json", "new.json", exits=0)
    new_report(samples, like="benchmark.json")


def test_the_failures_of_a_report_run_again(opspec, samples):
    opspec("check", "--failed", "shard1.json", "--json", "new.json", exits=1)
    old, new = (read_json(samples / name)["results"] for name in ("shard1.json", "new.json"))
    assert [r["case"] for r in new] == [r["case"] for r in old if r["status"] == "fail"]
