"""A theory says what a backend with one cause would return. A cause may have several."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np

from opspec.expected import Expected, gradient_name
from opspec.spec.call import Call
from opspec.spec.dtypes import FORMATS, Array, widen
from opspec.spec.op import describe
from opspec.spec.rounding import magnitude
from opspec_conformance.causes.cause import Cause

Tensors = Mapping[str, Array]
Prediction = dict[str, Expected]
# What a call should give: by the spec, or under the other causes that are accepted.
Expect = Callable[[Call], Prediction]
# From a call and the backend's results. None where the cause cannot apply.
Model = Callable[[Call, Tensors, Expect], Prediction | None]


class Stage(IntEnum):
    """Where a cause acts. When several act on one call, a later stage wraps an earlier one."""

    ARITHMETIC = 0
    INPUTS = 1
    RESULTS = 2


@dataclass(frozen=True, eq=False)
class Theory:
    cause: Cause
    model: Model
    stage: Stage = Stage.ARITHMETIC
    # Whether the model pins the results down, so that nothing else can hide behind the cause.
    sharp: bool = True
    # Whether the cause only says what is seen. One that explains it is named in preference.
    describes: bool = False
    # Whether the model has tested its own evidence before it answers, so that a fit is no luck.
    proven: bool = False
    # Whether a fit on this call is evidence. It is none where quite other faults give the same.
    tells: Callable[[Call], bool] = lambda call: True


def rewrite(cause: Cause, change: Callable[[Call], Call | None]) -> Theory:
    """The backend answers another call, and answers it right."""

    def model(call: Call, actual: Tensors, expect: Expect) -> Prediction | None:
        other = change(call)
        if other is None:
            return None
        attrs = other.op.check(*map(describe, other.inputs), **other.public_attrs)
        other = replace(other, attrs=attrs)
        if _same(call, other):
            return None
        if other.grad is not None and other.grad.shape != other.results["y"].shape:
            other = replace(other, grad=None)
        return expect(other)

    return Theory(cause, model, Stage.INPUTS)


def _same(call: Call, other: Call) -> bool:
    ours, theirs = call.tensors, other.tensors
    same_tensors = ours.keys() == theirs.keys() and all(ours[k] is theirs[k] for k in ours)
    return same_tensors and repr(call.attrs) == repr(other.attrs)


def formula(cause: Cause, values: Callable[[Call], Tensors | None]) -> Theory:
    """The backend computes these values, as accurately as the spec asks for its own."""

    def model(call: Call, actual: Tensors, expect: Expect) -> Prediction | None:
        found = values(call)
        return None if found is None else with_values(expect(call), found)

    return Theory(cause, model)


def with_values(right: Prediction, values: Tensors) -> Prediction:
    return right | {name: moved(right[name], values[name]) for name in values if name in right}


def moved(expected: Expected, value: Array, error: Any = 0.0) -> Expected:
    """Other values, with the bound of the right ones, `error` and their own rounding."""
    number, value = FORMATS[expected.dtype], np.asarray(value, np.float64)
    size = magnitude(value)
    own = 3 * number.u * size + number.tiny * ((size > 0) & (size < number.tiny))
    bound = expected.bound + np.where(value == expected.value, 0.0, own) + error
    return replace(
        expected, value=value, bound=np.where(np.isfinite(value) | np.isinf(bound), bound, 0)
    )


def evaluate(call: Call, **tensors: Array) -> dict[str, Array]:
    """The reference's values with no bounds. `tensors` replace the call's own, unrounded."""
    op, named = call.op, call.tensors | tensors
    arrays = [widen(named.get(name)) for name in op.inputs]
    found = op.name_outputs(op.forward(*arrays, **call.attrs))
    if call.grad is not None:
        gradients = op.backward(widen(named["grad"]), *arrays, **call.attrs)
        found |= zip(map(gradient_name, op.differentiable), gradients, strict=True)
    return {name: np.asarray(value) for name, value in found.items() if value is not None}
