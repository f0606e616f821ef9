"""Paddle's kernels in the spec's terms. Each translator has the signature of what it translates.

Layers and functions, however they were imported, end in `paddle._C_ops`, so most translators
stand there. A translator returns None for a form that the spec does not cover.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from opspec.trace.calls import LOSS, loss_form
from opspec.trace.recording import Sighting

Translator = Callable[..., Sighting | None]
KERNELS: dict[str, Translator] = {}


def _translates(*names: str) -> Callable[[Translator], Translator]:
    def register(translator: Translator) -> Translator:
        KERNELS.update(dict.fromkeys(names, translator))
        return translator

    return register


def _as_received(value: float, x: Any) -> float:
    """Kernels take scalars as float32, which only a float64 bound is tight enough to notice."""
    return float(np.float32(value)) if x.dtype == paddle.float64 else value


def _ints(values: Any) -> list[int]:
    return [int(value) for value in values]


def _padding(amounts: Any, algorithm: str) -> Any:
    if algorithm != "EXPLICIT":
        return algorithm
    return (amounts[:2], amounts[2:]) if len(amounts) == 4 else amounts


def _unary(op: str) -> Translator:
    return lambda x, *_, **__: Sighting(op, (x,))


_translates("relu", "relu_")(_unary("relu"))
_translates("sigmoid", "sigmoid_")(_unary("sigmoid"))
_translates("hardswish", "hardswish_")(_unary("hswish"))


@_translates("leaky_relu", "leaky_relu_")
def _leaky_relu(x: Any, slope: float) -> Sighting:
    return Sighting("leaky_relu", (x,), {"slope": slope})


@_translates("elu", "elu_")
def _elu(x: Any, alpha: float) -> Sighting:
    return Sighting("elu", (x,), {"alpha": _as_received(alpha, x)})


@_translates("softmax", "softmax_")
def _softmax(x: Any, axis: int, out: Any = None) -> Sighting:
    return Sighting("softmax", (x,), {"axis": axis})


@_translates("add", "add_")
def add(x: Any, y: Any, out: Any = None) -> Sighting:
    return Sighting("add", (x, y))


def conv_nd(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    padding_algorithm: str = "EXPLICIT",
    dilation: Any = 1,
    groups: int = 1,
    data_format: str = "NCHW",
    *_: Any,
    **__: Any,
) -> Sighting:
    """The function behind the convolution layers. It adds the bias with a second kernel."""
    attrs = {"stride": stride, "padding": _padding(padding, padding_algorithm)}
    attrs |= {"dilation": dilation, "groups": groups, "layout": data_format}
    return Sighting("conv2d", (x, weight, bias), attrs)


@_translates("depthwise_conv2d")
def _depthwise(
    x: Any, weight: Any, stride: Any, padding: Any, named: str, groups: int, dilation: Any, at: str
) -> Sighting:
    return conv_nd(x, weight, None, stride, padding, named, dilation, groups, at)


@_translates("conv2d")
def _conv2d(x: Any, weight: Any, *attrs: Any) -> Sighting:
    return conv_nd(x, weight, None, *attrs)


@_translates("linear", "linear_v2")
def _linear(x: Any, weight: Any, bias: Any, out_by_in: bool = False) -> Sighting:
    return Sighting("linear", (x, weight, bias), transposed=() if out_by_in else ("weight",))


@_translates("batch_norm")
def _batch_norm(
    x: Any,
    mean: Any,
    variance: Any,
    weight: Any,
    bias: Any,
    is_test: bool,
    momentum: float,
    eps: float,
    layout: str,
    use_global_stats: bool,
    trainable_statistics: bool,
) -> Sighting:
    training = not (use_global_stats or (is_test and not trainable_statistics))
    # Paddle's momentum weights the old value, and it stores the biased variance.
    attrs = {"training": training, "momentum": round(1 - _as_received(momentum, x), 16)}
    attrs |= {"eps": _as_received(eps, x), "unbiased": False}
    return Sighting("batch_norm", (x, weight, bias, mean, variance), attrs | {"layout": layout})


@_translates("pool2d")
def _pool2d(
    x: Any,
    kernel: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    exclusive: bool,
    layout: str,
    kind: str,
    whole: bool,
    adaptive: bool,
    algorithm: str,
) -> Sighting | None:
    if whole or adaptive:
        covered = kind == "avg" and (whole or _ints(kernel) == [1, 1])
        return Sighting("global_avg_pool2d", (x,), {"layout": layout}) if covered else None
    attrs = {"kernel": kernel, "stride": stride, "padding": _padding(padding, algorithm)}
    attrs |= {"ceil_mode": ceil_mode, "layout": layout}
    if kind == "max":
        return Sighting("max_pool2d", (x,), attrs | {"dilation": 1})
    return Sighting("avg_pool2d", (x,), attrs | {"count_include_pad": not exclusive})


@_translates("max_pool2d_with_index")
def _max_pool2d_with_index(
    x: Any, kernel: Any, stride: Any, padding: Any, whole: bool, adaptive: bool, ceil_mode: bool
) -> Sighting | None:
    return _pool2d(
        x, kernel, stride, padding, ceil_mode, True, "NCHW", "max", whole, adaptive, "EXPLICIT"
    )


@_translates("mean")
def _mean(x: Any, axis: Any, keepdim: bool, out: Any = None) -> Sighting | None:
    axes = sorted(item % 4 for item in _ints(axis))
    layout = "NCHW" if axes == [2, 3] else "NHWC" if axes == [1, 2] else None
    return Sighting("global_avg_pool2d", (x,), {"layout": layout}) if layout else None


@_translates("pad")
def _pad(x: Any, amounts: Any, value: float) -> Sighting:
    widths = list(zip(_ints(amounts)[::2], _ints(amounts)[1::2], strict=True))
    return Sighting("pad", (x,), {"widths": widths, "mode": "constant", "value": value})


def pad3d(added: list[int], x: Any, amounts: Any, mode: str, value: float, layout: str) -> Sighting:
    """`F.pad` reaches this rank-5 kernel after giving `x` the `added` axes."""
    left, right, top, bottom, front, back = _ints(amounts)
    spatial = [(front, back), (top, bottom), (left, right)]
    widths = [(0, 0), (0, 0), *spatial] if layout == "NCDHW" else [(0, 0), *spatial, (0, 0)]
    kept = [axis for axis in range(5) if axis not in added or widths[axis] != (0, 0)]
    attrs = {"widths": [widths[axis] for axis in kept], "mode": mode, "value": value}
    return Sighting("pad", (x,), attrs, shape=tuple(x.shape[axis] for axis in kept))


@_translates("reshape", "reshape_")
def _reshape(x: Any, shape: Any) -> Sighting:
    # 0 copies the size of that axis.
    sizes = [size or x.shape[axis] for axis, size in enumerate(_ints(shape))]
    return Sighting("reshape", (x,), {"shape": sizes})


@_translates("flatten", "flatten_")
def _flatten(x: Any, start: int, stop: int) -> Sighting:
    sizes = list(x.shape)
    shape = (*sizes[:start], math.prod(sizes[start : stop + 1]), *sizes[stop + 1 :])
    return Sighting("reshape", (x,), {"shape": shape})


def cross_entropy(
    input: Any,
    label: Any,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    soft_label: bool = False,
    axis: int = -1,
    use_softmax: bool = True,
    label_smoothing: float = 0.0,
    name: Any = None,
) -> Sighting | None:
    plain = weight is None and reduction == "mean" and not soft_label and label_smoothing == 0
    if not (plain and use_softmax and axis in (-1, 1) and ignore_index < 0):
        return None
    return Sighting("cross_entropy", (input, label.reshape([-1])))


def outside_name(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """What to call a kernel outside the spec. None for one that changes nothing."""
    if name == LOSS:
        given = dict(zip(inspect.signature(cross_entropy).parameters, args, strict=False)) | kwargs
        reduction, smoothing = given.get("reduction", "mean"), given.get("label_smoothing", 0)
        soft = given.get("soft_label", False)
        return loss_form(reduction, smoothing, given.get("weight") is not None, soft)
    if name == "dropout" and len(args) > 4:
        _, _, p, is_test, mode = args[:5]
        if is_test or p == 0:
            return None if p == 0 or mode == "upscale_in_train" else "dropout's downscaling"
    return None if name in ("squeeze", "unsqueeze") else name.strip("_")
