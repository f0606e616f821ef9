"""Another package's framework, found through its entry point, in workers too."""

import sys

import pytest

from support import commands
from support.commands import ROOT, run

POINTS = """
[opspec.frameworks]
toy = toy:FRAMEWORK
broken = no_such_module:FRAMEWORK
[opspec.backends]
toy = toy:Backend
"""
PROGRAM = """
import sys, numpy as np, opspec
from pathlib import Path
from opspec.runtime.frameworks import is_traced
from opspec.trace.reader import TraceFile

x = np.float32([-1, 2])
opspec.relu(x)
assert "toy" not in sys.modules
import toy

class Parameter(toy.Tensor): ...

with opspec.record(opspec.load("toy")) as trace:
    assert opspec.relu(Parameter(x)).data.tolist() == [0, 2]
trace.save("toy.trace")
assert [call.op for call in TraceFile(Path("toy.trace")).nodes if call.is_call] == ["relu"]
assert is_traced(toy.Tensor(None))
opspec.add(toy.Tensor(x), x)
"""


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    folder = tmp_path / "toy-1.0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Name: toy\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text(POINTS)
    (tmp_path / "toy.py").write_text((ROOT / "tests/support/toy_framework.py").read_text())
    monkeypatch.setitem(commands.ENVIRONMENT, "PYTHONPATH", str(tmp_path))


def test_its_tensors_choose_its_backend_and_are_recorded(tmp_path):
    result = run("-c", PROGRAM, cwd=tmp_path, program=[sys.executable])
    assert "got x='toy', y='numpy'" in result.stderr.splitlines()[-1], result.stderr


def test_workers_know_it():
    result = run("check", "toy", "--op", "relu", "--stratum", "values", "--jobs", 1)
    assert result.returncode == 0, result.stdout + result.stderr
