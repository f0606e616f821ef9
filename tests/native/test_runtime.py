"""Threads, targets and the build."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import opspec
import opspec_native

OPS = opspec.load("native")


def python(code, **variables):
    command, environment = [sys.executable, "-c", code], os.environ | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def test_variables_choose_the_target_and_the_threads():
    plainest = opspec_native.info().available_targets[-1]
    done = python(
        "import opspec_native as n; print(n.info().target, n.get_num_threads())",
        OPSPEC_NATIVE_TARGET=plainest.upper(),
        OPSPEC_NUM_THREADS="3",
    )
    assert done.stdout.split() == [plainest, "3"]


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [("OPSPEC_NATIVE_TARGET", "mmx", "runs the targets"), ("OPSPEC_NUM_THREADS", "0", "from 1 to")],
)
def test_a_bad_variable_is_named(variable, value, cause):
    done = python("import opspec; opspec.load('native')", **{variable: value})
    assert f"{variable}={value} is not valid" in done.stderr
    assert cause in done.stderr


def test_a_forked_child_gets_working_threads():
    code = """
import os, numpy as np, opspec, psutil
ops, x = opspec.load("native"), np.linspace(-4, 4, 1 << 20)
y = ops.hswish(x)
if os.fork() == 0:
    print((ops.hswish(x) == y).all(), psutil.Process().num_threads(), flush=True)
    os._exit(0)
os.wait()
"""
    assert python(code, OPSPEC_NUM_THREADS="3").stdout.split() == ["True", "3"]


BORROWING = """
import os, signal, torch, psutil

def report():
    import opspec
    before = psutil.Process().num_threads()
    y = opspec.load("torch-native").hswish(x)
    print((y.numpy() == 4).all(), psutil.Process().num_threads() - before, flush=True)

def report_in_a_child():
    if os.fork() == 0:
        signal.alarm(100)
        report()
        os._exit(0)
    os.wait()

torch.set_num_threads(3)
x = torch.ones(1 << 20) * 4  # which starts torch's workers
report_in_a_child()  # before the kernels are loaded
report()
report_in_a_child()
torch.set_num_threads(1)
report()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="threads are borrowed only on Linux")
def test_torchs_threads_are_borrowed_unless_lost_in_a_fork_or_too_few():
    done = python(BORROWING, OPSPEC_NUM_THREADS="3")
    assert done.stdout.splitlines() == ["True 2", "True 0", "True 2", "True 2"], done.stderr


def test_threads_can_call_at_once():
    inputs = np.random.default_rng(0).standard_normal((16, 8, 16, 40, 40))

    def normalise(x):
        return OPS.batch_norm(x, training=True)[0]

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(normalise, inputs)), [*map(normalise, inputs)])


def test_python_runs_during_a_kernel():
    # In place, so that only a thread running mid-kernel can see x partly rewritten.
    x, seen, stop = np.empty((2, 64, 1 << 16), np.float32), threading.Event(), threading.Event()
    statistics = np.ones((2, 64), np.float32)

    def watch():
        while not stop.is_set():
            if sorted(x[[0, -1], [0, -1], [0, -1]]) == [0, 1]:
                seen.set()

    watcher = threading.Thread(target=watch)
    watcher.start()
    for _ in range(200):
        x.reshape(-1)[[0, -1]] = 1
        OPS.inplace_abn(x, None, None, *statistics, training=False)
        if seen.is_set():
            break
    stop.set()
    watcher.join()
    assert seen.is_set()


def test_a_missing_module_says_how_to_get_it():
    code = "import sys; sys.modules['opspec_native._native'] = None; import opspec_native.backend"
    error = python(code).stderr.splitlines()[-1]
    assert error.startswith("ImportError: opspec's native kernels are missing")
    assert "pip install" in error


def test_the_build_goes_on_without_a_compiler(tmp_path):
    source, environment = Path(__file__).parents[2] / "native", os.environ | {"CXX": "/bin/false"}
    for arguments in (
        ["-S", source, "-B", tmp_path],
        ["--install", tmp_path, "--prefix", tmp_path],
    ):
        subprocess.run(["cmake", *arguments], env=environment, check=True, capture_output=True)
    assert "no working C++ compiler" in (tmp_path / "opspec_native/not-built.txt").read_text()
