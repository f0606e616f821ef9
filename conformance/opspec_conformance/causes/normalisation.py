"""Other ways to compute batch_norm and inplace_abn."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opspec.ops import elu, leaky_relu
from opspec.spec.call import Call
from opspec.spec.dtypes import Array, numpy_dtype, round_to, summing_dtype, widen
from opspec.spec.layout import channels_first, into_layout
from opspec.spec.rounding import finite
from opspec_conformance.causes.cause import Cause
from opspec_conformance.causes.theory import (
    Expect,
    Prediction,
    Tensors,
    Theory,
    formula,
    moved,
    rewrite,
)

BIASED = Cause("biased-variance", "the running variance is the biased one", convention=True)
UNBIASED = Cause("unbiased-variance", "the running variance is the unbiased one", convention=True)
MOMENTUM_REVERSED = Cause(
    "momentum-reversed", "the momentum weights the old value, not the batch's", convention=True
)
_FROZEN = Cause("statistics-frozen", "the running statistics are not updated")
NORMALISES_UNBIASED = Cause("normalises-unbiased", "it normalises with the unbiased variance")
_OTHER_MODE = Cause("other-mode", "it uses the statistics of the other mode, training or eval")
DETACHED = Cause("statistics-detached", "the gradient treats the batch statistics as constants")
EPS_OUTSIDE = Cause("eps-outside-root", "eps is added outside the square root")
ONE_PASS = Cause(
    "one-pass-variance", "the variance is taken in one pass, which cancels under a large mean"
)
_RAW_WEIGHT = Cause("raw-weight", "the scale is the raw weight, not abs(weight) + eps")
_LACKS_EPS = Cause("scale-lacks-eps", "the scale is abs(weight), with no eps added")
_SIGN_LOST = Cause("weight-sign-lost", "the weight's gradient lacks the weight's sign")
# How many steps of the squared mean's last digit a one-pass variance may be off.
_ONE_PASS_STEPS = 12


def _rows(array: Array, layout: str) -> Array:
    first = channels_first(widen(array), layout).swapaxes(0, 1)
    return first.reshape(len(first), -1)


def simulate(
    call: Call,
    *,
    total: Callable[[Array], Array] = lambda terms: terms.sum(1, keepdims=True),
    variance: Array | None = None,
    root: Callable[[Array, float, int], Array] = lambda var, eps, count: np.sqrt(var + eps),
    pull: Callable[[Array, Array, int], Any] = lambda std, var, count: 1.0,
    biased: bool = False,
    detached: bool = False,
    raw_weight: bool = False,
    scale_has_eps: bool = True,
) -> dict[str, Array]:
    """The op in float64, a row for each channel, with some steps done another way.

    `root` gives the divisor, and `pull` scales the variance's part of the gradient.
    """
    attrs, layout, x = call.attrs, call.attrs["layout"], call.named["x"]
    given = {name: widen(array)[:, None] for name, array in call.named.items() if name != "x"}
    rows, found = _rows(x, layout), {}
    count, training, momentum = rows.shape[1], attrs["training"], attrs["momentum"]

    def unrows(array: Array) -> Array:
        shape = channels_first(x, layout).swapaxes(0, 1).shape
        return into_layout(array.reshape(shape).swapaxes(0, 1), layout)

    mean, var = given.get("running_mean"), given.get("running_var")
    if training:
        old, mean = (mean, var), total(rows) / count
        var = total(np.square(rows - mean)) / count if variance is None else variance
        stored = var if biased or not attrs.get("unbiased", True) else var * count / (count - 1)
        for name, before, batch in zip(call.op.state, old, (mean, stored), strict=True):
            if before is not None:
                found[name] = ((1 - momentum) * before + momentum * batch).ravel()
    assert mean is not None and var is not None
    scale, sign = given.get("weight", 1.0), np.ones(())
    if "activation" in attrs and "weight" in given and not raw_weight:
        scale, sign = np.abs(scale) + attrs["eps"] * scale_has_eps, np.where(scale < 0, -1.0, 1.0)
    std = root(var, attrs["eps"], count)
    unit = (rows - mean) / std
    y, slope = _activated(unit * scale + given.get("bias", 0.0), attrs)
    found["y"] = unrows(y)
    if call.grad is not None:
        dz = _rows(call.grad, layout) * slope
        dscale, dbias = total(dz * unit), total(dz)
        if training and not detached:
            dz = dz - (dbias + unit * dscale * pull(std, var, count)) / count
        found["grad_x"] = unrows(dz * scale / std)
        found |= {"grad_weight": (dscale * sign).ravel(), "grad_bias": dbias.ravel()}
    return found


def _activated(z: Array, attrs: dict[str, Any]) -> tuple[Array, Any]:
    name, parameter = attrs.get("activation", "identity"), attrs.get("activation_param", 1.0)
    if name == "elu":
        return elu.OP.forward(z, alpha=parameter), elu.OP.slope(z, alpha=parameter)
    if name == "leaky_relu":
        return leaky_relu.OP.forward(z, slope=parameter), leaky_relu.OP.slope(z, slope=parameter)
    return z, 1.0


def _in_training(call: Call, **steps: Any) -> Tensors | None:
    return simulate(call, **steps) if call.attrs["training"] else None


def _stored_biased(call: Call) -> Tensors | None:
    found = _in_training(call, biased=True)
    return found and {"running_var": found["running_var"]}


def _one_pass(call: Call, actual: Tensors, expect: Expect) -> Prediction | None:
    rows_of = partial(_rows, layout=call.attrs["layout"])
    return one_pass(call, actual, expect, rows_of, simulate) if call.attrs["training"] else None


def one_pass(
    call: Call,
    actual: Tensors,
    expect: Expect,
    rows_of: Callable[[Array], Array],
    simulate: Callable[..., dict[str, Array]],
) -> Prediction | None:
    """A difference of two numbers near the squared mean is a multiple of their last digit."""
    rows, wide = rows_of(call.named["x"]), summing_dtype(call.dtype)
    mean, var = rows.mean(1, keepdims=True), rows.var(1, keepdims=True)
    cancels = mean**2 > 100 * var
    if not cancels.any():
        return None
    step = widen(np.spacing(round_to(mean**2, wide).astype(numpy_dtype(wide))))
    seen = next((name for name in ("y", "grad_x") if name in actual), None)
    if seen is None:
        return None
    best, least = var, np.full(var.shape, np.inf)
    for steps in sorted(range(-_ONE_PASS_STEPS, _ONE_PASS_STEPS + 1), key=abs):
        tried = np.where(cancels, np.maximum((np.rint(var / step) + steps) * step, 0), var)
        values = simulate(call, variance=tried)
        gap = np.abs(rows_of(values[seen]) - rows_of(actual[seen])).sum(1)[:, None]
        if "running_var" in actual:
            gap += np.abs(values["running_var"] - widen(actual["running_var"]))[:, None]
        best, least = np.where(gap < least, tried, best), np.fmin(gap, least)
    # The mean's own rounding is magnified by a variance that came out too small.
    gain = max(np.sqrt((var + call.attrs["eps"]) / (best + call.attrs["eps"])).max(), 1.0)
    right, values = expect(call), simulate(call, variance=best)
    return right | {
        name: moved(right[name], values[name], (gain - 1) * right[name].bound)
        for name in values.keys() & right
    }


def _raw_weight(call: Call, actual: Tensors, expect: Expect) -> Prediction:
    """An element may land on the steep side of the activation, so it takes the widest bound."""
    right, values = expect(call), simulate(call, raw_weight=True)
    widest = {name: 2 * finite(item.bound).max(initial=0) for name, item in right.items()}
    changed = (values.keys() & right) - set(call.op.state)
    return right | {name: moved(right[name], values[name], widest[name]) for name in changed}


def _sign_lost(call: Call) -> Call | None:
    weight = call.named.get("weight")
    return None if weight is None else call.with_tensors(weight=np.abs(weight))


def _with(call: Call, **attrs: Any) -> Call:
    return call.with_attrs(**attrs)


def unbiased_root(var: Array, eps: float, count: int) -> Array:
    return np.asarray(np.sqrt(var * count / (count - 1) + eps))


def eps_outside(var: Array, eps: float, count: int) -> Array:
    return np.asarray(np.sqrt(var) + eps)


def eps_taken_as(eps: str) -> Theory:
    cause = Cause(f"eps-{eps}", f"eps is taken as {float(eps):g}")
    return rewrite(cause, partial(_with, eps=float(eps)))


_SHARED = (
    rewrite(MOMENTUM_REVERSED, lambda call: call.with_attrs(momentum=1 - call.attrs["momentum"])),
    rewrite(_FROZEN, partial(_with, momentum=0.0)),
    rewrite(_OTHER_MODE, lambda call: call.with_attrs(training=not call.attrs["training"])),
    formula(DETACHED, partial(_in_training, detached=True)),
    # The gradient of each comes from the usual formula, or from autodiff.
    formula(NORMALISES_UNBIASED, partial(_in_training, root=unbiased_root)),
    formula(
        NORMALISES_UNBIASED,
        partial(_in_training, root=unbiased_root, pull=lambda std, var, n: n / (n - 1)),
    ),
    formula(EPS_OUTSIDE, partial(simulate, root=eps_outside)),
    formula(
        EPS_OUTSIDE,
        partial(simulate, root=eps_outside, pull=lambda std, var, n: std / np.sqrt(var)),
    ),
    *map(eps_taken_as, ("1e-3", "1e-4", "0")),
    Theory(ONE_PASS, _one_pass),
)
BY_OP = {
    "batch_norm": (
        rewrite(BIASED, partial(_with, unbiased=False)),
        rewrite(UNBIASED, partial(_with, unbiased=True)),
        *_SHARED,
    ),
    "inplace_abn": (
        formula(BIASED, _stored_biased),
        Theory(_RAW_WEIGHT, _raw_weight),
        formula(_LACKS_EPS, partial(simulate, scale_has_eps=False)),
        rewrite(_SIGN_LOST, _sign_lost),
        *_SHARED,
    ),
}
