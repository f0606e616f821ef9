"""`opspec_onnxruntime.record` on torch's exports, and on files and inputs that cannot be used."""

import warnings

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import pytest
import torch

import opspec_onnxruntime
from opspec.files import InputError
from opspec.trace.calls import INPUT, OUTPUT, PARAMETER
from support import whole_ports
from support.imported import examine
from support.recorded import nodes_of

X = np.linspace(-2, 3, 12, dtype=np.float32).reshape(3, 4)
WEIGHT = np.linspace(-1, 1, 16, dtype=np.float32).reshape(4, 4)


def saved(folder, text, weights=(), **options):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20, "own": 1]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, k) for k, x in weights)
    onnx.save(model, folder / "m.onnx", **options)
    return folder / "m.onnx"


def dense(folder, dtype=np.float32, **options):
    kind = np.dtype(dtype).name.replace("float32", "float")
    nodes = "h = MatMul(x, w) t = Tanh(h) y = Mul(t, h)"
    text = f"g ({kind}[batch, 4] x) => ({kind}[batch, 4] y) {{ {nodes} }}"
    return saved(folder, text, [("w", WEIGHT.astype(dtype))], **options)


def result(trace, name="y"):
    (node,) = nodes_of(trace, OUTPUT).values()
    return trace._spool.load(node.outputs[name])


def ops(trace):
    return [node.op for node in trace._nodes if node.is_call]


@pytest.mark.parametrize(
    ("model", "exporter", "op", "layers"),
    [
        ("unet", "onnx-legacy", "conv_transpose2d", ["up"]),
        ("transformer", "onnx", "softmax", ["blocks.0.attention", "blocks.1.attention"]),
    ],
)
def test_both_exporters_give_sound_traces_with_layers(model, exporter, op, layers):
    trace = whole_ports.trace_of(model, exporter)
    found = [node for node in trace._nodes if node.op == op]
    assert [node.layer for node in found] == layers
    assert exporter != "onnx" or found[0].source.startswith("whole_ports_torch.py:")
    assert not str(examine(trace))


def test_a_folded_batch_norm_with_dynamic_sizes(tmp_path):
    relu = torch.nn.ReLU()
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), relu, torch.nn.Conv2d(4, 2, 1), relu
    model, path = torch.nn.Sequential(*layers).eval(), tmp_path / "m.onnx"
    options = {"input_names": ["x"], "dynamic_axes": {"x": [0, 2]}, "dynamo": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, torch.zeros(1, 3, 5, 5), path, **options)
    x = torch.randn(2, 3, 7, 5)
    trace = opspec_onnxruntime.record(path, x)
    found = [(node.op, node.layer) for node in trace._nodes if node.is_call]
    assert found == [("conv2d", "0"), ("relu", "2"), ("conv2d", "3"), ("relu", "2")]
    for name in ("y", "optimised"):
        np.testing.assert_allclose(result(trace, name), model(x).detach(), 1e-4, 1e-5)


def test_weights_beside_the_file(tmp_path):
    path = dense(tmp_path, save_as_external_data=True, location="m.data", size_threshold=0)
    trace = opspec_onnxruntime.record(path, [X])
    stored = nodes_of(trace, PARAMETER)["w"].outputs["y"]
    np.testing.assert_array_equal(trace._spool.load(stored), WEIGHT)
    (tmp_path / "m.data").write_bytes(bytes(10))
    with pytest.raises(InputError, match="the weight 'w' cannot be read"):
        opspec_onnxruntime.record(path, [X])
    (tmp_path / "m.data").unlink()
    with pytest.raises(InputError, match=r"keeps its weights in .*m.data, which is missing"):
        opspec_onnxruntime.record(path, [X])


def test_each_float16_node_takes_what_the_trace_shows(tmp_path):
    trace = opspec_onnxruntime.record(dense(tmp_path, np.float16), {"x": X})
    assert nodes_of(trace, INPUT)["x"].outputs["y"].dtype == "float16"
    assert ops(trace) == ["matmul", "tanh", "mul"] and not str(examine(trace, replays=False))


