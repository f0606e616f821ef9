"""torch's functions in the spec's terms. Each translator has the signature of what it translates.

A translator returns None for a form that the spec does not cover.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opspec.trace.calls import loss_form
from opspec.trace.recording import Sighting

Translator = Callable[..., Sighting | None]
TRANSLATORS: dict[Any, Translator] = {}


def _translates(*functions: Any) -> Callable[[Translator], Translator]:
    def register(translator: Translator) -> Translator:
        TRANSLATORS.update(dict.fromkeys(functions, translator))
        return translator

    return register


def _pair(value: Any) -> Any:
    return value[0] if isinstance(value, (list, tuple)) and len(value) == 1 else value


def _window(kernel: Any, stride: Any, padding: Any, ceil_mode: bool) -> dict[str, Any]:
    sizes = {"kernel": _pair(kernel), "stride": _pair(stride or kernel), "padding": _pair(padding)}
    return sizes | {"ceil_mode": ceil_mode, "layout": "NCHW"}


def _unary(op: str) -> Translator:
    return lambda input, inplace=False: Sighting(op, (input,))


_translates(F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_)(_unary("relu"))
_translates(torch.sigmoid, torch.sigmoid_, Tensor.sigmoid, Tensor.sigmoid_)(_unary("sigmoid"))
_translates(F.hardswish)(_unary("hswish"))


@_translates(F.leaky_relu, F.leaky_relu_)
def _leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Sighting:
    return Sighting("leaky_relu", (input,), {"slope": negative_slope})


@_translates(F.elu, F.elu_)
def _elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Sighting:
    return Sighting("elu", (input,), {"alpha": alpha})


@_translates(F.softmax, torch.softmax, Tensor.softmax)
def _softmax(input: Tensor, dim: Any = None, _stacklevel: int = 3, dtype: Any = None) -> Sighting:
    implicit = 0 if input.ndim in (0, 1, 3) else 1
    return Sighting("softmax", (input,), {"axis": implicit if dim is None else dim})


@_translates(torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__)
def _add(input: Tensor, other: Any, *, alpha: Any = 1) -> Sighting | None:
    return Sighting("add", (input, other)) if alpha == 1 else None


@_translates(F.conv2d)
def _conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Sighting:
    attrs = {"stride": _pair(stride), "padding": _pair(padding), "dilation": _pair(dilation)}
    return Sighting("conv2d", (input, weight, bias), attrs | {"groups": groups, "layout": "NCHW"})


@_translates(F.linear)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Sighting:
    return Sighting("linear", (input, weight, bias))


@_translates(F.batch_norm)
def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Sighting:
    attrs = {"training": training, "momentum": momentum, "eps": eps, "layout": "NCHW"}
    tensors = (input, weight, bias, running_mean, running_var)
    return Sighting("batch_norm", tensors, attrs | {"unbiased": True})


@_translates(F.max_pool2d, F.max_pool2d_with_indices, torch.max_pool2d)
def _max_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Sighting:
    attrs = _window(kernel_size, stride, padding, ceil_mode) | {"dilation": _pair(dilation)}
    return Sighting("max_pool2d", (input,), attrs)


@_translates(F.avg_pool2d)
def _avg_pool2d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Sighting | None:
    attrs = _window(kernel_size, stride, padding, ceil_mode)
    sighting = Sighting("avg_pool2d", (input,), attrs | {"count_include_pad": count_include_pad})
    return sighting if divisor_override is None else None


@_translates(F.adaptive_avg_pool2d)
def _adaptive_avg_pool2d(input: Tensor, output_size: Any) -> Sighting | None:
    whole = output_size in (1, (1, 1), [1, 1])
    return Sighting("global_avg_pool2d", (input,), {"layout": "NCHW"}) if whole else None


@_translates(torch.mean, Tensor.mean)
def _mean(input: Tensor, dim: Any = None, keepdim: bool = False) -> Sighting | None:
    axes = sorted(axis % 4 for axis in dim) if isinstance(dim, (list, tuple)) else []
    layout = {(2, 3): "NCHW", (1, 2): "NHWC"}.get(tuple(axes))
    return Sighting("global_avg_pool2d", (input,), {"layout": layout}) if layout else None


@_translates(F.pad)
def _pad(input: Tensor, pad: Any, mode: str = "constant", value: float | None = None) -> Sighting:
    # torch lists the last axis first.
    pairs = [(int(pad[i]), int(pad[i + 1])) for i in range(0, len(pad), 2)]
    widths = [(0, 0)] * (input.ndim - len(pairs)) + pairs[::-1]
    return Sighting("pad", (input,), {"widths": widths, "mode": mode, "value": value or 0.0})


@_translates(torch.reshape, Tensor.reshape, Tensor.view)
def _reshape(input: Tensor, *sizes: Any, shape: Any = None) -> Sighting:
    return Sighting("reshape", (input,), {"shape": _pair(sizes) if shape is None else shape})


@_translates(torch.flatten, Tensor.flatten)
def _flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Sighting:
    shape = torch.empty(input.shape, device="meta").flatten(start_dim, end_dim).shape
    return Sighting("reshape", (input,), {"shape": tuple(shape)})


@_translates(F.cross_entropy)
def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Sighting | None:
    plain = weight is None and size_average is None and reduce is None and reduction == "mean"
    covered = plain and label_smoothing == 0 and not (target == ignore_index).any()
    return Sighting("cross_entropy", (input, target)) if covered else None


def outside_name(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """What to call a function outside the spec. None for a dropout that is switched off."""
    name = getattr(function, "__name__", "function").strip("_")
    if function is F.cross_entropy:
        given = inspect.signature(function).bind(*args, **kwargs).arguments
        reduction, smoothing = given.get("reduction", "mean"), given.get("label_smoothing", 0)
        soft = given["target"].is_floating_point()
        return loss_form(reduction, smoothing, given.get("weight") is not None, soft)
    if "dropout" in name:
        given = dict(zip(("input", "p", "training"), args, strict=False)) | kwargs
        active = given.get("p", 0.5) > 0 and given.get("training", given.get("train", True))
        return "dropout" if active else None
    return None if name in ("get", "detach", "contiguous") else name
