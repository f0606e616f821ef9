"""The kernels that read between pixels."""

from functools import partial

import numpy as np

from opspec.graph.spelling import NotSpelled, swapped, viewed
from opspec.graph.symbols import Symbol, apply, constant
from opspec.lowering import sampling
from opspec.lowering.given import Given
from opspec.spec.op import Shape
from opspec_paddle.recorder.kernels.kernel import Kernel
from opspec_paddle.recorder.kernels.layers import RESIZE, channels_first


def _filtered(a: Given, x: Symbol, sizes: Shape) -> Symbol:
    is_cubic = a.method == "bicubic"
    centred = "half_pixel" if is_cubic or a.mode == 0 else "asymmetric"
    weigh = partial(sampling.cubic, -0.75) if is_cubic else sampling.triangle
    scales = a.scales or a.scale or [None]
    for axis, (size, scale) in enumerate(zip(sizes, scales * len(sizes), strict=False), 2):
        # For one pixel, Paddle takes the first.
        coordinates = "align_corners" if a.aligned or size == 1 else centred
        x = sampling.resampled(x, axis, size, weigh, coordinates=coordinates, scale=scale)
    return x


def _grid_sample(a: Given) -> Symbol:
    padding, aligned = a.get("padding_mode", "zeros"), a.get("align_corners", True)
    if a.get("mode", "bilinear") != "bilinear" or padding == "reflection" or a.x.ndim != 4:
        raise NotSpelled
    return sampling.sampled(a.x, a.grid, aligned=aligned, repeats_edge=padding == "border")


def _affine_grid(a: Given) -> Symbol:
    sizes = a.y.shape[1:-1]
    axes = [np.linspace(-1, 1, n) * (1 if a.aligned else (n - 1) / n) for n in sizes]
    points = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(sizes)], -1)
    rows = constant(points.reshape(-1, len(sizes) + 1), a.x.dtype)
    return viewed(apply("matmul", rows, swapped(a.x, 1, 2)), a.y.shape)


KERNELS = {
    **{
        name: Kernel(RESIZE, partial(channels_first, _filtered))
        for name in ("bicubic_interp", "trilinear_interp")
    },
    "grid_sample": Kernel("x grid mode padding_mode align_corners", _grid_sample),
    "affine_grid": Kernel("x shape! aligned", _affine_grid),
}
