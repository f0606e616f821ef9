"""`compare` and `resnet` give each backend a process of its own."""

import json
import sys

import numpy as np
import pytest

import opspec
from opspec_conformance import cli
from support.resnet import TINY_OPTIONS, run_tiny

SOURCE = """\
import ctypes, os, sys, time
import numpy as np
from opspec.runtime.reference import NumpyBackend

sys.path.insert(0, os.path.dirname(__file__) + "/src")
import kernels

class Mine(NumpyBackend):
    name = "mine"

    def relu(self, x):
        {before}
        return kernels.relu(x)
"""
RIGHT, WRONG = "x * (x > 0)", "abs(x)"
# What the backend does, the status that it gets, and what is said of it.
ENDINGS = [
    ("sys.exit(0)", "error", "SystemExit"),
    ("print('last words'); os._exit(0)", "crash", "exited with code 0"),
    ("print('last words'); ctypes.string_at(0)", "crash", "SIGSEGV"),
]


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.float32([-1, 2]))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["opspec", *arguments, "--json=report.json"])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        report = tmp_path / "report.json"
        document = json.loads(report.read_text()) if report.exists() else None
        return stop.value.code, "".join(capsys.readouterr()), document

    return run


@pytest.fixture
def backend(tmp_path):
    def write(folder, formula=RIGHT, before="pass"):
        (tmp_path / folder / "src").mkdir(parents=True)
        (tmp_path / folder / "src/kernels.py").write_text(f"def relu(x): return {formula}")
        (tmp_path / folder / "mine.py").write_text(SOURCE.format(before=before))
        return f"{folder}/mine.py:Mine"

    return write


def one_op(command, *backends_and_options):
    code, text, report = command("compare", "--op=relu", "x.npy", *backends_and_options)
    return code, text, [(line["backend"], line["status"]) for line in report["results"]]


def test_two_backends_of_one_op_each_have_their_own_modules(command, backend):
    right, wrong = backend("a"), backend("b", WRONG)
    code, _, lines = one_op(command, "--on", right, "--on", wrong)
    assert (code, lines) == (1, [("mine", "pass"), (wrong, "fail")])


@pytest.mark.parametrize(("ending", "status", "words"), ENDINGS)
def test_a_backend_that_ends_fails_alone(command, backend, ending, status, words):
    code, text, lines = one_op(command, "--on", backend("a", before=ending), "--on=numpy")
    assert (code, lines) == (1, [("mine", status), ("numpy", "pass")])
    assert words in text
    assert ("last words" in text) == (status == "crash")


def test_a_hang_is_a_timeout(command, backend):
    hangs = backend("a", before="time.sleep(600)")
    code, _, lines = one_op(command, "--on", hangs, "--timeout=3")
    assert (code, lines) == (1, [("mine", "timeout")])


def test_a_replay_goes_on_past_a_crash_and_leaves_that_op(command, backend):
    ops, x = opspec.load("numpy"), np.float32([-1, 2])
    with opspec.record(ops) as trace:
        ops.relu(ops.sigmoid(ops.relu(x)))
    trace.save("model.trace")
    code, text, report = command(
        "compare", "model.trace", "--on", backend("a", before=ENDINGS[1][0])
    )
    assert (code, [one["layer"] for one in report["differences"]]) == (1, ["relu #1"])
    for words in ("last words", "2 of 3 calls judged", "1 call of an op that had crashed"):
        assert words in text


def statuses(report):
    return [(pair["backend"], pair["against"], pair["status"]) for pair in report["comparisons"]]


def test_resnet_keeps_the_others_results_and_still_compares_them(command, backend):
    late = "if x.dtype == np.float64: print('last words'); os._exit(0)"
    right, dies, wrong = backend("a"), backend("b", before=late), backend("c", WRONG)
    code, text, report = command("resnet", right, dies, wrong, "numpy", *TINY_OPTIONS)
    assert code == 1
    assert statuses(report) == [
        (right, "reference", "pass"),
        (dies, "reference", "fail"),
        (dies, f"{right} eager", "unsupported"),
        (wrong, "reference", "fail"),
        (wrong, f"{right} eager", "unsupported"),
        ("numpy", "reference", "pass"),
        ("numpy", f"{right} eager", "pass"),
    ]
    lost, across = report["comparisons"][1], report["comparisons"][-1]
    assert (lost["faults"][0]["check"], lost["checks"]) == ("crash", ["lock-step"])
    assert "last words" in text
    assert across["checks"] == ["float64 step"]


@pytest.mark.parametrize(("ending", "check", "words"), ENDINGS[:2])
def test_a_backend_that_ends_breaks_a_baseline(command, backend, tmp_path, ending, check, words):
    run_tiny("numpy", save_baseline=tmp_path / "old.json")
    code, text, report = command("resnet", backend("a", before=ending), "--baseline=old.json")
    assert (code, report["baseline"][0]["verdict"]) == (1, "fault")
    assert report["comparisons"][0]["faults"][0]["check"] == check
    assert words in text
