"""What only hardware can show. `make gpu` names this file; pytest does not collect it otherwise."""

import numpy as np
import pytest
import torch

import opspec
from opspec.spec.dtypes import FLOATS
from support.cuda import PATHS, calls_on
from support.native import assert_conforms, results

DEVICE = "cuda"
TORCH = opspec.load("torch-native", device=DEVICE)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("backend", ["torch-native", "jax-native"])
def test_each_path_conforms_with_the_same_bits_twice(backend, path, dtype):
    ops = opspec.load(backend, device=DEVICE)
    for call in calls_on(path, dtype):
        first = results(ops, *call)
        assert_conforms(first, *call)
        for name, found in results(ops, *call).items():
            assert found.tobytes() == first[name].tobytes(), name


def _all_five(x):
    x = TORCH.batch_norm(TORCH.hswish(x), training=True)[0]
    x = TORCH.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1)), mode="reflect")
    return TORCH.inplace_abn(TORCH.max_pool2d(x, 3, stride=2), training=True)[0]


def test_a_cuda_graph_captures_forward_and_backward():
    """Capture fails on a synchronisation, and misses a launch on any other stream."""
    x, grad = torch.randn(4, 8, 16, 16, device=DEVICE), torch.randn(4, 8, 8, 8, device=DEVICE)

    def step():
        return TORCH.backend.vjp(_all_five, [x], grad)[0]

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    x.normal_()
    graph.replay()
    assert torch.equal(captured, step())


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_more_than_2_to_the_31_elements(layout):
    """Needs 20 GB. The batch repeats one image, so every result must repeat too."""
    copies, image = 2**31 // 64**3 + 1, torch.randn(1, 64, 64, 64, device=DEVICE).half()
    for function in (
        TORCH.hswish,
        lambda x: TORCH.pad(x, ((0, 0), (0, 0), (1, 0), (0, 0)), mode="wrap"),
        lambda x: TORCH.max_pool2d(x, 2, layout=layout),
        lambda x: TORCH.batch_norm(x, training=True, layout=layout)[0],
    ):
        y = function(image)
        grad = torch.randn_like(y)
        dx = TORCH.backend.vjp(function, [image], grad)[0]
        x, grads = image.repeat(copies, 1, 1, 1), grad.repeat(copies, 1, 1, 1)
        # Sums over the whole batch round differently, by less than the last place of a float16.
        close = {"rtol": 2 * np.finfo(np.float16).eps.item(), "atol": 1e-5}
        torch.testing.assert_close(function(x)[-1:], y, **close)
        torch.testing.assert_close(TORCH.backend.vjp(function, [x], grads)[0][-1:], dx, **close)
        del x, grads
