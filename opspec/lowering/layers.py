"""Products, convolutions, norms, pooling, resizing and losses."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from opspec.graph import windows
from opspec.graph.losses import picked_loss
from opspec.graph.spelling import NotSpelled, arithmetic, cast, scaled, tensor, viewed
from opspec.graph.symbols import Symbol, apply
from opspec.lowering.given import Given, Rule


def _product(left: Symbol, right: Symbol, dtype: str) -> Symbol:
    return apply("matmul", cast(left, dtype), cast(right, dtype))


def _added_product(left: str, right: str, a: Given) -> Symbol:
    x, weight, dtype = a.get(left), a.get(right), a.y.dtype
    if x.ndim == weight.ndim == 2 and a.x.shape == weight.shape[1:] and a.alpha == a.beta == 1:
        return apply("linear", x, apply("transpose", weight, axes=(1, 0)), a.x)
    y = _product(x, weight, dtype)
    y = apply("sum", y, axes=[0]) if y.ndim > len(a.y.shape) else y
    y = tensor(scaled(y, a.alpha, dtype), dtype)
    return y if a.beta == 0 else arithmetic("add", dtype, y, scaled(a.x, a.beta, dtype))


def _each(values: Sequence[int] | int, count: int) -> list[int]:
    given = [values] if isinstance(values, int) else list(values)
    return given * count if len(given) == 1 else given


def _convolution(a: Given) -> Symbol:
    each = partial(_each, count=a.input.ndim - 2)
    return windows.convolution(
        a.input,
        a.weight,
        a.bias,
        stride=each(a.stride),
        padding=[(amount, amount) for amount in each(a.padding)],
        dilation=each(a.dilation),
        groups=a.groups,
        output_padding=each(a.output_padding) if a.transposed else None,
    )


def _batch_norm(a: Given) -> Symbol:
    tensors = map(a.get, ("input", "weight", "bias", "running_mean", "running_var"))
    momentum = a.get("momentum", a.get("exponential_average_factor"))
    attrs = {"training": a.get("training", False), "eps": a.get("eps", a.get("epsilon"))}
    return apply("batch_norm", *tensors, momentum=momentum, **attrs)


def _layer_norm(a: Given) -> Symbol:
    return apply("layer_norm", a.x, a.weight, a.bias, axis=-len(a.normalized_shape), eps=a.eps)


def _as_planes(x: Symbol, spatial: int) -> Symbol:
    """With a batch axis, and two axes after the channels."""
    lacks = 2 - spatial
    return viewed(
        x, (*[1] * (x.ndim == spatial + 1), *x.shape[:-spatial], *[1] * lacks, *x.shape[-spatial:])
    )


def _pool(reduce: str, spatial: int, a: Given) -> Symbol:
    kernel, padding = _each(a.kernel_size, spatial), _each(a.padding, spatial)
    stride, dilation = _each(a.stride or kernel, spatial), _each(a.get("dilation", 1), spatial)
    divisor, counts_padding = a.get("divisor_override"), a.get("count_include_pad", False)
    if spatial == 2 and divisor is None:
        attrs: dict[str, Any] = {"stride": stride, "padding": padding, "ceil_mode": a.ceil_mode}
        attrs |= (
            {"dilation": dilation} if reduce == "max" else {"count_include_pad": counts_padding}
        )
        op = "max_pool2d" if reduce == "max" else "avg_pool2d"
        return viewed(apply(op, _as_planes(a.x, 2), kernel, **attrs), a.y.shape)
    sizes = a.x.shape[-spatial:], a.y.shape[-spatial:]
    along = [
        windows.sliding_windows(size, count, taps, step, (amount, amount), gap, counts_padding)
        for size, count, taps, step, amount, gap in zip(
            *sizes, kernel, stride, padding, dilation, strict=True
        )
    ]
    if divisor is None:
        return windows.pooled(a.x, reduce, along)
    return apply("div", windows.pooled(a.x, "sum", along), divisor)


def _adaptive(reduce: str, spatial: int, a: Given) -> Symbol:
    return windows.adaptively_pooled(a.x, reduce, a.y.shape[-spatial:])


def _resize(mode: str, coordinates: str, a: Given) -> Symbol:
    spatial, aligned = a.x.ndim - 2, a.get("align_corners", False)
    scales = [a.get("scales_h"), a.get("scales_w")] if spatial == 2 else [1.0, a.get("scales")]
    if a.get("scale_factors"):
        raise NotSpelled
    attrs: dict[str, Any] = {
        "mode": mode,
        "coordinates": "align_corners" if aligned else coordinates,
    }
    attrs["scale"] = None if aligned or None in scales else scales
    if mode == "nearest" and coordinates == "half_pixel":
        attrs["rounding"] = "round_prefer_ceil"
    size = (1, *a.y.shape[2:])[-2:]
    return viewed(apply("resize", _as_planes(a.x, spatial), size, **attrs), a.y.shape)


def _nll_loss(a: Given) -> Symbol:
    return picked_loss(
        a.x,
        viewed(a.target, a.x.shape[:1] + a.x.shape[2:] if a.x.ndim > 1 else ()),
        axis=min(a.x.ndim - 1, 1),
        weight=a.weight,
        ignore_index=a.ignore_index,
        reduction=("none", "mean", "sum")[a.reduction],
    )


RULES: dict[str, Rule] = {
    "matmul": lambda a: _product(a.x, a.get("mat2", a.get("vec", a.get("tensor"))), a.y.dtype),
    "addmm": partial(_added_product, "mat1", "mat2"),
    "addmv": partial(_added_product, "mat", "vec"),
    "baddbmm": partial(_added_product, "batch1", "batch2"),
    "addbmm": partial(_added_product, "batch1", "batch2"),
    "convolution": _convolution,
    "batch_norm": _batch_norm,
    "layer_norm": _layer_norm,
    "group_norm": lambda a: apply("group_norm", a.x, a.weight, a.bias, groups=a.group, eps=a.eps),
    **{f"max_pool{n}d": partial(_pool, "max", n) for n in (2, 3)},
    **{f"avg_pool{n}d": partial(_pool, "mean", n) for n in (2, 3)},
    **{f"adaptive_max_pool{n}d": partial(_adaptive, "max", n) for n in (2, 3)},
    **{f"adaptive_avg_pool{n}d": partial(_adaptive, "mean", n) for n in (2, 3)},
    "nearest": partial(_resize, "nearest", "asymmetric"),
    "nearest_exact": partial(_resize, "nearest", "half_pixel"),
    "linear_resize": partial(_resize, "bilinear", "half_pixel"),
    "nll_loss": _nll_loss,
}
