"""Other ways to compute gelu, silu, tanh and hardsigmoid."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from opspec.ops import gelu, sigmoid
from opspec.spec.call import Call
from opspec.spec.dtypes import FORMATS, HALVES, Array, round_to, summing_dtype, widen
from opspec_conformance.causes.cause import Cause
from opspec_conformance.causes.elementwise import NO_EXPM1
from opspec_conformance.causes.theory import (
    Expect,
    Prediction,
    Tensors,
    Theory,
    evaluate,
    formula,
    moved,
    rewrite,
)

# The other way round, erf for tanh, is approximate-ignored, and 1/6 for 0.2 is slope-ignored.
_TANH_FORM = Cause("gelu-tanh", "GELU takes its tanh form where erf is asked for", True)
_SIGMOID_FORM = Cause("gelu-sigmoid", "GELU is x * sigmoid(1.702 x)", convention=True)
_FIFTH = Cause("hardsigmoid-fifth", "the slope is 0.2, as in ONNX and Keras 2", convention=True)
_GATE_CONSTANT = Cause("gate-held-constant", "the gradient lacks the term of the gate's own slope")
_EXP_OVERFLOWS = Cause("exp-overflow", "an exponential overflows, so large inputs give NaN")
_SIGMOID_GAIN = 1.702

Exponent = Callable[[Call], Array | None]


def _by_sigmoid(call: Call, actual: Tensors, expect: Expect) -> Prediction:
    """It is `silu(1.702 x) / 1.702`, whose roundings GELU's own bound is as wide as."""
    x, right = widen(call.named["x"]), expect(call)
    scaled = _SIGMOID_GAIN * x
    gate, bend = sigmoid.OP.forward(scaled), scaled * sigmoid.OP.slope(scaled)
    grad = 0.0 if call.grad is None else widen(call.grad)
    # `1 - gate` has the absolute error of the gate, and is multiplied by the argument.
    error = 8 * call.unit_roundoff * np.nan_to_num(gate * (1 + np.abs(scaled)))
    found = {
        "y": (x * gate, np.abs(x) * np.minimum(error, 8 * call.unit_roundoff)),
        "grad_x": (grad * (gate + bend), np.abs(grad) * error),
    }
    return {name: moved(right[name], *found[name]) for name in right}


def _gate_alone(call: Call) -> Tensors | None:
    if call.grad is None:
        return None
    x = widen(call.named["x"])
    return {"grad_x": widen(call.grad) * np.where(x == 0, 0.5, evaluate(call)["y"] / x)}


def _overflowing(
    exponent: Exponent, narrow: bool, call: Call, actual: Tensors, expect: Expect
) -> Prediction | None:
    """Nothing finite comes out where `exp(exponent)` overflows, or just before in a product."""
    power = exponent(call)
    if power is None or (narrow and call.dtype not in HALVES):
        return None
    limit = np.log(FORMATS[call.dtype if narrow else summing_dtype(call.dtype)].max)
    near, found = power + np.log1p(np.abs(power)) > limit - 1, dict(expect(call))
    for name in actual.keys() & found.keys():
        got = widen(actual[name])
        lost = near & ~np.isfinite(got)
        value = np.where(lost, got, np.where(power > limit + 1, np.nan, found[name].value))
        if lost.any() or name == "y" or "y" not in actual:
            found[name] = moved(found[name], value)
    return found


def _of_tanh(exponent: Callable[[Array], Array], call: Call) -> Array | None:
    x = widen(call.named["x"])
    if call.op.name == "tanh":
        return exponent(x)
    return exponent(gelu.tanh_argument(x)) if call.attrs["approximate"] == "tanh" else None


def _slope_overflows(call: Call, actual: Tensors, expect: Expect) -> Prediction | None:
    """The value is `x / inf`, which is right, but the quotient rule has `inf / inf`."""
    if "grad_x" not in actual:
        return None
    gradient = {"grad_x": actual["grad_x"]}
    return _overflowing(lambda one: -widen(one.named["x"]), False, call, gradient, expect)


def _from_a_sigmoid(y: Array, dtype: str) -> Array:
    """`2 s - 1` is a whole number of the steps that `s` takes."""
    return np.asarray(np.rint(y / FORMATS[dtype].u) * FORMATS[dtype].u)


def _from_a_power(y: Array, dtype: str) -> Array:
    """`(e - 1) / (e + 1)` for a number `e` of the type, which is `exp(2 x)` or `exp(-2 |x|)`."""
    options = []
    for side in (1, -1):
        power = round_to(1 + 2 * side * y / (1 - side * y), dtype)
        # In float64 that formula rounds as much as the kernel did, and may miss `e` by a step.
        for e in map(widen, (power, np.nextafter(power, 0), np.nextafter(power, np.inf))):
            options.append(side * (e - 1) / (e + 1))
    return reduce(lambda a, b: np.where(np.abs(b - y) < np.abs(a - y), b, a), options)


def _tanh_cancels(
    nearest: Callable[[Array, str], Array], call: Call, actual: Tensors, expect: Expect
) -> Prediction | None:
    if "y" not in actual:
        return None
    right, dtype = expect(call), summing_dtype(call.dtype)
    exact, slack = right["y"].value, 8 * FORMATS[dtype].u
    used = nearest(widen(actual["y"]), dtype)
    value = np.where(np.abs(used - exact) <= slack, used, nearest(exact, dtype))
    small = np.abs(exact) < 0.5
    bound = 4 * call.unit_roundoff * np.abs(value) + FORMATS[call.dtype].tiny * (value != 0)
    y = replace(
        right["y"],
        value=np.where(small, value, exact),
        bound=np.where(small, bound, right["y"].bound),
    )
    return right | {"y": y}


# As a quotient in `exp(2 a)`, and as `sinh(a) / cosh(a)`.
_EXPONENTS: tuple[Callable[[Array], Array], ...] = (lambda a: 2 * a, np.abs)
_QUOTIENTS = tuple(
    Theory(_EXP_OVERFLOWS, partial(_overflowing, partial(_of_tanh, exponent), narrow))
    for narrow in (False, True)
    for exponent in _EXPONENTS
)
BY_OP = {
    "gelu": (
        rewrite(_TANH_FORM, lambda call: call.with_attrs(approximate="tanh")),
        Theory(_SIGMOID_FORM, _by_sigmoid),
        formula(_GATE_CONSTANT, _gate_alone),
        *_QUOTIENTS,
    ),
    "silu": (formula(_GATE_CONSTANT, _gate_alone), Theory(_EXP_OVERFLOWS, _slope_overflows)),
    "tanh": (
        *_QUOTIENTS,
        *(Theory(NO_EXPM1, partial(_tanh_cancels, f)) for f in (_from_a_sigmoid, _from_a_power)),
    ),
    "hardsigmoid": (rewrite(_FIFTH, lambda call: call.with_attrs(slope=0.2)),),
}
