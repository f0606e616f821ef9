"""batch_norm and inplace_abn."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from opspec.spec.call import Call
from opspec.spec.dtypes import Array, summing_dtype, widen
from opspec.spec.layout import image_shape, other_axes
from opspec.spec.op import Attrs
from opspec_conformance.cases.family import LAYOUTS, Convention, Family, Settings, Shapes

_PER_CHANNEL = {
    "all": ("weight", "bias", "running_mean", "running_var"),
    "statistics": ("running_mean", "running_var"),
    "affine": ("weight", "bias"),
    "weight": ("weight", "running_mean", "running_var"),
    "bias": ("bias", "running_mean", "running_var"),
    "none": (),
}
_EVAL = {"training": False}


def _batch(call: Call) -> tuple[Array, Array, int]:
    x = widen(call.named["x"])
    axes = other_axes(x.ndim, call.attrs["layout"])
    return x.mean(axes), x.var(axes), int(np.prod([x.shape[axis] for axis in axes]))


def _stored_variance(unbiased: bool) -> Convention:
    def convention(call: Call, actual: dict[str, Any]) -> dict[str, Array]:
        (_, variance, count), momentum = _batch(call), call.attrs["momentum"]
        batch = variance * (count / (count - 1) if unbiased else 1)
        return {"running_var": (1 - momentum) * widen(call.named["running_var"]) + momentum * batch}

    return convention


def _with_variance(call: Call, variance: Array) -> Call:
    """The eval-mode call that normalises by the batch's mean and this variance."""
    wide = summing_dtype(call.dtype)
    mean = _batch(call)[0] if call.attrs["training"] else call.named["running_mean"]
    frozen = call.with_tensors(running_mean=mean.astype(wide), running_var=variance.astype(wide))
    return frozen.with_attrs(training=False)


def _unbiased_normalisation(call: Call, actual: dict[str, Any]) -> Call | None:
    _, variance, count = _batch(call)
    training = call.attrs["training"]
    return _with_variance(call, variance * count / (count - 1)) if training else None


def _eps_outside_root(call: Call, actual: dict[str, Any]) -> Call:
    eps, training = call.attrs["eps"], call.attrs["training"]
    variance = _batch(call)[1] if training else widen(call.named["running_var"])
    return _with_variance(call, (np.sqrt(variance) + eps) ** 2 - eps)


def _detached(call: Call, actual: dict[str, Any]) -> Call | None:
    gradients_only = call.attrs["training"] and "grad_x" in actual
    return _with_variance(call, _batch(call)[1]) if gradients_only else None


def _one_pass(call: Call, actual: dict[str, Any]) -> bool:
    mean, variance, _ = _batch(call)
    condition = np.max(mean**2 / (variance + call.attrs["eps"]))
    if not call.attrs["training"] or not condition > 1e3:
        return False
    right = call.op.forward(*map(widen, call.inputs), **call.attrs)[0]
    error = np.abs(widen(actual["y"]) - right).max() / np.abs(right).max()
    lost = 16 * call.unit_roundoff * condition
    return bool(lost > 1 or error <= lost)


def _with_eps(eps: float) -> Convention:
    return lambda call, actual: call.with_attrs(eps=eps)


