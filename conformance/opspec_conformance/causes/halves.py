"""Shortcuts of half-precision kernels, whose errors are so small that only their pattern tells.

Each has two theories. One answers only where a call proves it alone. The other gathers the
remaining cases into the same group.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from opspec.expected import Expected
from opspec.ops.softmax import shifted
from opspec.spec.call import Call
from opspec.spec.dtypes import FORMATS, HALVES, Array, round_to, ulp, widen
from opspec.spec.op import Op
from opspec.spec.rounding import ROUNDS_ONCE, magnitude
from opspec.spec.whole import one_factor_fits
from opspec_conformance.causes.cause import Cause
from opspec_conformance.causes.theory import (
    Expect,
    Prediction,
    Stage,
    Tensors,
    Theory,
    evaluate,
    moved,
)
from opspec_conformance.engine.judge import expected_for

_TRUNCATED = Cause("truncated-store", "results are rounded toward zero, not to the nearest value")
_COARSE_EXP = Cause("coarse-exp", "exp is a straight line between powers of two, up to 6% off")
_TELLING_VALUES = 24
# The integer trick's line passes through the powers of two, or is moved to lessen its error.
_LINE_SHIFTS = (0.0, 0.0437, 0.0579)
# The trick works on a float32 near 2^30, which keeps 16 bits of the result.
_TRICK_ERROR = 2.0**-14

Exp = Callable[[Array], Array]


def theories(op: Op) -> Iterator[Theory]:
    for proven in (True, False):
        yield Theory(_TRUNCATED, partial(_truncated, proven), Stage.RESULTS, proven=proven)
        if op.name in _WITH_EXP:
            yield Theory(_COARSE_EXP, partial(_coarse, proven), proven=proven)


def _truncated(prove: bool, call: Call, actual: Tensors, expect: Expect) -> Prediction | None:
    if call.dtype not in HALVES:
        return None
    exact, found = evaluate(call), {}
    names = [
        name
        for name, got in actual.items()
        if name in exact and got.shape == exact[name].shape and got.dtype.name in HALVES
        if _mostly_cut(widen(got), exact[name], call.dtype, prove)
    ]
    if not names:
        return None
    for name, once in expected_for(call, None, (ROUNDS_ONCE,)).items():
        if name in actual and once.dtype in HALVES and actual[name].shape == once.value.shape:
            fits = _is_cut_from(once, exact[name], actual[name])
            if fits.all() or name in names:
                value = np.where(fits, widen(actual[name]), _cut(exact[name], once.dtype))
                found[name] = Expected(value, np.zeros(value.shape), once.dtype)
    return expect(call) | found


def _cut(value: Array, dtype: str) -> Array:
    step, largest = ulp(np.asarray(value, np.float64), dtype), FORMATS[dtype].max
    return np.where(
        np.isinf(value), value, np.clip(np.trunc(value / step) * step, -largest, largest)
    )


def _mostly_cut(got: Array, value: Array, dtype: str, prove: bool) -> bool:
    """Whether the values that should have been rounded away from zero were not."""
    cut = _cut(value, dtype)
    telling = np.isfinite(value) & (cut != widen(round_to(value, dtype)))
    agrees = telling & (got == cut)
    if not prove:
        return bool(agrees.any())
    if agrees.sum() < 0.9 * telling.sum() or len(np.unique(np.abs(got[agrees]))) < _TELLING_VALUES:
        return False
    same = (got == cut) & (got != 0) & np.isfinite(got)
    return not one_factor_fits(got[same], value[same], dtype)


def _is_cut_from(once: Expected, exact: Array, actual: Array) -> Array:
    """Where `actual` is the truncation of something that float32 may have computed."""
    got, step = widen(actual), ulp(once.value, once.dtype)
    slack = np.maximum(once.bound - step / 2, 2 * FORMATS["float32"].u * magnitude(exact))
    low, high = (_cut(exact + sign * slack, once.dtype) for sign in (-1, 1))
    free = ~np.isfinite(exact + once.bound) & (once.share_of_bound(actual) <= 1)
    return np.asarray(free | ((low <= got) & (got <= high)))


def _coarse(prove: bool, call: Call, actual: Tensors, expect: Expect) -> Prediction | None:
    right, found = expect(call), {}
    guesses = [
        guess
        for shift in _LINE_SHIFTS
        for guess in _WITH_EXP[call.op.name](call, partial(_line, shift))
    ]
    for name in guesses[0].keys() & actual.keys() & right.keys():
        item, got = right[name], widen(actual[name])
        if got.shape != item.value.shape:
            return None
        known = np.isfinite(got + item.value + item.bound) & (item.bound > 0)
        *misses, spec_miss = (
            np.nansum(np.square((got - value) / item.bound), where=known)
            for value in (*(guess[name] for guess in guesses), item.value)
        )
        enough = len(np.unique(got[known & (got != item.value)])) >= _TELLING_VALUES
        if (enough and min(misses) < spec_miss / 9) if prove else min(misses) < spec_miss:
            value = guesses[int(np.argmin(misses))][name]
            found[name] = moved(item, value, _TRICK_ERROR * magnitude(value))
    return right | found if found else None


def _line(shift: float, x: Array) -> Array:
    power = np.clip(x / np.log(2) - shift, -1000, 1000)
    return np.asarray((1 + power % 1) * np.exp2(np.floor(power)))


def _incoming(call: Call) -> Array:
    return np.zeros(()) if call.grad is None else np.asarray(widen(call.grad))


def _softmax(call: Call, exp: Exp) -> Iterator[Tensors]:
    axis, grad = call.attrs["axis"], _incoming(call)
    terms = exp(shifted(widen(call.inputs[0]), axis))
    y = terms / terms.sum(axis, keepdims=True)
    yield {"y": y, "grad_x": y * (grad - (grad * y).sum(axis, keepdims=True))}


def _cross_entropy(call: Call, exp: Exp) -> Iterator[Tensors]:
    logits, labels = map(widen, call.inputs)
    centred, hot = shifted(logits, 1), np.arange(logits.shape[1]) == labels[:, None]
    total = exp(centred).sum(1, keepdims=True)
    yield {
        "y": np.asarray((np.log(total)[:, 0] - centred[hot]).sum() / len(labels)),
        "grad_logits": (exp(centred) / total - hot) * (_incoming(call) / len(labels)),
    }


def _sigmoid(call: Call, exp: Exp) -> Iterator[Tensors]:
    x = widen(call.inputs[0])
    small = exp(-np.abs(x))
    for y in (1 / (1 + exp(-x)), np.where(x < 0, small, 1) / (1 + small)):
        yield {"y": y, "grad_x": _incoming(call) * y * (1 - y)}


def _silu(call: Call, exp: Exp) -> Iterator[Tensors]:
    x = widen(call.inputs[0])
    for gate in _sigmoid(call, exp):
        yield {"y": x * gate["y"], "grad_x": _incoming(call) * gate["y"] + x * gate["grad_x"]}


def _elu(call: Call, exp: Exp) -> Iterator[Tensors]:
    x, alpha = widen(call.inputs[0]), call.attrs["alpha"]
    slope = np.where(x > 0, 1, alpha * exp(x))
    yield {"y": np.where(x > 0, x, slope - alpha), "grad_x": _incoming(call) * slope}


_WITH_EXP: dict[str, Callable[[Call, Exp], Iterator[Tensors]]] = {
    "softmax": _softmax,
    "cross_entropy": _cross_entropy,
    "sigmoid": _sigmoid,
    "elu": _elu,
    "silu": _silu,
}
