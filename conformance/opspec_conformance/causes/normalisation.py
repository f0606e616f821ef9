"""Other conventions of batch_norm and inplace_abn."""

from typing import Any

import numpy as np

from opspec.spec.call import Call
from opspec.spec.dtypes import Array, summing_dtype, widen
from opspec.spec.layout import other_axes
from opspec_conformance.causes.cause import Cause, Convention, Conventions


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


_NORMALISATION: Conventions = {
    Cause("biased-variance", "the running variance is the biased one"): _stored_variance(
        unbiased=False
    ),
    Cause("unbiased-variance", "the running variance is the unbiased one"): _stored_variance(
        unbiased=True
    ),
    Cause(
        "momentum-reversed", "the momentum weights the old value, not the batch's"
    ): lambda p, _: p.with_attrs(momentum=1 - p.attrs["momentum"]),
    Cause("statistics-frozen", "the running statistics are not updated"): lambda p, _: p.with_attrs(
        momentum=0.0
    ),
    Cause(
        "normalises-unbiased", "it normalises with the unbiased variance"
    ): _unbiased_normalisation,
    Cause(
        "other-mode", "it uses the statistics of the other mode, training or eval"
    ): lambda p, _: p.with_attrs(training=not p.attrs["training"]),
    Cause(
        "statistics-detached", "the gradient treats the batch statistics as constants"
    ): _detached,
    Cause("eps-outside-root", "eps is added outside the square root"): _eps_outside_root,
    **{
        Cause(f"eps-{name}", f"eps is taken as {float(name):g}"): _with_eps(float(name))
        for name in ("1e-5", "1e-3", "1e-4", "0")
    },
    Cause(
        "one-pass-variance", "the variance is taken in one pass, which cancels under a large mean"
    ): _one_pass,
}
BY_OP: dict[str, Conventions] = {
    "batch_norm": _NORMALISATION,
    "inplace_abn": {
        Cause("raw-weight", "the scale is the raw weight, not abs(weight) + eps"): _signed_scale,
        **_NORMALISATION,
        Cause(
            "weight-sign-lost", "the weight's gradient lacks the weight's sign"
        ): _raw_weight_gradient,
    },
}
