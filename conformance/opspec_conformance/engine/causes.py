"""Name the convention that a wrong result follows, when it follows a known one."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opspec.expected import Expected, is_gradient
from opspec.spec.call import Call
from opspec.spec.dtypes import FORMATS, HALVES, Array, round_to, widen
from opspec.spec.op import describe
from opspec.spec.rounding import magnitude
from opspec_conformance.cases.families import FAMILIES
from opspec_conformance.cases.views import lay_out
from opspec_conformance.causes import classifier, elementwise, normalisation, pad, windows
from opspec_conformance.causes.cause import Cause, Convention
from opspec_conformance.engine.judge import Results, expected_for, judge
from opspec_conformance.engine.outcome import Finding, Kind, Status

# What a convention raises when it does not apply: an absent input, a shape that does not fit.
_DOES_NOT_APPLY = (ValueError, LookupError, TypeError, ZeroDivisionError, AttributeError)


def name_cause(
    call: Call,
    actual: Results,
    expected: Mapping[str, Expected],
    faults: Sequence[Finding],
    accuracy: Sequence[str],
) -> Cause | None:
    """The first known convention under which every wrong tensor would be right."""
    # A wrong forward pass explains wrong gradients, so it is judged alone.
    faults = [fault for fault in faults if not is_gradient(fault.tensor)] or faults
    if any(fault.kind in (Kind.MISSING, Kind.EXTRA, Kind.DTYPE) for fault in faults):
        return None
    if any(expected[fault.tensor].dtype not in FORMATS for fault in faults):
        return None
    wrong = {fault.tensor: np.asarray(actual[fault.tensor]) for fault in faults}
    with np.errstate(all="ignore"):
        if cause := _non_finite(call, faults, expected, wrong):
            return cause
        for name, convention in _conventions(call):
            try:
                if _fits(convention(call, wrong), expected, wrong, accuracy):
                    return name
            except _DOES_NOT_APPLY:
                continue
        if any(fault.kind is Kind.SHAPE for fault in faults):
            return None
        return _scaled(expected, wrong) or _less_precise(call, wrong, accuracy)


def _fits(
    other: Any, expected: Mapping[str, Expected], wrong: dict[str, Array], accuracy: Any
) -> bool:
    if isinstance(other, Call):
        attrs = other.op.check(*map(describe, other.inputs), **other.public_attrs)
        other = replace(other, attrs=attrs)
        if other.grad is not None and other.grad.shape != other.results["y"].shape:
            other = replace(other, grad=None)
        alternative = expected_for(other, wrong, accuracy)
    elif isinstance(other, dict):
        predicted = {name: round_to(other[name], expected[name].dtype) for name in wrong}
        if all(finding.ok for finding in judge({n: expected[n] for n in wrong}, predicted)):
            return False  # it agrees with the spec here, and could only fit by its wider bound
        alternative = {name: _like(expected[name], value) for name, value in other.items()}
    else:
        return bool(other)
    return _explains(alternative, wrong)


def _explains(alternative: Mapping[str, Expected], wrong: Mapping[str, Array]) -> bool:
    return all(finding.status is Status.PASS for finding in judge(alternative, wrong))


def _like(expected: Expected, value: Array) -> Expected:
    """Other values, with the bound of the right ones and their own rounding."""
    rounding = 4 * FORMATS[expected.dtype].u * np.nan_to_num(np.abs(value), posinf=0)
    return replace(expected, value=np.asarray(value), bound=expected.bound + rounding)


def _conventions(call: Call) -> Iterator[tuple[Cause, Convention]]:
    if call.views:
        yield (
            Cause("strides-ignored", "strides are ignored: a view is read as if it were dense"),
            _read_densely,
        )
        yield (
            Cause("offset-ignored", "a view's offset into its storage is ignored"),
            lambda p, _: _read_densely(p, _, True),
        )
    for module in (classifier, elementwise, normalisation, pad, windows):
        yield from module.BY_OP.get(call.op.name, {}).items()
    if call.op.name in FAMILIES:
        yield from FAMILIES[call.op.name].conventions.items()
    for name, parameter in call.op.signature.parameters.items():
        value, word = call.attrs.get(name), name.replace("_", "-")
        if name in call.op.optional:
            yield Cause(f"{word}-ignored", f"{name} is ignored"), _changed({name: None})
        elif name in call.attrs and parameter.default is not inspect.Parameter.empty:
            yield (
                Cause(f"{word}-ignored", f"{name} is ignored"),
                _changed(**{name: parameter.default}),
            )
        if isinstance(value, tuple) and name in ("kernel", "stride", "dilation", "padding"):
            yield (
                Cause(f"{word}-swapped", f"the height and width of {name} are swapped"),
                _changed(**{name: value[::-1]}),
            )
            yield (
                Cause(f"{word}-square", f"the height of {name} serves for both axes"),
                _changed(**{name: value[:1] * 2}),
            )


def _changed(tensors: dict[str, Any] | None = None, /, **attrs: Any) -> Convention:
    return lambda call, _: call.with_tensors(**tensors or {}).with_attrs(**attrs)


def _read_densely(call: Call, actual: Any, from_start: bool = False) -> Call:
    tensors = {}
    for name, kind in call.views.items():
        view = lay_out(call.tensors[name], kind)
        if isinstance(view.base, np.ndarray):
            memory = view.base.ravel("K")
            start = 0 if from_start else (view.ctypes.data - memory.ctypes.data) // view.itemsize
            tensors[name] = memory[start : start + view.size].reshape(view.shape)
    return call.with_tensors(**tensors)


def _non_finite(
    call: Call, faults: Sequence[Finding], expected: Mapping[str, Expected], wrong: Any
) -> Cause | None:
    if any(fault.kind is Kind.SHAPE for fault in faults):
        return None
    masks = {name: expected[name].share_of_bound(array) > 1 for name, array in wrong.items()}
    right = np.concatenate([expected[name].value[mask] for name, mask in masks.items()])
    got = np.concatenate([widen(wrong[name])[mask] for name, mask in masks.items()])
    inputs = np.concatenate([np.ravel(widen(array)) for array in call.tensors.values()])
    if np.isnan(right).all() and np.isnan(inputs).any():
        return Cause("nan-dropped", "NaN is dropped: it must propagate")
    near_overflow = np.abs(inputs).max() > FORMATS[call.dtype].max / 8
    if np.isfinite(inputs).all() and near_overflow and not np.isfinite(got).any():
        return Cause("early-overflow", "an intermediate value overflows, though the result fits")
    return None


def _scaled(expected: Mapping[str, Expected], wrong: Mapping[str, Array]) -> Cause | None:
    name = next(iter(wrong))
    right, got = expected[name].value, widen(wrong[name])
    if np.count_nonzero(right) < 3 or not np.isfinite(right).all():
        return None
    factor = float(np.sum(right * got) / np.sum(right * right))
    bound = expected[name].bound * max(abs(factor), 1)
    fits = _explains(
        {name: _like(replace(expected[name], bound=bound), right * factor)}, {name: wrong[name]}
    )
    if factor == 0 and not got.any():
        return Cause("all-zeros", f"{name} is all zeros")
    beyond_rounding = abs(factor - 1) > max(1e-3, 4 * FORMATS[expected[name].dtype].u)
    return (
        Cause("constant-factor", f"{name} is off by a constant factor")
        if fits and beyond_rounding
        else None
    )


def _less_precise(call: Call, wrong: Mapping[str, Array], accuracy: Any) -> Cause | None:
    if call.dtype == "float32" and _explains(expected_for(call, wrong, ("tf32",)), wrong):
        # Only an error far above float32's own is evidence of ten-bit operands.
        if any(f.share > 20 for f in judge(expected_for(call, wrong, accuracy), wrong)):
            return Cause(
                "tf32",
                'the error is the size of TF32\'s: turn it off, or declare accuracy = ("tf32",)',
            )
        return None
    if call.dtype in HALVES:
        summed = _explains(expected_for(call, wrong, (*accuracy, "narrow-sums")), wrong)
        text = f"the error is the size of sums held in {call.dtype}"
        return Cause("narrow-sums", text) if summed else None
    if call.dtype == "float64":
        floats = {k: v for k, v in call.tensors.items() if v.dtype == np.float64}
        narrow = call.with_tensors(**{k: round_to(v, "float32") for k, v in floats.items()})
        loose = {
            name: replace(
                item, dtype="float64", bound=item.bound + 2.0**-21 * magnitude(item.value)
            )
            for name, item in expected_for(narrow, wrong, accuracy).items()
        }
        if _explains(loose, wrong):
            text = "the error is the size of float32's: a value or an attribute passes through it"
            return Cause("through-float32", text)
    return None