def test_bfloat16_without_kernels_is_run_in_float32_and_says_so(tmp_path):
    with pytest.warns(UserWarning, match="for want of bfloat16 kernels"):
        trace = opspec_onnxruntime.record(dense(tmp_path, ml_dtypes.bfloat16), X)
    assert "bfloat16 nodes run in float32" in trace._summary.producer
    assert list(nodes_of(trace, OUTPUT)["y"].outputs) == ["y"]
    assert result(trace).dtype.name == "bfloat16" and not str(examine(trace, replays=False))


def test_a_bfloat16_node_that_mixes_types_is_refused(tmp_path):
    text = "g (bfloat16[3, 4] x) => (bfloat16[3, 4] y) { t = Tanh(x) y = MatMul(t, w) }"
    refused = pytest.raises(
        InputError, match="not valid ONNX, as 't' is bfloat16 and 'w' is float32"
    )
    with refused, warnings.catch_warnings(action="ignore"):
        opspec_onnxruntime.record(saved(tmp_path, text, [("w", WEIGHT)]), X)


def test_branches_loops_and_local_functions_are_entered(tmp_path):
    text = """g (float[3, 4] x) => (float[3, 4] y) <int64 n = {2}, bool yes = {1}> {
        h = Loop(n, yes, x) <body = b (int64 i, bool go, float[3,4] a) => (bool on, float[3,4] c) {
            on = Identity(go)
            c = own.Step(a, x)
        }>
        y = If(yes) <
            then_branch = t () => (float[3, 4] u) { u = Relu(h) },
            else_branch = e () => (float[3, 4] v) { v = Tanh(h) }
        >
    }
    <domain: "own", opset_import: ["": 20]> Step (a, b) => (c) { c = Mul(a, b) }"""
    trace = opspec_onnxruntime.record(saved(tmp_path, text), X)
    assert ops(trace) == ["mul", "mul", "relu"] and not str(examine(trace))
    np.testing.assert_array_equal(result(trace), result(trace, "optimised"))


def test_a_form_that_no_rule_knows_is_opaque(tmp_path):
    text = """g (float[1, 1, 3, 4] x) => (float[1, 1, 6, 8] y) <float[4] s = {1, 1, 2, 2}> {
        y = Resize <mode = "cubic"> (x, "", s)
    }"""
    trace = opspec_onnxruntime.record(saved(tmp_path, text), X[None, None])
    assert (trace._summary.outside, ops(trace)) == ({"Resize": 1}, [])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, r"takes 'x' as float32\[batch, 4\]; 'x' is missing"),
        ({"x": X, "mask": X}, "has no input 'mask'"),
        ([X, X], "but got 2 inputs"),
        (X.T, r"but got float32\[4, 3\]"),
        (X[0], r"but got float32\[4\]"),
        (X.astype(int), r"but got int64\[3, 4\]"),
    ],
)
def test_inputs_that_do_not_fit_are_named(tmp_path, inputs, message):
    with pytest.raises(InputError, match=message):
        opspec_onnxruntime.record(dense(tmp_path), inputs)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: data.replace(b"Tanh", b"Tonh"), "onnxruntime cannot load .*Tonh"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, message):
    path = dense(tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        opspec_onnxruntime.record(path, X)


def test_a_missing_file_and_a_failing_run_are_named(tmp_path):
    with pytest.raises(InputError, match="cannot be read: No such file"):
        opspec_onnxruntime.record(tmp_path / "none.onnx", X)
    path = saved(
        tmp_path, "g (int64[1] i) => (float[1, 4] y) { y = Gather(w, i) }", [("w", WEIGHT)]
    )
    with pytest.raises(InputError, match=r"fails on these inputs: .*Gather"):
        opspec_onnxruntime.record(path, np.array([9]))
