"""Causes that any op can have, and that show in the values alone."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from opspec.expected import Expected
from opspec.spec.call import Call
from opspec.spec.dtypes import FORMATS, Array, name_of, widen
from opspec.spec.op import Op
from opspec.spec.rounding import finite
from opspec_conformance.causes.cause import Cause
from opspec_conformance.causes.theory import Expect, Prediction, Stage, Tensors, Theory, moved

NAN_DROPPED = Cause("nan-dropped", "NaN is dropped: it must propagate", convention=True)
_OVERFLOW = Cause("early-overflow", "an intermediate value overflows, though the result fits")
_ZEROS = Cause("all-zeros", "a result is all zeros")
_FACTOR = Cause("constant-factor", "a result is off by a constant factor")
_TELLING_ZEROS = 3
_TELLING_VALUES = 4  # any one value is off by some factor, so others must confirm it
_SURE = 4  # times its bound, from which a value can show a factor


def theories(op: Op) -> Iterator[Theory]:
    yield Theory(NAN_DROPPED, _nan_dropped, Stage.RESULTS, proven=True)
    yield Theory(_OVERFLOW, _overflows, Stage.RESULTS, sharp=False, describes=True, proven=True)
    for fewest in (_TELLING_ZEROS, 1):
        zeros = partial(_zeros, fewest)
        yield Theory(_ZEROS, zeros, Stage.RESULTS, sharp=False, describes=True, proven=fewest > 1)
    yield Theory(_FACTOR, _scaled, Stage.RESULTS, sharp=False, describes=True)


def nearest_for_nan(right: Expected, other: Expected, got: Array) -> Expected:
    """`right`, but `other` in each place where that explains a number in place of NaN."""
    taken = np.isnan(right.value) & (other.share_of_bound(got) <= 1) & np.isfinite(other.bound)
    value, bound = (
        np.where(taken, other.value, right.value),
        np.where(taken, other.bound, right.bound),
    )
    return replace(right, value=value, bound=bound)


def _nan_dropped(call: Call, actual: Tensors, expect: Expect) -> Prediction | None:
    """Where NaN is due, the result is 0, or it is as if each NaN were 0 or an infinity."""
    holders = {name: x for name, x in _floating(call).items() if np.isnan(x).any()}
    if not holders:
        return None
    found = dict(expect(call))
    names = _comparable(found, actual)
    for stand_in in (0.0, -np.inf, np.inf):
        filled = {k: np.where(np.isnan(x), x.dtype.type(stand_in), x) for k, x in holders.items()}
        other = expect(call.with_tensors(**filled))
        found |= {name: nearest_for_nan(found[name], other[name], actual[name]) for name in names}
    for name in names:
        zeros = np.zeros_like(found[name].value)
        zero = replace(found[name], value=zeros, bound=zeros)
        found[name] = nearest_for_nan(found[name], zero, actual[name])
    return found


def _overflows(call: Call, actual: Tensors, expect: Expect) -> Prediction | None:
    inputs = [widen(x) for x in _floating(call).values()]
    largest = max(np.abs(finite(x)).max(initial=0) for x in inputs)
    if largest < FORMATS[call.dtype].max / 8 or not all(np.isfinite(x).all() for x in inputs):
        return None
    found = dict(expect(call))
    for name in _comparable(found, actual):
        got = widen(actual[name])
        found[name] = moved(found[name], np.where(np.isfinite(got), found[name].value, got))
    return found


def _zeros(fewest: int, call: Call, actual: Tensors, expect: Expect) -> Prediction | None:
    found = dict(expect(call))
    for name, right in _wrong(found, actual).items():
        if np.count_nonzero(right.value) >= fewest:
            zeros = np.zeros_like(right.value)
            found[name] = replace(right, value=zeros, bound=zeros)
    return found


def _scaled(call: Call, actual: Tensors, expect: Expect) -> Prediction | None:
    found = dict(expect(call))
    for name, right in _wrong(found, actual).items():
        got = widen(actual[name])
        known = np.isfinite(right.value) & np.isfinite(got) & np.isfinite(right.bound)
        sureness = np.where(known, np.abs(right.value) / (right.bound + 1e-300), 0.0)
        if np.unique(np.abs(right.value[sureness > _SURE])).size < _TELLING_VALUES:
            continue
        # From the wrong element that its bound pins down best, so that right ones can refute it.
        sureness = np.where(right.share_of_bound(actual[name]) > 1, sureness, 0.0)
        best = np.unravel_index(sureness.argmax(), sureness.shape)
        if not sureness[best] > _SURE or got[best] == 0:
            continue
        factor, u = got[best] / right.value[best], FORMATS[right.dtype].u
        doubt = 1 / sureness[best] + u
        if abs(factor - 1) > 4 * doubt:
            value, wider = right.value * factor, right.bound * max(abs(factor), 1)
            found[name] = moved(replace(right, bound=wider), value, doubt * np.abs(finite(value)))
    return found


def _floating(call: Call) -> dict[str, Array]:
    return {name: x for name, x in call.tensors.items() if name_of(x.dtype) in FORMATS}


def _comparable(right: Prediction, actual: Tensors) -> list[str]:
    return [
        name
        for name, array in actual.items()
        if name in right and right[name].value.shape == array.shape and right[name].dtype in FORMATS
    ]


def _wrong(right: Prediction, actual: Tensors) -> Prediction:
    names = _comparable(right, actual)
    return {k: right[k] for k in names if (right[k].share_of_bound(actual[k]) > 1).any()}
