"""Other ways to compute layer_norm, rms_norm and group_norm."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opspec.ops._sample_norm import Grouping, SampleNorm
from opspec.spec.call import Call
from opspec.spec.dtypes import FORMATS, HALVES, Array, name_of, round_to, summing_dtype, widen
from opspec.spec.layout import channel_axis
from opspec_conformance.causes import normalisation
from opspec_conformance.causes.cause import Cause
from opspec_conformance.causes.narrow_sums import NARROW, Adder, narrow_sums
from opspec_conformance.causes.normalisation import eps_outside, eps_taken_as, unbiased_root
from opspec_conformance.causes.theory import (
    Expect,
    Prediction,
    Stage,
    Tensors,
    Theory,
    formula,
    with_values,
)

_CENTRED = Cause("mean-subtracted", "the mean is subtracted, as in layer norm")
_UNCENTRED = Cause("mean-kept", "the mean is not subtracted, as in RMS norm")
_PLUS_ONE = Cause("weight-plus-one", "the scale is 1 + weight, as in Gemma", convention=True)
_INTERLEAVED = Cause("groups-interleaved", "a group takes every n-th channel, not adjacent ones")
_EPS_FLOOR = Cause("eps-as-floor", "eps is the least variance, and is not added to it")
_SQUARES = Cause("squares-overflow", "the squares are taken in float16, where they overflow")
_FROM_OUTPUT = Cause(
    "normalised-from-output",
    "the backward pass undoes weight and bias on the rounded result, and loses small values",
)
_MOST_THREADS = 256
_COLUMNS = 64  # enough to tell the number of threads by


def _grouping(call: Call) -> Grouping:
    assert isinstance(call.op, SampleNorm)
    return call.op.grouping(call.named["x"].shape, **call.attrs)


def _rows(array: Array, grouping: Grouping, axes: tuple[int, ...]) -> Array:
    """A row for each sum over `axes`."""
    split = np.moveaxis(widen(array).reshape(grouping.shape), axes, range(-len(axes), 0))
    return np.reshape(split, (-1, math.prod(split.shape[-len(axes) :])))


def _simulate(
    call: Call,
    *,
    total: Callable[[Array], Array] = lambda terms: terms.sum(1, keepdims=True),
    variance: Array | None = None,
    root: Callable[[Array, float, int], Array] = lambda var, eps, count: np.sqrt(var + eps),
    pull: Callable[[Array, Array, int], Any] = lambda std, var, count: 1.0,
    centres: bool | None = None,
    detached: bool = False,
    added: float = 0.0,
    square: Callable[[Array], Array] = np.square,
    from_output: bool = False,
) -> dict[str, Array]:
    """The op in float64 with some steps done another way, as `normalisation.simulate` has them."""
    grouping, x = _grouping(call), call.named["x"]
    centres = call.op.name != "rms_norm" if centres is None else centres
    kept = [1 if axis in grouping.within else n for axis, n in enumerate(grouping.shape)]
    count = x.size // math.prod(kept)

    def mean(terms: Array) -> Array:
        return total(_rows(terms, grouping, grouping.within)).reshape(kept) / count

    weight, bias = grouping.parameters(*map(widen, call.inputs[1:]))
    scale, centred = 1.0 if weight is None else weight + added, widen(x).reshape(grouping.shape)
    centred = centred - mean(centred) if centres else centred
    var = mean(square(centred)) if variance is None else variance.reshape(kept)
    std = root(var, call.attrs["eps"], count)
    unit = centred / std
    found = {"y": (unit * scale + (0.0 if bias is None else bias)).reshape(x.shape)}
    if call.grad is not None:
        grad = widen(call.grad).reshape(grouping.shape)
        dz = grad * scale
        if from_output:  # a weight of 0 leaves nothing to recover
            stored = widen(round_to(found["y"], call.dtype)).reshape(grouping.shape)
            unit = (stored - (0.0 if bias is None else bias)) / np.where(scale == 0, 1.0, scale)
        if not detached:
            dz = dz - centres * mean(dz) - unit * mean(dz * unit) * pull(std, var, count)
        found["grad_x"] = (dz / std).reshape(x.shape)
        for name, terms in (("weight", grad * unit), ("bias", grad)):
            if name in call.named:
                sums = total(_rows(terms, grouping, grouping.across))
                found[f"grad_{name}"] = sums.reshape(call.named[name].shape)
    return found


def _one_pass(call: Call, actual: Tensors, expect: Expect) -> Prediction | None:
    rows = partial(_rows, grouping=_grouping(call), axes=_grouping(call).within)
    return normalisation.one_pass(call, actual, expect, rows, _simulate)


def _floored(var: Array, eps: float, count: int) -> Array:
    return np.asarray(np.sqrt(np.maximum(var, eps)))


def _squares_fit(call: Call) -> bool:
    """Once a square overflows, so does its sum, whatever type that is held in."""
    grouping = _grouping(call)
    rows = _rows(call.named["x"], grouping, grouping.within)
    with np.errstate(all="ignore"):
        centred = rows - rows.mean(1, keepdims=True) * (call.op.name != "rms_norm")
        return not (np.square(centred) > FORMATS[call.dtype].max).any()


def _squares_overflow(call: Call) -> Tensors | None:
    if call.dtype != "float16" or _squares_fit(call):
        return None
    return _simulate(call, square=lambda x: widen(round_to(np.square(x), call.dtype)))


def _by_threads(call: Call, actual: Tensors, expect: Expect) -> Prediction | None:
    """Each thread adds its run of rows to a sum in the parameters' half type, as torch's do."""
    names = [name for name in ("bias", "weight") if f"grad_{name}" in actual]
    if call.grad is None or not names or call.dtype not in HALVES:
        return None
    grouping = _grouping(call)
    x, grad = (widen(array).reshape(grouping.shape) for array in (call.named["x"], call.grad))
    centres = call.op.name != "rms_norm"
    mean = x.mean(1, keepdims=True) * centres
    gain = 1 / np.sqrt(np.square(x - mean).mean(1, keepdims=True) + call.attrs["eps"])
    # The forward pass may have saved its statistics in either type.
    saved = (widen(round_to([mean, gain], t)) for t in (call.dtype, summing_dtype(call.dtype)))
    options = {"bias": [grad], "weight": [grad * ((x - m) * g) for m, g in saved]}

    def sums(terms: Array, threads: int) -> Array:
        share = -(-len(terms) // threads)
        runs = np.pad(terms, [(0, share * threads - len(terms)), (0, 0)])
        adder = Adder(call.dtype, 1, False)
        return np.asarray(adder.total(runs.reshape(threads, share, -1), 1).sum((0, 1)))

    def gap(name: str, values: Array) -> float:
        got = actual[f"grad_{name}"].ravel()[: len(values)]
        stored, got = widen(round_to(values, name_of(got.dtype))), widen(got)
        same = (stored == got) | (np.isnan(stored) & np.isnan(got))
        return float(np.nan_to_num(np.abs(stored - got)[~same], nan=np.inf).sum())

    gaps: dict[int, float] = {}
    for count in range(1, min(len(x), _MOST_THREADS) + 1):
        gaps[count] = gap(names[0], sums(options[names[0]][0][:, :_COLUMNS], count))
        if gaps[count] == 0:
            break
    threads = min(gaps, key=gaps.__getitem__)
    found = {
        name: min((sums(terms, threads) for terms in options[name]), key=partial(gap, name))
        for name in names
    }
    shape = call.named[names[0]].shape
    return with_values(expect(call), {f"grad_{k}": v.reshape(shape) for k, v in found.items()})


def _interleaved(call: Call, actual: Tensors, expect: Expect) -> Prediction | None:
    axis, groups = channel_axis(call.named["x"].ndim, call.attrs["layout"]), call.attrs["groups"]
    order = np.arange(call.named["x"].shape[axis]).reshape(-1, groups).T.ravel()
    if (np.diff(order) == 1).all():
        return None

    def taken(array: Array, places: Array) -> Array:
        return array.take(places, axis if array.ndim > 1 else 0)

    found = expect(call.with_tensors(**{k: taken(x, order) for k, x in call.tensors.items()}))
    back = np.argsort(order)
    return {
        name: replace(one, value=taken(one.value, back), bound=taken(one.bound, back), steps=None)
        for name, one in found.items()
    }


_ANY = (
    formula(normalisation.DETACHED, partial(_simulate, detached=True)),
    formula(normalisation.NORMALISES_UNBIASED, partial(_simulate, root=unbiased_root)),
    formula(
        normalisation.NORMALISES_UNBIASED,
        partial(_simulate, root=unbiased_root, pull=lambda std, var, n: n / (n - 1)),
    ),
    formula(normalisation.EPS_OUTSIDE, partial(_simulate, root=eps_outside)),
    formula(
        normalisation.EPS_OUTSIDE,
        partial(_simulate, root=eps_outside, pull=lambda std, var, n: std / np.sqrt(var)),
    ),
    formula(_PLUS_ONE, partial(_simulate, added=1.0)),
    formula(_EPS_FLOOR, partial(_simulate, root=_floored)),
    formula(_SQUARES, _squares_overflow),
    formula(_FROM_OUTPUT, partial(_simulate, from_output=True)),
    *(
        replace(theory, tells=_squares_fit)
        for theory in narrow_sums(lambda call, adder, actual: _simulate(call, total=adder.total))
    ),
    *map(eps_taken_as, ("1e-3", "1e-12", "0")),
)
_CENTRING = (*_ANY, eps_taken_as("1e-6"), Theory(normalisation.ONE_PASS, _one_pass))
BY_OP = {
    "layer_norm": (
        *_CENTRING,
        formula(_UNCENTRED, partial(_simulate, centres=False)),
        Theory(NARROW, _by_threads),
    ),
    "rms_norm": (
        *_ANY,
        eps_taken_as("1e-5"),
        formula(_CENTRED, partial(_simulate, centres=True)),
        Theory(NARROW, _by_threads),
    ),
    "group_norm": (*_CENTRING, Theory(_INTERLEAVED, _interleaved, Stage.INPUTS)),
}
