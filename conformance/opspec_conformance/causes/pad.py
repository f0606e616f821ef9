"""Other ways to read pad's arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opspec.spec.call import Call
from opspec.spec.dtypes import Array, widen
from opspec_conformance.causes.cause import Cause
from opspec_conformance.causes.theory import Expect, Prediction, Tensors, Theory, moved, rewrite

_SYMMETRIC = Cause(
    "pads-as-symmetric",
    "the reflection repeats the edge element, as NumPy's symmetric mode does",
    convention=True,
)
_WIDTHS: dict[Cause, Callable[[Any], Any]] = {
    Cause("widths-last-first", "the widths are read last axis first"): lambda w: w[::-1],
    Cause("widths-swapped", "the widths of the last two axes are swapped"): (
        lambda w: (*w[:-2], *w[:-3:-1])
    ),
    Cause("widths-reversed", "the widths before and after an axis are swapped"): (
        lambda w: [pair[::-1] for pair in w]
    ),
}


def _as_mode(mode: str, call: Call) -> Call:
    return call.with_attrs(mode=mode)


def _with_widths(change: Callable[[Any], Any], call: Call) -> Call:
    return call.with_attrs(widths=change(call.attrs["widths"]))


def _symmetric(call: Call, actual: Tensors, expect: Expect) -> Prediction | None:
    if call.attrs["mode"] != "reflect":
        return None
    x, widths, found = widen(call.named["x"]), call.attrs["widths"], dict(expect(call))
    pairs = zip(x.shape, widths, strict=True)
    kept = tuple(slice(max(-before, 0), n + min(after, 0)) for n, (before, after) in pairs)
    index = np.pad(np.arange(x.size).reshape(x.shape)[kept], np.maximum(widths, 0), "symmetric")
    found["y"] = moved(found["y"], x.ravel()[index])

    def route(grad: Array) -> Array:
        return np.bincount(index.ravel(), grad.ravel(), x.size).reshape(x.shape)

    if call.grad is not None:
        error = call.unit_roundoff * route(np.ones(index.shape)) * route(np.abs(widen(call.grad)))
        found["grad_x"] = moved(found["grad_x"], route(widen(call.grad)), error)
    return found


BY_OP = {
    "pad": (
        *(
            rewrite(Cause(f"pads-as-{m}", f"it pads as mode {m!r} does"), partial(_as_mode, m))
            for m in ("reflect", "edge", "wrap")
        ),
        Theory(_SYMMETRIC, _symmetric),
        *(rewrite(cause, partial(_with_widths, change)) for cause, change in _WIDTHS.items()),
    )
}
