"""The `onnxruntime` backend, and the examples for other libraries."""

import os
import sys

import numpy as np
import onnxruntime
import pytest

import opspec
from opspec.ops import OPS
from opspec.spec.call import Call
from opspec.spec.dtypes import round_to
from opspec_conformance.cases.plan import Selection, plan
from opspec_conformance.cases.quick import MODEL_OPS
from opspec_conformance.engine.assess import Assessor
from opspec_conformance.engine.outcome import Status
from support.commands import ROOT, run

os.environ["MLX_DISABLE_COMPILE"] = "1"  # or it runs a C++ compiler for each activation

MLX = f"{ROOT}/examples/mlx_backend.py:Mlx"
OPENVINO = f"{ROOT}/examples/openvino_backend.py:OpenVino"
# It comes with every CPU build, and takes only its own custom nodes, of which we make none.
DECLINES_ALL = "AzureExecutionProvider"
NOT_IN_ONNXRUNTIME = {*MODEL_OPS} - {"concat", "embedding", "gelu", "hardsigmoid", "silu", "tanh"}


def attempt(ops, op, *arrays, **attrs):
    return Assessor(Call.of(OPS[op], *arrays, **attrs)).attempt(ops.backend)


@pytest.mark.parametrize(
    ("backend", "dtype", "lacks", "gradients"),
    [
        ("onnxruntime", "float32", NOT_IN_ONNXRUNTIME, False),
        ("onnxruntime", "float16", NOT_IN_ONNXRUNTIME, False),
        (MLX, "float32", {"batch_norm", "inplace_abn", *MODEL_OPS}, True),
        (OPENVINO, "float32", {"cross_entropy", "inplace_abn", *MODEL_OPS}, False),
    ],
    ids=["onnxruntime", "onnxruntime-half", "mlx", "openvino"],
)
def test_each_op_passes_with_its_attributes(load, backend, dtype, lacks, gradients):
    """A library may refuse a corner, but a wrapper that mixed up attributes gives wrong values."""
    loaded, passed, wrong = load(backend).backend, set(), set()
    for op in OPS.own:
        sketches = plan(Selection([op], [dtype], ["attrs"]), loaded.dtypes, False)
        for sketch in sketches[:: 1 + len(sketches) // 10]:
            outcome = Assessor(sketch.build(())).attempt(loaded, diagnose=False)
            if outcome.status is Status.PASS and outcome.gradients == gradients:
                passed.add(op)
            if outcome.faults and not outcome.fails_only_backward:
                wrong.add(op)
    assert passed | wrong == set(OPS.own) - lacks
    # As docs/divergences.md lists. onnxruntime's silu is a product with that sigmoid.
    assert wrong <= {"elu", "sigmoid", "silu", "leaky_relu"}


@pytest.mark.parametrize("backend", ["onnxruntime", MLX, OPENVINO], ids=["ort", "mlx", "openvino"])
def test_each_library_loses_the_digits_of_a_small_elu(load, backend):
    assert attempt(load(backend), "elu", np.float32([-2, 3])).status is Status.PASS
    assert attempt(load(backend), "elu", np.float32([-1e-6, -3e-6])).status is Status.FAIL


def test_what_onnxruntime_lacks_is_unsupported(load):
    ops, x = load("onnxruntime"), np.arange(4.0).reshape(1, 1, 2, 2)
    assert attempt(ops, "softmax", x).status is Status.PASS
    assert attempt(ops, "pad", round_to(x, "bfloat16"), 1).status is Status.PASS
    assert "no kernel" in attempt(ops, "conv2d", x, x).message
    assert "cannot hold" in attempt(ops, "batch_norm", x, training=True).message
    assert attempt(ops, "batch_norm", x, training=True, eps=0.25).status is Status.PASS


def on(device):
    return opspec.load("onnxruntime", device=device)


def test_a_node_that_falls_back_to_the_cpu_is_not_the_providers():
    x = np.float32([-1, 1])
    assert attempt(on("CPUExecutionProvider"), "relu", x).status is Status.PASS
    assert on("azure").backend.environment()["provider"] == DECLINES_ALL
    outcome = attempt(on("azure"), "relu", x)
    assert (outcome.status, DECLINES_ALL in outcome.message) == (Status.UNSUPPORTED, True)


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_is_absent_or_does_not_start_is_an_error(monkeypatch):
    with pytest.raises(opspec.BackendError, match=r"no execution provider 'tensorrt'.*cpu"):
        on("tensorrt")
    listed = [*onnxruntime.get_available_providers(), "CUDAExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: listed)
    with pytest.raises(opspec.BackendError, match="CUDAExecutionProvider does not start"):
        on("cuda:1")


def test_a_missing_onnx_names_the_extra():
    code = "import sys, opspec; sys.modules['onnx'] = None; opspec.load('onnxruntime')"
    assert "pip install 'opspec[onnxruntime]'" in run("-c", code, program=[sys.executable]).stderr


def test_the_openvino_example_loads_no_telemetry(load):
    load(OPENVINO)
    assert "openvino_telemetry" not in sys.modules
