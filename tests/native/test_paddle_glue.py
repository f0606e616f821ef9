import os
import subprocess
import sys
import weakref

import numpy as np
import paddle
import pytest

import opspec
from opspec_paddle.native import shim as native_shim

pytestmark = pytest.mark.slow

OPS = opspec.load("paddle-native")
X = np.random.default_rng(0).standard_normal((2, 4, 6, 6), np.float32)


def leaf(array=X):
    return paddle.to_tensor(array, stop_gradient=False)


def test_inplace_abn_overwrites_x_and_keeps_only_y():
    x, saved = leaf() * 2, []
    with paddle.autograd.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y, _, _ = OPS.inplace_abn(x, leaf(X[0, :, 0, 0]), training=True)
    assert y.data_ptr() == x.data_ptr()
    assert [t.data_ptr() for t in saved if t is not None and t.size > 8] == [y.data_ptr()]


def test_inplace_abn_leaves_a_leaf_alone():
    x = leaf()
    OPS.inplace_abn(x, training=True)
    np.testing.assert_array_equal(x.numpy(), X)


@pytest.mark.parametrize("x_needs_gradient", [False, True])
def test_changing_what_backward_needs_raises(x_needs_gradient):
    x = leaf() * 2 if x_needs_gradient else paddle.to_tensor(X)
    y, _, _ = OPS.inplace_abn(x, leaf(X[0, :, 0, 0]), training=True)
    y.add_(paddle.ones_like(y))
    with pytest.raises(Exception, match="changed in place"):
        y.sum().backward()


def test_a_strided_view_stays_a_view():
    view = paddle.to_tensor(X).transpose([0, 1, 3, 2])
    y = OPS.hswish(view)
    assert not view.is_contiguous()
    np.testing.assert_array_equal(y.numpy(), opspec.load("native").hswish(X.swapaxes(2, 3)))


def test_repeated_calls_on_other_values_and_views_are_right():
    for scale in (1, 2, 3):
        x, right = leaf(scale * X), opspec.load("native").batch_norm(scale * X[1:], training=True)
        np.testing.assert_array_equal(OPS.batch_norm(x[1:], training=True)[0].numpy(), right[0])
        (slope,) = paddle.grad(OPS.hswish(x), x, x.detach())
        (right,) = opspec.load("native").gradients("hswish", scale * X, scale * X)
        np.testing.assert_array_equal(slope.numpy(), right)
    with pytest.raises(opspec.SpecError):
        OPS.batch_norm(x[1:], training=True, eps=-1.0)


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_repeated_calls_run_under_the_bytecode_translator(needs_gradient):
    def model(x):
        return OPS.relu(OPS.batch_norm(OPS.hswish(x * 2), training=True)[0])

    translated = paddle.jit.to_static(model, full_graph=False, backend=None)
    for width in (3, 3, 4, 3):
        x = paddle.to_tensor(X[..., :width].copy(), stop_gradient=not needs_gradient)
        np.testing.assert_array_equal(translated(x).numpy(), model(x).numpy())


def test_a_second_derivative_raises():
    x = leaf()
    (slope,) = paddle.grad(OPS.hswish(x).sum(), x, create_graph=True)
    with pytest.raises(Exception, match="reverse mode only"):
        paddle.grad(slope.sum(), x)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_second_derivative_of_inplace_abn_raises_beside_a_term_that_has_one(dtype):
    x = leaf()
    y = OPS.inplace_abn((x * 2).astype(dtype), training=True)[0]
    (slope,) = paddle.grad(y.astype("float32").sum() + (x * x).sum(), x, create_graph=True)
    with pytest.raises(Exception, match="reverse mode only"):
        paddle.grad(slope.sum(), x)


def test_inplace_abn_frees_its_graph_though_backward_never_runs():
    class Marker:
        def __call__(self, grad):
            return grad

    x, marker = leaf() * 2, Marker()
    x.register_hook(marker)  # which the graph holds
    alive = weakref.ref(marker)
    y = OPS.inplace_abn(x + 1, training=True)[0]
    del x, marker
    assert alive() is not None
    del y
    assert alive() is None


class Model(paddle.nn.Layer):
    def forward(self, x):
        return OPS.hswish(x)


def test_a_saved_program_runs(tmp_path):
    path, x = str(tmp_path / "model"), paddle.to_tensor(X)
    paddle.jit.save(Model(), path, input_spec=[paddle.static.InputSpec([-1, 4, 6, 6])])
    assert paddle.equal_all(paddle.jit.load(path)(x), OPS.hswish(x))


def test_two_processes_build_the_shim_once(tmp_path):
    compiler = tmp_path / "compiler"
    compiler.write_text(f'#!/bin/sh\necho >> "{tmp_path}/builds"\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    environment = os.environ | {"OPSPEC_CACHE_DIR": str(tmp_path / "cache"), "CXX": str(compiler)}
    command = [sys.executable, "-c", "from opspec_paddle import native_shim; native_shim.load()"]
    processes = [subprocess.Popen(command, env=environment) for _ in range(2)]
    assert [process.wait(600) for process in processes] == [0, 0]
    assert (tmp_path / "builds").read_text() == "\n"


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("OPSPEC_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match="'no-such-compiler' was not found"):
        native_shim.build()
    assert not list(tmp_path.glob("*.so"))
