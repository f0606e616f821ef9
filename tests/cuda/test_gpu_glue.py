"""The Python between the frameworks and the CUDA kernels, as far as it runs with no GPU."""

import json
import re
import sys
from dataclasses import replace

import numpy as np
import pytest

import opspec
from opspec_conformance.bench import contenders, gpu, problems, results
from opspec_native import gpus
from opspec_native.library import native
from support.cuda import ROOT, run

NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
LAUNCH_WITH_NO_GPU = """
import ctypes, numpy
from opspec_native.library import native
print(native.cuda_status(), native.cuda_obstacle(0))
pointer = ctypes.pythonapi.PyCapsule_GetPointer
pointer.restype, pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
x, y = capsules = [numpy.ones(3).__dlpack__() for _ in "xy"]
for capsule in capsules:  # DLPack's device type follows the data pointer, and 2 is CUDA
    ctypes.c_int32.from_address(pointer(capsule, b"dltensor") + 8).value = 2
native.run("hswish", (), (), 0, [x], [y])
"""
needs_kernels = pytest.mark.skipif(
    native.cuda_status() == "not built", reason="opspec was installed without nvcc"
)


@pytest.mark.parametrize("command", ["check", "resnet", "bench"])
def test_device_cuda_without_a_gpu_is_one_line_and_exit_2(command):
    backend = "jax" if command == "bench" else "jax-native"
    done = run(
        sys.executable, "-m", "opspec_conformance", command, backend, "--device=cuda", env=NO_GPU
    )
    assert done.returncode == 2
    assert len(done.stdout.splitlines()) == 1
    assert "finds no CUDA device" in done.stdout


@needs_kernels
def test_without_a_gpu_the_module_loads_and_a_launch_raises():
    done = run(sys.executable, "-c", LAUNCH_WITH_NO_GPU, env=NO_GPU)
    assert re.search("built, but .* CUDA failed while finding the current device", done.stdout)
    assert "RuntimeError: native hswish: CUDA failed while" in done.stdout


@pytest.fixture
def jax_with_a_gpu(monkeypatch):
    """JAX can lower for a platform that it lacks, which takes the glue down its GPU branches."""
    import jax

    from opspec_jax.native import kernels as native_kernels

    native_kernels._register()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(native_kernels, "_register", lambda: "cuda")
    jax.clear_caches()
    yield (
        lambda function, platform, *arrays: (
            jax.jit(jax.grad(lambda *xs: function(*xs).sum() ** 2))
            .trace(*arrays)
            .lower(lowering_platforms=(platform,))
            .as_text()
        )
    )
    jax.clear_caches()


@needs_kernels
def test_jax_gives_each_kernel_its_scratch_memory(jax_with_a_gpu):
    ops = opspec.load("jax-native")
    x = np.ones((2, 3, 4, 4), np.float32)
    text = jax_with_a_gpu(lambda x: ops.batch_norm(x, training=True)[0], "cuda", x)
    sizes = re.findall(r"custom_call @opspec_kernel.*tensor<(\d+)xui8>\)", text)
    assert len(sizes) == 2
    assert all(int(size) > 0 for size in sizes)


@needs_kernels
@pytest.mark.parametrize(("platform", "is_ours"), [("cuda", False), ("cpu", True)])
def test_jax_leaves_conv2d_to_xla_on_a_gpu_only(jax_with_a_gpu, platform, is_ours):
    x = np.ones((2, 2, 3, 3), np.float32)
    text = jax_with_a_gpu(opspec.load("jax-native").conv2d, platform, x, x)
    assert ("opspec_kernel" in text, "stablehlo.convolution" in text) == (is_ours, not is_ours)


def test_torch_leaves_conv2d_to_its_adapter_on_a_gpu(monkeypatch):
    import torch

    x = torch.ones(1, 2, 3, 3, requires_grad=True)
    assert "Convolution" not in opspec.load("torch-native").conv2d(x, x).grad_fn.name()
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    assert "Convolution" in opspec.load("torch-native").conv2d(x, x).grad_fn.name()


def test_on_a_gpu_conv2d_is_reported_as_borrowed():
    backend = opspec.load("jax-native").backend
    on_cpu = backend.borrowed
    backend.device = "cuda"
    assert backend.borrowed - on_cpu == {"conv2d"}


def test_a_build_without_cuda_kernels_says_how_to_get_them(monkeypatch):
    import jax

    monkeypatch.setattr(jax, "devices", lambda device: ["a GPU"])
    monkeypatch.setattr(gpus, "obstacle", lambda index: "the CUDA kernels were not built")
    with pytest.raises(opspec.BackendError, match=r"not built.*OPSPEC_CUDA=ON pip install"):
        opspec.load("jax-native", device="cuda")


@pytest.mark.parametrize("framework", contenders.FRAMEWORKS)
def test_the_gpu_clock_runs_on_each_frameworks_tensors(framework, monkeypatch):
    monkeypatch.setattr(contenders.Contender, "load", lambda self: opspec.load(self.backend))
    monkeypatch.setattr(gpu, "COPIED_ELEMENTS", 64)
    monkeypatch.setattr(gpu, "MATRIX_SIDE", 8)
    field = [replace(c, device="cuda") for c in contenders.available([framework], False)[0]]
    machine = gpu.measure_machine(field[0].load(), 1, 1)
    result = results.measure(problems.Workload("hswish", (2, 3, 4, 4)), field, machine, 1)
    assert list(result.seconds) == [contender.label for contender in field]


def test_speed_targets_name_what_is_met_and_missed(tmp_path):
    seconds = {"torch": 14.0, "torch-native": 10.0}
    rows = [results.Result(op, "NCHW", seconds, 5.5) for op in ("hswish", "inplace_abn")]
    report = tmp_path / "bench.json"
    report.write_text(json.dumps({"results": [vars(row) for row in rows]}))
    assert run(
        sys.executable, ROOT / "native/cuda/speed_targets.py", report
    ).stdout.splitlines() == [
        "hswish NCHW: 55% of copy bandwidth (MISSES 80%), 1.40x torch (meets 1.0x)",
        "inplace_abn NCHW: 88% of copy bandwidth (meets 80%), 1.40x torch (MISSES 1.5x)",
    ]
