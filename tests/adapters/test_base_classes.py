"""`opspec_torch.Backend` and its like: conversion, devices and autodiff for a user's kernels."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest

import opspec
from opspec.ops import OPS
from opspec.runtime.methods import offers
from opspec.spec.call import Call
from opspec.spec.chain import Chain, Stage
from opspec_conformance.engine.assess import Assessor
from support import commands
from support.commands import run
from support.on_frameworks import BACKENDS, Torch, detached, through_numpy

pytestmark = pytest.mark.slow

X = np.float32([[-1, 2, 3]])
each_framework = pytest.mark.parametrize("framework", BACKENDS)


def attempt(backend, op="relu"):
    call = Call.of(OPS[op], *[X] * len(OPS[op].inputs))
    return Assessor(replace(call, grad=X + 5)).attempt(backend)


@each_framework
def test_one_op_gets_gradients_and_nothing_else_comes_with_it(framework):
    ops = opspec.load(BACKENDS[framework])
    outcome = attempt(ops.backend)
    assert (outcome.status, outcome.gradients) == ("pass", True)
    assert [name for name in (*OPS, "compile") if offers(ops.backend, name)] == ["relu"]
    _, found = ops.value_and_grad(lambda p: ops.relu(p["x"]).sum())({"x": ops.from_numpy(X)})
    assert ops.to_numpy(found["x"]).tolist() == [[0, 1, 1]]


@each_framework
@pytest.mark.parametrize("hide", [through_numpy, detached])
def test_an_op_that_autodiff_cannot_see_is_checked_forward_only(framework, hide):
    ops = opspec.load(hide(framework))
    outcome = attempt(ops.backend)
    assert (outcome.status, outcome.gradients) == ("pass", False)
    with pytest.raises(opspec.Unsupported, match="autodiff cannot see"):
        ops.value_and_grad(lambda p: ops.relu(p["x"]).sum())({"x": ops.from_numpy(X)})
    ops.backend.relu_grad = lambda grad, x: (grad * 0,)
    assert attempt(ops.backend).status == "fail"


@each_framework
def test_a_chain_through_such_an_op_is_checked_forward_only(framework):
    backend = through_numpy(framework)()
    backend.add = lambda x, y: x + y
    chain = Chain([Stage("a", OPS["relu"], ("x",), {}), Stage("b", OPS["add"], ("x", "a"), {})])
    outcome = Assessor(replace(Call.of(chain, X), grad=X)).attempt(backend)
    assert (outcome.status, outcome.gradients) == ("pass", False)


@each_framework
def test_an_input_that_autodiff_misses_has_no_gradient_rather_than_zeros(framework):
    outcome = attempt(detached(framework)(), "add")
    (fault,) = [finding for finding in outcome.findings if not finding.ok]
    assert (fault.tensor, fault.has_values, outcome.cause) == ("grad_y", False, None)


@each_framework
@pytest.mark.parametrize("device", ["nonsense", "cuda:99", "mps:7", "meta", "cpu:x", ""])
def test_a_device_that_is_unknown_or_absent_is_refused(framework, device):
    with pytest.raises(opspec.BackendError, match=f"{framework} .* finds no .*device"):
        opspec.load(framework, device=device)


def test_the_native_kernels_refuse_a_device_that_only_the_framework_has():
    with pytest.raises(opspec.BackendError, match="not on lazy"):
        opspec.load("torch-native", device="lazy")


def test_results_come_from_the_named_device():
    class FallsBack(Torch):
        def relu(self, x):
            return x.cpu().relu()

    ops = opspec.load("torch", device="lazy")
    assert ops.softmax(ops.from_numpy(X)).device.type == "lazy"
    assert ops.backend.accuracy == ()
    assert attempt(opspec.load(Torch, device="lazy").backend).status == "pass"
    outcome = attempt(opspec.load(FallsBack, device="lazy").backend)
    assert (outcome.status, outcome.message) == ("fail", "its y is not on the device lazy")


def test_a_device_is_checked_with_no_code(tmp_path):
    chosen = ["--op", "relu", "--stratum", "values", "--stratum", "graph", "--dtype", "float32"]
    chosen += ["--jobs", 1, "--json", tmp_path / "r.json"]
    result = run("check", "torch-raw", "--device", "lazy", *chosen)
    assert result.returncode == 0, result.stdout
    assert json.loads((tmp_path / "r.json").read_text())["backends"][0]["device"] == "lazy"


def test_an_out_of_tree_device_needs_no_import(tmp_path, monkeypatch):
    folder = tmp_path / "toy-1.0.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Name: toy\nVersion: 1.0\n")
    points = "[torch.backends]\ntoy = support.outside_device:autoload"
    (folder / "entry_points.txt").write_text(points)
    paths = f"{commands.ENVIRONMENT['PYTHONPATH']}:{tmp_path}"
    monkeypatch.setitem(commands.ENVIRONMENT, "PYTHONPATH", paths)
    code = (
        "import numpy, opspec; ops = opspec.load('torch-raw', device='toy')\n"
        "y = ops.relu(ops.from_numpy(numpy.float32([-1, 2])))\n"
        "print(y.device.type, ops.backend.is_on_device(y), y.held.tolist())"
    )
    result = run("-c", code, program=[sys.executable])
    assert result.stdout == "toy True [0.0, 2.0]\n", result.stderr
