"""Other ways to compute the activations."""

from dataclasses import replace
from functools import partial

import numpy as np

from opspec.spec.call import Call
from opspec.spec.dtypes import FORMATS, HALVES, round_to, summing_dtype, widen
from opspec.spec.rounding import Precision, magnitude
from opspec_conformance.causes.cause import Cause
from opspec_conformance.causes.theory import Expect, Prediction, Tensors, Theory, moved

_KINK = Cause("kink-slope", "on a kink it takes the other side's slope, or the mean", True)
NO_EXPM1 = Cause("no-expm1", "exp(x) - 1 loses the digits of a small x: use expm1")
_ERF_CANCELS = Cause("erf-cancels", "erf is 1 - erfc(x) in float32, which loses a small x's digits")
# The usual polynomial for erfc is off by up to 1.5e-7, and five roundings near 1 add to that.
_ERFC_ERROR = 1.5e-7 + 5 * FORMATS["float32"].u


def _kink_slopes(
    kinks: dict[float, tuple[float, float]], call: Call, actual: Tensors, expect: Expect
) -> Prediction | None:
    """`kinks` has the slopes to the left and right of each. One slope serves all of a kink."""
    if "grad_x" not in actual:
        return None
    right, x, grad = expect(call), widen(call.named["x"]), widen(call.grad)
    found = right["grad_x"]
    for kink, (left, other) in kinks.items():
        slopes = (left, other, (left + other) / 2)
        tried = [found, *(moved(found, np.where(x == kink, grad * s, found.value)) for s in slopes)]
        found = min(tried, key=lambda one: (one.share_of_bound(actual["grad_x"]) > 1).sum())
    return right | {"grad_x": found}


def _without_expm1(narrow: bool, call: Call, actual: Tensors, expect: Expect) -> Prediction | None:
    """`y / alpha + 1` is then a number of the working type, and as near `exp(x)` as exp may be."""
    dtype = call.dtype if narrow else summing_dtype(call.dtype)
    if "y" not in actual or (narrow and call.dtype not in HALVES):
        return None
    right, x, alpha = expect(call), widen(call.named["x"]), call.attrs["alpha"]
    exact = np.exp(np.minimum(x, 0))
    used = widen(round_to(widen(actual["y"]) / alpha + 1, dtype))
    near = np.abs(used - exact) <= Precision(dtype).exp_error * exact + 2 * FORMATS[dtype].u
    value = np.where(x > 0, x, alpha * (np.where(near, used, widen(round_to(exact, dtype))) - 1))
    bound = np.where(x > 0, 0.0, 4 * call.unit_roundoff * magnitude(value))
    bound = bound + FORMATS[call.dtype].tiny * (magnitude(value) < FORMATS[call.dtype].tiny)
    return right | {"y": replace(right["y"], value=value, bound=bound)}


def _erf_from_erfc(call: Call, actual: Tensors, expect: Expect) -> Prediction | None:
    """Every result is then 1 less a float32, so a small one is a multiple of its unit."""
    if "y" not in actual or call.dtype == "float64":
        return None
    right, unit, got = expect(call), FORMATS["float32"].u, widen(actual["y"])
    y = right["y"]
    possible = (np.rint(got / unit) * unit == got) & (
        np.abs(got - y.value) <= y.bound + _ERFC_ERROR
    )
    return right | {"y": replace(y, value=np.where(possible, got, y.value))}


BY_OP = {
    "erf": (Theory(_ERF_CANCELS, _erf_from_erfc),),
    "hswish": (Theory(_KINK, partial(_kink_slopes, {-3: (0, -0.5), 3: (1.5, 1)}), proven=True),),
    "relu": (Theory(_KINK, partial(_kink_slopes, {0: (0, 1)}), proven=True),),
    "elu": tuple(Theory(NO_EXPM1, partial(_without_expm1, narrow)) for narrow in (False, True)),
}
