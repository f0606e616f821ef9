"""What happens on meeting a GPU, shown with mocks of what its driver and the frameworks do."""

import importlib
import math
import runpy
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import opspec
from opspec_native import gpus
from opspec_native.library import native
from support.cuda import ROOT, run

OLD, NEW = 0, 1  # device indices


@pytest.fixture
def driver(monkeypatch):
    """The questions put to a driver whose first GPU cannot run the kernels."""
    asked = []

    def obstacle(index):
        asked.append(index)
        return "no kernel image" if index == OLD else ""

    monkeypatch.setattr(native, "cuda_obstacle", obstacle)
    monkeypatch.setattr(native, "cuda_status", lambda: asked.append("count") or "built, 2 GPUs")
    for forgotten in (gpus.obstacle, gpus._warn_once):
        forgotten.cache_clear()
    yield asked
    gpus.obstacle.cache_clear()


def layer_functions(framework):
    return importlib.import_module(f"opspec_{framework}.layers.functions")


@pytest.mark.parametrize("framework", ["torch", "paddle", "jax"])
def test_importing_the_layers_and_using_the_cpu_leave_the_driver_alone(driver, framework):
    fresh = runpy.run_path(layer_functions(framework).__file__)
    fresh["hswish"](opspec.load(framework).from_numpy(np.ones(3, np.float32)))
    assert driver == []


def ops_on_a_gpu(framework, index, monkeypatch):
    """The ops that a layer chooses."""
    functions, module = layer_functions(framework), importlib.import_module(framework)
    if framework == "jax":
        monkeypatch.setattr(module, "default_backend", lambda: "gpu")
        devices = [SimpleNamespace(local_hardware_id=index)]
        monkeypatch.setattr(module, "local_devices", lambda: devices)
        return functions._ops()
    if framework == "paddle":
        monkeypatch.setattr(module.Tensor, "place", paddle_place(index))
        return functions._ops_for(module.ones([1]))

    class OnGpu(module.Tensor):
        device, is_cuda, is_cpu = module.device("cuda", index), True, False

    return functions._ops_for(module.ones(1).as_subclass(OnGpu))


def paddle_place(index):
    """As a tensor's `Place`, which is no `CUDAPlace`."""
    return SimpleNamespace(
        is_cpu_place=lambda: False, is_gpu_place=lambda: True, gpu_device_id=lambda: index
    )


@pytest.mark.parametrize("framework", ["torch", "paddle", "jax"])
def test_layers_use_stock_ops_on_a_gpu_that_cannot_run_ours(driver, framework, monkeypatch):
    layer_functions(framework)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        names = [ops_on_a_gpu(framework, i, monkeypatch).name for i in (NEW, OLD, OLD, NEW)]
    assert names == [f"{framework}-native", framework, framework, f"{framework}-native"]
    assert [str(warning.message).split(": ")[-1] for warning in caught] == ["no kernel image"]
    assert driver == [NEW, OLD]


def test_paddle_launches_on_the_stream_of_its_tensors_gpu(monkeypatch):
    import paddle

    from opspec_paddle.native import kernels

    streams, x = [], paddle.ones([3])
    stream_of = {NEW: SimpleNamespace(cuda_stream=77)}.__getitem__
    monkeypatch.setattr(paddle.base.core, "_get_current_stream", stream_of, raising=False)
    monkeypatch.setattr(paddle.Tensor, "place", paddle_place(NEW))
    monkeypatch.setattr(kernels, "_plans", {})
    monkeypatch.setattr(kernels, "_empty", lambda spec, place: x)
    monkeypatch.setattr(native, "scratch_bytes", lambda *_: 0)
    monkeypatch.setattr(native, "run", lambda *arguments: streams.append(arguments[-1]))
    opspec.load("paddle-native").hswish(x)
    assert streams == [77]


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_torchs_channels_last_pool_keeps_the_gradient_of_minus_infinity(
    layout, channels, monkeypatch
):
    import torch
    from torch._prims_common import suggest_memory_format

    def pool_as_on_cuda(x, *arguments, **options):
        y = torch.max_pool2d(x, *arguments, **options)
        loses = suggest_memory_format(x) == torch.channels_last
        return torch.where(y == -math.inf, y.detach(), y) if loses else y

    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.nn.functional, "max_pool2d", pool_as_on_cuda)
    x = torch.full((2, 4, 4, channels), -math.inf, requires_grad=True)
    given = x if layout == "NHWC" else x.permute(0, 3, 1, 2)
    for backend, gradient in (("torch-raw", 0), ("torch", 1)):
        y = opspec.load(backend).max_pool2d(given, 2, layout=layout)
        assert (torch.autograd.grad(y.sum(), x)[0][:, ::2, ::2] == gradient).all()
        assert (y if layout == "NHWC" else y.permute(0, 2, 3, 1)).is_contiguous()


@pytest.mark.parametrize(
    ("asked", "present", "built"),
    [
        ("", "", "compute_75"),
        ("", "9.0\n6.1\n9.0\n99.0", "compute_75 sm_90"),
        ("75, sm_80", "9.0", "compute_75 sm_75 sm_80"),
        ("70", "", "takes numbers from 75 on"),
    ],
)
def test_machine_code_is_built_for_the_gpus_asked_for_or_present(asked, present, built, tmp_path):
    for name, output in (("nvidia-smi", present), ("nvcc", "sm_70\nsm_75\nsm_80\nsm_90")):
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{output}'\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "ask.cmake").write_text(f"""
        cmake_minimum_required(VERSION 3.21)
        set(ENV{{PATH}} "{tmp_path}")
        set(CMAKE_CUDA_COMPILER nvcc)
        include("{ROOT}/native/cuda/architectures.cmake")
        opspec_cuda_architectures(chosen)
        opspec_gencode_flags(flags ${{chosen}})
        list(TRANSFORM flags REPLACE ".*=" "")
        list(JOIN flags " " flags)
        message("[${{flags}}]")
    """)
    done = run("cmake", "-P", tmp_path / "ask.cmake", env={"OPSPEC_CUDA_ARCHS": asked})
    assert (built if done.returncode else f"[{built}]") in done.stdout
