"""Editors and mypy know each op's arguments."""

import inspect
import re
import sys

import pytest

import opspec
from opspec.ops import OPS
from support.commands import ROOT, run

pytestmark = pytest.mark.slow

PROGRAM = """\
import numpy as np
import opspec

ops, x = opspec.load("numpy"), np.ones((1, 1, 4, 4), np.float32)
y: np.ndarray = ops.conv2d(opspec.relu(x), x, stride=(2, 1), padding=((0, 1), (1, 0)))
z, mean, variance = opspec.batch_norm(y, training=True)
opspec.conv2dd(x, x)  # wrong
ops.conv2dd(x, x)  # wrong
ops.softmax(x, dim=0)  # wrong
opspec.softmax(x, dim=0)  # wrong
opspec.batch_norm(x)  # wrong
opspec.relu(3)  # wrong
ops.max_pool2d(x, "3")  # wrong
text: str = opspec.hswish(x)  # wrong


class Mine(opspec.Backend):
    def vjp(self) -> None: ...  # wrong
"""


def test_mypy_refuses_each_mistake_and_nothing_else(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    result = run(tmp_path / "program.py", cwd=ROOT, program=[sys.executable, "-m", "mypy"])
    refused = {int(line) for line in re.findall(r"program.py:(\d+): error", result.stdout)}
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert refused == {number for number, line in lines if "# wrong" in line}, result.stdout


@pytest.mark.parametrize("name", OPS.own)
def test_each_argument_is_typed_and_described(name):
    for function in (getattr(opspec, name), getattr(opspec.load("numpy"), name)):
        parameters = inspect.signature(function).parameters
        assert list(parameters) == list(OPS[name].about)
        for key, parameter in parameters.items():
            assert parameter.annotation is not parameter.empty
            assert re.search(rf"^    {key}: \S", function.__doc__, re.M)
