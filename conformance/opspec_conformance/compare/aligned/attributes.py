"""Which attributes of two aligned calls differ, and whether that changes anything."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from opspec.errors import SpecError
from opspec.spec.call import Call
from opspec.spec.dtypes import widen
from opspec.spec.op import Attrs, describe
from opspec_conformance.causes.normalisation import BIASED, MOMENTUM_REVERSED, UNBIASED
from opspec_conformance.compare.aligned.pair import Pair

_SAME_RESULT = 0.02


@dataclass(frozen=True)
class Mismatch:
    name: str
    kind: str
    message: str
    # The outputs that the reference computes differently for it, on this call's inputs.
    changes: frozenset[str]
    causes: tuple[str, ...] = ()  # the ids that accept it


def mismatches(pair: Pair) -> Iterator[Mismatch]:
    ours, theirs = pair.a.attrs, _in_layout_of_a(pair)
    names = [name for name in theirs if not _equal(name, ours[name], theirs[name])]
    if "training" in names:
        modes = ["training" if attrs["training"] else "eval" for attrs in (ours, theirs)]
        message = f"training mode differs: {modes[0]} in A against {modes[1]} in B"
        yield Mismatch("training", "attribute", message, frozenset({"y"}))
        return
    for name in names:
        if name != "unbiased":
            message = f"{name} {_show(ours[name])} against {_show(theirs[name])}"
            causes: tuple[str, ...] = ()
            if name == "momentum" and _equal(name, ours[name], 1 - theirs[name]):
                causes = (MOMENTUM_REVERSED.id,)
                message += " (as the weight of the new value; Paddle's argument weights the old)"
            yield Mismatch(name, "attribute", message, _changes(pair, name, theirs[name]), causes)
        elif ours["training"] and "running_var" in pair.a.inputs:
            biased, unbiased = pair.sides[::-1] if ours[name] else pair.sides
            message = (
                f"{biased.label} ({biased.trace.summary.producer}) stores the biased running "
                f"variance, and {unbiased.label} the unbiased one [{BIASED.id}]"
            )
            yield Mismatch(
                name, "convention", message, frozenset({"running_var"}), (BIASED.id, UNBIASED.id)
            )


def _in_layout_of_a(pair: Pair) -> Attrs:
    attrs = {name: value for name, value in pair.b.attrs.items() if name != "layout"}
    ranks = [len(stored.shape) for stored in pair.flowing(next(iter(pair.inputs_apart)))]
    if ranks[0] != ranks[1] and pair.apart < _SAME_RESULT:  # the same axes, numbered otherwise
        return {name: value for name, value in attrs.items() if name not in ("axis", "widths")}
    if pair.axes and "axis" in attrs:
        attrs["axis"] = pair.axes.index(attrs["axis"])
    if pair.axes and "widths" in attrs:
        attrs["widths"] = tuple(attrs["widths"][axis] for axis in pair.axes)
    return attrs


def _equal(name: str, first: Any, second: Any) -> bool:
    if not isinstance(first, float):
        return bool(first == second)
    # Frameworks hold scalars in float32, and Paddle holds 1 - momentum.
    slack = 2.0**-24 if name == "momentum" else 0.0
    both_nan = math.isnan(first) and math.isnan(second)
    return both_nan or math.isclose(first, second, rel_tol=2.0**-22, abs_tol=slack)


def _show(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def _changes(pair: Pair, name: str, value: Any) -> frozenset[str]:
    call = pair.sides[0].trace.call(pair.a)
    try:
        attrs = call.op.check(*map(describe, call.inputs), **call.attrs | {name: value})
    except SpecError:
        return frozenset({"y"})
    before, after = _forward(call, call.attrs), _forward(call, attrs)
    return frozenset(
        output
        for output, array in before.items()
        if array is not None and not np.array_equal(array, after[output], equal_nan=True)
    )


def _forward(call: Call, attrs: Attrs) -> dict[str, Any]:
    with np.errstate(all="ignore"):
        return call.op.name_outputs(call.op.forward(*map(widen, call.inputs), **attrs))
