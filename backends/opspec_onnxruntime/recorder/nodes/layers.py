"""Products, convolutions, pooling, norms and resizing."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from opspec.graph.pooling import Window, by_planes, pooled
from opspec.graph.products import einsum
from opspec.graph.spelling import (
    NotSpelled,
    arithmetic,
    broadcast,
    cast,
    scaled,
    swapped,
    tensor,
    viewed,
)
from opspec.graph.symbols import Symbol, apply
from opspec.graph.windows import Pairs, convolution
from opspec_onnxruntime.recorder.nodes.call import Call, Rule, as_written


def _gemm(a: Call) -> Symbol:
    x = swapped(a.x, 0, 1) if a.attr("transA") else a.x
    weight = a.inputs[1] if a.attr("transB") else swapped(a.inputs[1], 0, 1)
    bias, alpha, beta, dtype = a.input(2), a.attr("alpha", 1), a.attr("beta", 1), a.y.dtype
    if alpha == 1 and (bias is None or (beta == 1 and bias.shape == weight.shape[:1])):
        return apply("linear", x, weight, bias)
    y = tensor(scaled(apply("linear", x, weight), alpha, dtype), dtype)
    return (
        y if bias is None or beta == 0 else arithmetic("add", dtype, y, scaled(bias, beta, dtype))
    )


def _steps(a: Call) -> tuple[list[int], list[int]]:
    ones = [1] * (a.x.ndim - 2)
    return a.attr("strides", ones), a.attr("dilations", ones)


def _padding(a: Call, totals: Sequence[int], *, is_implied: bool = False) -> Pairs:
    """`totals` is how much each axis needs, for the result to have the size that it has."""
    mode, amounts = a.attr("auto_pad", "NOTSET"), a.attr("pads", [0] * 2 * len(totals))
    if mode in ("NOTSET", "VALID", "") and not is_implied:
        pairs = zip(amounts[: len(totals)], amounts[len(totals) :], strict=True)
        return [(0, 0) if mode == "VALID" else pair for pair in pairs]
    halves = [(max(total, 0) // 2, max(total, 0) - max(total, 0) // 2) for total in totals]
    return halves if mode == "SAME_UPPER" else [(after, before) for before, after in halves]


def _shortfall(
    few: Sequence[int], many: Sequence[int], kernel: Sequence[int], a: Call
) -> list[int]:
    each = zip(few[2:], many[2:], kernel, *_steps(a), strict=True)
    return [(n - 1) * step + gap * (taps - 1) + 1 - size for n, size, taps, step, gap in each]


def _conv(transposes: bool, a: Call) -> Symbol:
    a.ignore("kernel_shape")
    if not 3 <= a.x.ndim <= 5:
        raise NotSpelled
    weight, (stride, dilation), extra = a.inputs[1], _steps(a), None
    if transposes:
        totals = _shortfall(a.x.shape, a.y.shape, weight.shape[2:], a)
        extra = a.attr("output_padding", [0] * len(totals))
        totals = [total + more for total, more in zip(totals, extra, strict=True)]
        padding = _padding(a, totals, is_implied=a.attr("output_shape") is not None)
        extra = [more - min(total, 0) for total, more in zip(totals, extra, strict=True)]
    else:
        padding = _padding(a, _shortfall(a.y.shape, a.x.shape, weight.shape[2:], a))
    return convolution(
        a.x,
        weight,
        a.input(2),
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=a.attr("group", 1),
        output_padding=extra,
    )


def _pool(op: str, a: Call) -> Symbol:
    a.ignore("storage_order")
    kernel, (stride, dilation) = a.attr("kernel_shape"), _steps(a)
    padding = _padding(a, _shortfall(a.y.shape, a.x.shape, kernel, a))
    attrs = {"ceil_mode": bool(a.attr("ceil_mode"))}
    if op == "avg_pool2d":
        attrs["count_include_pad"] = bool(a.attr("count_include_pad"))
        if max(dilation) > 1:
            raise NotSpelled
    windows = [Window(), Window(), *map(Window, kernel, stride, padding, dilation)]
    return pooled(op, a.x, windows, **attrs)


def _global_pool(name: str, a: Call) -> Symbol:
    if name == "mean" and a.x.ndim == 4:
        return viewed(apply("global_avg_pool2d", a.x), a.y.shape)
    return apply(name, a.x, axes=list(range(2, a.x.ndim)), keepdims=True)


def _beside(x: Symbol, *parameters: Symbol | None) -> list[Symbol | None]:
    """In the type of `x`, or in float32 beside a half type."""
    wide = "float64" if x.dtype == "float64" else "float32"
    return [one if one is None or one.dtype == x.dtype else cast(one, wide) for one in parameters]


def _batch_norm(a: Call) -> Symbol:
    a.require(spatial=1)
    a.ignore("momentum")
    training = bool(a.attr("training_mode")) or len(a.results) > 1
    given = _beside(a.x, *a.inputs[1 : 3 if training else 5])
    return apply("batch_norm", a.x, *given, training=training, eps=a.attr("epsilon", 1e-5))


def _group_norm(a: Call) -> Symbol:
    """Before opset 21, a group's channels share one weight."""
    a.ignore("stash_type")
    channels = a.x.shape[1]
    weight, bias = (
        x
        if x.shape == (channels,)
        else viewed(broadcast(viewed(x, (-1, 1)), (x.shape[0], channels // x.shape[0])), (-1,))
        for x in a.inputs[1:]
    )
    attrs = {"groups": a.attr("num_groups", channels), "eps": a.attr("epsilon", 1e-5)}
    return apply("group_norm", a.x, *_beside(a.x, weight, bias), **attrs)


def trailing_norm(
    op: str, a: Call, x: Symbol, *parameters: Symbol | None, eps: float = 1e-5
) -> Symbol:
    a.ignore("stash_type")
    axis = a.attr("axis", -1)
    attrs = {"axis": axis, "eps": a.attr("epsilon", eps)}
    if all(one is None or one.shape == x.shape[axis:] for one in parameters):
        return apply(op, x, *_beside(x, *parameters), **attrs)
    y = apply(op, x, **attrs)
    for name, one in zip(("mul", "add"), parameters, strict=False):
        y = y if one is None else arithmetic(name, y.dtype, y, one)
    return y


def _unit_length(a: Call) -> Symbol:
    axes, order = [a.attr("axis", -1)], a.attr("p", 2)
    terms = apply("abs", a.x) if order == 1 else apply("pow", a.x, 2)
    total = apply("sum", terms, axes=axes, keepdims=True)
    length = total if order == 1 else apply("sqrt", total)
    return apply("div", a.x, apply("where", apply("equal", length, 0), 1.0, length))


def _resize(is_upsample: bool, a: Call) -> Symbol:
    a.require(antialias=0, keep_aspect_ratio_policy="stretch")
    a.ignore("cubic_coeff_a", "exclude_outside", "extrapolation_value")  # for other modes
    is_old, mode = is_upsample or a.opset < 11, a.attr("mode", "nearest")
    coordinates = a.attr("coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel")
    rounding = a.attr("nearest_mode", "floor" if is_old else "round_prefer_floor")
    listed = [axis % a.x.ndim for axis in a.attr("axes", range(a.x.ndim))]
    scales = dict(zip(listed, a.values(1 if is_old else 2, "scales") or (), strict=False))
    if is_old and mode == "nearest" and min(scales.values(), default=1) < 1:
        raise NotSpelled

    def resize(planes: Symbol, axes: Sequence[int | None]) -> Symbol:
        size = [1 if axis is None else a.y.shape[axis] for axis in axes]
        factors = [1.0 if axis is None else scales.get(axis, 1.0) for axis in axes]
        scale = [_factor(*each) for each in zip(factors, size, planes.shape[2:], strict=True)]
        attrs: dict[str, Any] = {"coordinates": coordinates, "rounding": rounding}
        attrs["mode"] = "bilinear" if mode == "linear" else mode
        return apply("resize", planes, size, scale=scale if scales else None, **attrs)

    moving = [n for n in range(a.x.ndim) if a.x.shape[n] != a.y.shape[n] or scales.get(n, 1) != 1]
    if a.x.ndim == 4 and moving and min(moving) >= 2:
        moving = [2, 3]
    if not moving and coordinates == "tf_crop_and_resize":
        raise NotSpelled
    return by_planes(a.x, moving, resize)


def _factor(given: float, size: int, old: int) -> float:
    return size / old if np.float32(size / old) == given else as_written(given)


def _dequantize(a: Call) -> Symbol:
    a.require(block_size=0)
    a.ignore("output_dtype")
    shape = [-1 if axis == a.attr("axis", 1) % a.x.ndim else 1 for axis in range(a.x.ndim)]
    scale, zero = (x and viewed(x, shape) for x in (a.inputs[1], a.input(2)))
    steps = arithmetic("sub", "int64", a.x, zero) if zero else a.x
    return arithmetic("mul", "float32", steps, scale)


RULES: dict[str, Rule] = {
    "MatMul": lambda a: apply("matmul", *a.inputs),
    "Einsum": lambda a: einsum(a.attr("equation"), *a.inputs),
    "Gemm": _gemm,
    "Conv": partial(_conv, False),
    "ConvTranspose": partial(_conv, True),
    "MaxPool": partial(_pool, "max_pool2d"),
    "AveragePool": partial(_pool, "avg_pool2d"),
    "GlobalMaxPool": partial(_global_pool, "max"),
    "GlobalAveragePool": partial(_global_pool, "mean"),
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": _group_norm,
    "GroupNormalization": _group_norm,
    "LayerNormalization": lambda a: trailing_norm("layer_norm", a, *a.inputs),
    "RMSNormalization": lambda a: trailing_norm("rms_norm", a, *a.inputs),
    "LpNormalization": _unit_length,
    "Resize": partial(_resize, False),
    "Upsample": partial(_resize, True),
    "DequantizeLinear": _dequantize,
}