class Normalisation(Family):
    sizes: ClassVar = {"n": 2, "c": 3, "h": 3, "w": 5}
    small: ClassVar = {"n": 2}
    ragged: ClassVar = {"n": 2, "c": 37, "h": 3, "w": 23}
    aligned: ClassVar = {"n": 2, "c": 32, "h": 4, "w": 16}
    bulk: ClassVar = {"n": 3, "c": 7, "h": 113, "w": 115}
    options: ClassVar = {
        "training": (True, False),
        "layout": LAYOUTS,
        "momentum": (0.1, 0.7, 0.0, 1.0),
        "eps": (1e-5, 1e-3, 0.5, 1e-12),
        "inputs": tuple(_PER_CHANNEL),
        "rank": (4, 2, 3, 5),
        "float32_parameters": (False, True),
    }
    variants: ClassVar = {
        "plain": {},
        "nhwc": {"layout": "NHWC", "float32_parameters": True},
        "eval": _EVAL,
        "eval-nhwc": _EVAL | {"layout": "NHWC", "float32_parameters": True},
        "rank2": {"rank": 2, "n": 6},
    }
    corners: ClassVar = {
        "cube": {"n": 4, "c": 4, "h": 4, "w": 4},
        "cube-nhwc": {"n": 4, "c": 4, "h": 4, "w": 4, "layout": "NHWC"},
        "eval-one-value": _EVAL | {"n": 1, "h": 1, "w": 1},
        "one-pixel": {"n": 5, "h": 1, "w": 1},
    }
    conventions: ClassVar = {
        "the running variance is the biased one": _stored_variance(unbiased=False),
        "the running variance is the unbiased one": _stored_variance(unbiased=True),
        "the momentum weights the old value, not the batch's": lambda p, _: p.with_attrs(
            momentum=1 - p.attrs["momentum"]
        ),
        "the running statistics are not updated": lambda p, _: p.with_attrs(momentum=0.0),
        "it normalises with the unbiased variance": _unbiased_normalisation,
        "it uses the statistics of the other mode, training or eval": lambda p, _: p.with_attrs(
            training=not p.attrs["training"]
        ),
        "the gradient treats the batch statistics as constants": _detached,
        "eps is added outside the square root": _eps_outside_root,
        **{f"eps is taken as {eps:g}": _with_eps(eps) for eps in (1e-5, 1e-3, 1e-4, 0.0)},
        "the variance is taken in one pass, which cancels under a large mean": _one_pass,
    }

    def arrange(self, s: Settings) -> tuple[Shapes, Attrs]:
        spatial = ((), (s["w"],), (s["h"], s["w"]), (2, s["h"], s["w"]))[s["rank"] - 2]
        shapes = {"x": image_shape(s["n"], s["c"], spatial, s["layout"])}
        own = ("inputs", "rank", "float32_parameters")
        attrs = {name: s[name] for name in self.options if name not in own}
        return shapes | dict.fromkeys(_PER_CHANNEL[s["inputs"]], (s["c"],)), attrs

    def dtype_of(self, name: str, s: Settings, dtype: str) -> str:
        return summing_dtype(dtype) if s["float32_parameters"] and name != "x" else dtype

    def adjust(self, arrays: dict[str, Array], s: Settings) -> None:
        if "running_var" in arrays:
            arrays["running_var"] = np.abs(arrays["running_var"])

    def aimed(self) -> Iterator[tuple[str, Settings, dict[str, str]]]:
        # The mean's own error is least on a short channel, so cancellation shows most there.
        yield "short-offset", {"h": 1, "w": 2}, {"x": "offset"}
        yield "short-offset-nhwc", {"h": 1, "w": 2, "layout": "NHWC"}, {"x": "offset"}
        yield "eps-sized", {}, {"x": "small", "bias": "zeros", "running_var": "zeros"}
        yield "eval-eps-sized", _EVAL, {"*": "small", "running_var": "zeros", "weight": "normal"}
        yield "eval-offset", _EVAL, {"x": "offset", "running_mean": "offset"}
        yield "large-gradient-sum", self.ragged, {"grad": "large", "x": "large"}


class BatchNorm(Normalisation):
    op = "batch_norm"
    options: ClassVar = Normalisation.options | {"unbiased": (True, False)}


def _raw_weight_gradient(call: Call, actual: dict[str, Any]) -> Call:
    return call.with_tensors(weight=np.abs(call.named["weight"]))


def _signed_scale(call: Call, actual: dict[str, Any]) -> dict[str, Array]:
    """`normalised * weight` equals `-normalised * abs(weight)` where the weight is negative."""
    x, weight = widen(call.named["x"]), widen(call.named["weight"])
    shape = [1 if a in other_axes(x.ndim, call.attrs["layout"]) else -1 for a in range(x.ndim)]
    sign, arrays = np.where(weight < 0, -1.0, 1.0), list(map(widen, call.inputs))
    arrays[0], arrays[1] = x * sign.reshape(shape), np.abs(weight) - call.attrs["eps"]
    arrays[3] = None if arrays[3] is None else arrays[3] * sign
    return {"y": call.op.forward(*arrays, **call.attrs)[0]}


_ELU = {"activation": "elu", "activation_param": 1.0}


class InplaceAbn(Normalisation):
    op = "inplace_abn"
    options: ClassVar = Normalisation.options | {
        "activation": ("leaky_relu", "elu", "identity"),
        "activation_param": (0.01, 0.3, 1.0, 2.5),
    }
    variants: ClassVar = Normalisation.variants | {
        "identity": {"activation": "identity"},
        "elu": _ELU,
    }
    conventions: ClassVar = {
        "the scale is the raw weight, not abs(weight) + eps": _signed_scale,
        **Normalisation.conventions,
        "the weight's gradient lacks the weight's sign": _raw_weight_gradient,
    }

    def aimed(self) -> Iterator[tuple[str, Settings, dict[str, str]]]:
        yield from super().aimed()
        yield "zero-weight-and-bias", {}, {"weight": "zeros", "bias": "zeros"}
        yield "zero-weight-wide-eps", {"eps": 0.5}, {"weight": "sparse"}
        yield "small-weight", {}, {"weight": "small", "bias": "small"}
        yield "elu-saturated", _ELU, {"bias": "saturating"}
        yield "elu-saturated-eval", _ELU | _EVAL, {"weight": "saturating"}
        yield "elu-near-zero", _ELU, {"weight": "small", "bias": "zeros"}


DECLARED = (BatchNorm(), InplaceAbn())
