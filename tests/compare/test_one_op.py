"""`opspec compare --op`, and the same judge as a function."""

import io
import pickle

import jax.numpy as jnp
import numpy as np
import paddle
import pytest
import torch

import opspec
from opspec.spec.dtypes import round_to
from opspec_conformance import assert_conforms
from opspec_conformance.formats.tensorfile import write_tensors
from support.comparing import images

pytestmark = pytest.mark.slow

X, W = images(2, 3, 6, 5), images(4, 3, 3, 2, seed=1)
Y = opspec.conv2d(X, W, padding=(1, 0))
CONV = ("--op=conv2d", "--attr=padding=1,0")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.asfortranarray(X))
    np.save("w.npy", W.astype(">f4"))
    np.save("y.npy", Y)
    np.savez_compressed("named.npz", weight=W, x=X)
    np.savez("unnamed.npz", X, W)
    write_tensors("both.safetensors", {"x": X, "weight": W})


def statuses(result):
    return {(line["backend"], line["tensor"]): line["status"] for line in result.report["results"]}


@pytest.mark.parametrize(
    "inputs",
    [
        ["x.npy", "w.npy"],
        ["weight=w.npy", "x.npy"],
        ["named.npz"],
        ["unnamed.npz"],
        ["both.safetensors"],
        ["x.npy", "weight=both.safetensors"],
    ],
)
def test_each_way_to_give_inputs_reads_the_same_values(inputs, compare):
    result = compare(*CONV, *inputs, "--actual=y.npy")
    assert (result.code, statuses(result)) == (0, {("yours", "y"): "pass"}), result.text


def test_backends_stand_beside_each_other(compare):
    result = compare(*CONV, "named.npz", "grad=y.npy")
    assert result.code == 0, result.text
    for backend in ("torch", "paddle", "jax", "native"):
        assert statuses(result)[backend, "y"] == statuses(result)[backend, "grad_weight"] == "pass"


def test_a_stock_fault_fails_beside_a_pass(compare):
    np.save("nan.npy", np.float32([1, np.nan]))
    result = compare("--op=relu", "nan.npy", "--on=torch-raw", "--on=paddle-raw")
    assert result.code == 1
    assert statuses(result) == {("torch-raw", "y"): "pass", ("paddle-raw", "y"): "fail"}
    assert "y[1]: expected nan, got 0" in result.text


def test_inputs_can_be_cast(compare):
    result = compare(*CONV, "named.npz", "--dtype=bfloat16", "--on=torch")
    assert result.code == 0 and "x=bfloat16[2, 3, 6, 5]" in result.text


def npy(array=X):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def huge_header():
    header = {"descr": "<f4", "fortran_order": False, "shape": (1 << 20, 1 << 20)}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("cause", "data"),
    [
        ("is truncated", npy()[:-1]),
        ("truncated or damaged header", npy()[:40]),
        ("is a pickle", pickle.dumps(X)),
        ("holds pickled objects", npy(X.astype(object))),
        ("format 9.0, newer", npy().replace(b"NUMPY\1", b"NUMPY\x09")),
        ("over the limit of 2 GiB", huge_header()),
        ("not real numbers", npy(np.array(["a"]))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_array_is_refused_with_its_cause(cause, data, compare, tmp_path):
    (tmp_path / "bad.npy").write_bytes(data)
    result = compare("--op=relu", "bad.npy")
    assert result.code == 2 and cause in result.text, result.text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--op=conv", "x.npy"], "did you mean conv2d"),
        (["--op=conv2d", "x.npy"], "needs weight"),
        (["--op=conv2d", "named.npz", "--attr=strides=2"], "did you mean stride"),
        (["--op=conv2d", "named.npz", "--attr=padding=1,1,1,1"], "((top, bottom), (left, right))"),
        (["--op=conv2d", "named.npz", "x=x.npy"], "given twice"),
        (["--op=max_pool2d", "x.npy"], "needs --attr kernel=VALUE"),
        (["--op=relu", "x.npy", "w.npy"], "one array too many"),
        (["--op=relu", "absent.npy"], "no such file"),
    ],
)
def test_wrong_usage_is_explained(arguments, words, compare):
    result = compare(*arguments)
    assert result.code == 2 and words in result.text, result.text


@pytest.mark.parametrize("tensor", [np.asarray, torch.tensor, paddle.to_tensor, jnp.asarray])
def test_the_function_takes_any_frameworks_tensors(tensor):
    assert 0 < assert_conforms("conv2d", tensor(Y), tensor(X), tensor(W), padding=(1, 0)) <= 1


def test_the_function_says_what_is_wrong():
    wrong = Y.copy()
    wrong[1, 2, 3, 0] += 1e-3
    with pytest.raises(AssertionError, match=r"padding=.*\n  y\[1, 2, 3, 0\]: expected .*1 of 192"):
        assert_conforms("conv2d", wrong, X, W, padding=(1, 0))

    inputs = (X, None, None, np.zeros(3, np.float32), np.ones(3, np.float32))
    biased = opspec.batch_norm(*inputs, training=True, unbiased=False)
    with pytest.raises(AssertionError, match=r"(?s)running_var.*likely cause: .*biased"):
        assert_conforms("batch_norm", biased, *inputs, training=True)


def test_the_function_judges_gradients_and_never_passes_on_nothing():
    x = round_to(X, "bfloat16")
    assert_conforms("relu", {"grad_x": np.maximum(x, x * 0).astype(x.dtype)}, x, grad=x)
    with pytest.raises(AssertionError, match="grad_x"):
        assert_conforms("relu", {"grad_x": x}, x, grad=x)
    with pytest.raises(opspec.SpecError, match="grad="):
        assert_conforms("relu", {"grad_x": x}, x)
    with pytest.raises(AssertionError, match="proves nothing"):
        assert_conforms("relu", {}, x)
