"""Other ways to compute linear, the softmaxes and cross_entropy."""

from dataclasses import replace
from functools import partial

import numpy as np

from opspec.expected import gradient_name
from opspec.ops.softmax import shifted
from opspec.spec.call import Call
from opspec.spec.dtypes import FORMATS, Array, round_to, summing_dtype, widen
from opspec_conformance.causes.cause import Cause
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
from opspec_conformance.causes.windows import FROM_ZERO

_TRANSPOSED = Cause("weight-transposed", "the weight is read as (in, out)", convention=True)
_CLIPPED = Cause("softmax-clipped", "x - max is clipped at -64", convention=True)
_UNSHIFTED = Cause(
    "softmax-unshifted",
    "the row's maximum is not taken off first, so large logits overflow or cancel",
)
_LOG_OF_SOFTMAX = Cause("log-of-softmax", "it is the logarithm of a probability that underflows")
# Up to this length a row is one block of a kernel. `exp` of up to this size fits float32.
_ONE_BLOCK, _EXP_FITS = 64, 80


def _clipped(call: Call, actual: Tensors, expect: Expect) -> Prediction | None:
    name = call.op.inputs[0]
    x = shifted(widen(call.named[name]), call.attrs.get("axis", 1))
    if not (x < -64).any():
        return None
    x = np.maximum(x, -64)
    # The call in its own dtype gives the bounds, and the unrounded one the values.
    near = expect(call.with_tensors(**{name: round_to(x, call.dtype)}))
    return {k: replace(near[k], value=v) for k, v in evaluate(call, **{name: x}).items()}


def _exp_overflows(call: Call, from_zero: bool = False) -> Tensors:
    """The definition as it is written, in the type that the backend computes in."""
    name, axis, wide = call.op.inputs[0], call.attrs.get("axis", 1), summing_dtype(call.dtype)
    x, grad = widen(call.named[name]), widen(call.grad)
    if from_zero:
        x = x - x.max(axis, keepdims=True, initial=0)
    terms = widen(round_to(np.exp(x), wide))
    total = widen(round_to(terms.sum(axis, keepdims=True), wide))
    y = terms / total
    if call.op.name == "softmax":
        slope = {} if grad is None else {"grad_x": y * (grad - (grad * y).sum(axis, keepdims=True))}
        return {"y": y} | slope
    if call.op.name == "log_softmax":
        slope = {} if grad is None else {"grad_x": grad - y * grad.sum(axis, keepdims=True)}
        return {"y": x - np.log(total)} | slope
    hot = np.arange(x.shape[1]) == call.tensors["labels"][:, None]
    slope = {} if grad is None else {gradient_name(name): (y - hot) * grad / len(x)}
    return {"y": np.mean(np.log(total[:, 0]) - x[hot])} | slope


def _rules_out_a_partial_maximum(call: Call) -> bool:
    """The maximum of a part of a long row overflows as no maximum does, unless the row is level."""
    x, axis = widen(call.inputs[0]), call.attrs.get("axis", 1)
    if x.shape[axis] <= _ONE_BLOCK:
        return True
    top = x.max(axis)
    with np.errstate(invalid="ignore"):
        return bool(((top - x.min(axis) < _EXP_FITS) & (np.abs(top) > _EXP_FITS)).any())


def _log_total_at_full_size(call: Call, actual: Tensors, expect: Expect) -> Prediction:
    """`x - logsumexp(x)`, whose second term is rounded at the size of the logits."""
    x, wide, right = widen(call.inputs[0]), summing_dtype(call.dtype), expect(call)
    axis = call.attrs["axis"]
    log_total = np.log(np.exp(shifted(x, axis)).sum(axis, keepdims=True))
    y = x - widen(round_to(log_total + x.max(axis, keepdims=True), wide))
    return right | {"y": moved(right["y"], y, 8 * FORMATS[wide].u)}


def _maximum_added_back(call: Call, actual: Tensors, expect: Expect) -> Prediction:
    """`logsumexp(x) - x[label]`, whose first term is rounded at the size of the logits."""
    x, wide, right = widen(call.inputs[0]), summing_dtype(call.dtype), expect(call)
    log_total = np.log(np.exp(shifted(x, 1)).sum(1))
    losses: Array = widen(round_to(log_total + x.max(1), wide)) - x[range(len(x)), call.inputs[1]]
    return right | {"y": moved(right["y"], losses.mean(), 8 * FORMATS[wide].u)}


def _log_of_softmax(narrow: bool, call: Call, actual: Tensors, expect: Expect) -> Prediction:
    """A subnormal probability has lost digits, and a smaller one is 0."""
    right, dtype = expect(call), call.dtype if narrow else summing_dtype(call.dtype)
    y = right["y"]
    probability, step = np.exp(y.value), 2 * FORMATS[dtype].tiny * FORMATS[dtype].u
    small = probability < FORMATS[dtype].tiny
    value = np.where(small, np.log(widen(round_to(probability, dtype))), y.value)
    if "y" in actual:
        near = np.abs(np.exp(widen(actual["y"])) - probability) <= 2 * step + probability * y.bound
        value = np.where(small & near, widen(actual["y"]), value)
    return right | {"y": moved(y, value)}


_EXPONENTIAL = (
    Theory(_CLIPPED, _clipped),
    replace(formula(_UNSHIFTED, _exp_overflows), tells=_rules_out_a_partial_maximum),
    formula(FROM_ZERO, partial(_exp_overflows, from_zero=True)),
)
BY_OP = {
    "linear": (
        rewrite(_TRANSPOSED, lambda call: call.with_tensors(weight=call.named["weight"].T)),
    ),
    "softmax": _EXPONENTIAL,
    "log_softmax": (
        *_EXPONENTIAL,
        Theory(_UNSHIFTED, _log_total_at_full_size),
        *(Theory(_LOG_OF_SOFTMAX, partial(_log_of_softmax, narrow)) for narrow in (False, True)),
    ),
    "cross_entropy": (*_EXPONENTIAL, Theory(_UNSHIFTED, _maximum_added_back)),
}
