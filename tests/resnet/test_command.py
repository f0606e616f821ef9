"""The command line, its reports and baselines."""

import json
import sys
import tracemalloc

import numpy as np
import pytest

from opspec.runtime.reference import NumpyBackend
from opspec_conformance.cli import main
from support.resnet import TINY_OPTIONS, LateEps, run_tiny

pytestmark = pytest.mark.slow


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["opspec", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    path = tmp_path_factory.mktemp("baseline") / "resnet.json"
    run_tiny("numpy", save_baseline=path)
    return path


def test_a_failure_is_reported_everywhere_and_replays(command, tmp_path):
    backend = "support.resnet:LateEps"
    code, text = command("resnet", backend, *TINY_OPTIONS, "--json=r.json", "--html=r.html")
    assert code == 1
    assert "first fault: layer4.1.bn1 (batch_norm), y, at step 1" in text
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["format"], report["status"]) == (1, "fail")
    assert "layer4.1.bn1 (batch_norm), forward" in (tmp_path / "r.html").read_text()
    assert command("replay", report["comparisons"][0]["faults"][0]["case"], backend)[0] == 1


def test_a_file_name_stays_text_in_the_page(command, tmp_path):
    np.savez("<b>.npz", images=np.random.default_rng(0).random((4, 8, 8)), labels=[0, 1, 2, 3])
    assert command("resnet", "numpy", *TINY_OPTIONS, "--data=<b>.npz", "--html=r.html")[0] == 0
    page = (tmp_path / "r.html").read_text()
    assert "&lt;b&gt;.npz" in page
    assert "<b>" not in page


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--depth=20"], "18, 34, 50, 101, 152"),
        (["--steps=0"], "--steps"),
        (["--lr=nan"], "--lr"),
        (["--batch=1", "--size=32"], "one value a channel"),
        (["--size=100000"], "past the limit"),
        (["--mode=jit"], "unknown mode"),
        (["--data=nowhere"], "no such data"),
        (["--baseline=b.json", "--json=b.json"], "a file of its own"),
    ],
)
def test_wrong_usage_is_one_line(command, options, message):
    code, text = command("resnet", "numpy", *options)
    assert (code, text.count("\n")) == (2, 1)
    assert message in text


def test_a_baseline_tells_the_same_bits_from_rounding_from_a_fault(baseline):
    class Float32Sums(NumpyBackend):
        def linear(self, x, weight, bias):
            return x @ weight.T + bias

    assert baseline.stat().st_size < 20_000
    results = [run_tiny(b, baseline=baseline).baseline[0] for b in ("numpy", Float32Sums, LateEps)]
    assert [result.verdict for result in results] == ["identical", "rounding", "fault"]
    assert "by fc.y" in results[1].detail
    assert "layer4.1.bn1" in results[2].detail


def test_a_baseline_brings_its_settings_and_refuses_others(command, baseline):
    code, text = command("resnet", "numpy", f"--baseline={baseline}")
    assert code == 0
    assert "identical" in text
    code, text = command("resnet", "numpy", f"--baseline={baseline}", "--seed=1")
    assert code == 2
    assert "made with --seed 0" in text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 3}, "format 3"),
        ({"inputs": "other"}, "other weights or data"),
        ({"backends": {"numpy": {}}}, "backends.numpy.versions: is missing"),
    ],
)
def test_an_unusable_baseline_is_refused(command, baseline, tmp_path, change, message):
    (tmp_path / "b.json").write_text(json.dumps(json.loads(baseline.read_text()) | change))
    code, text = command("resnet", "numpy", "--baseline=b.json")
    assert code == 2
    assert message in text


def test_a_failing_run_leaves_the_old_baseline(tmp_path):
    (tmp_path / "b.json").write_text("old")
    run_tiny(LateEps, save_baseline=tmp_path / "b.json")
    assert (tmp_path / "b.json").read_text() == "old"


def test_memory_does_not_grow_with_the_steps():
    def peak(steps):
        tracemalloc.start()
        run_tiny("support.resnet:OnlyRelu", settings={"steps": steps, "width": 8})
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(4) < 1.1 * peak(2)
