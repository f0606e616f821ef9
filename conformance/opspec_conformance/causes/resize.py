"""resize's other conventions."""

from dataclasses import replace
from functools import partial

import numpy as np

from opspec.ops._resampling import COORDINATES, ROUNDINGS, lines
from opspec.spec.call import Call
from opspec.spec.dtypes import widen
from opspec_conformance.causes.cause import Cause
from opspec_conformance.causes.theory import Tensors, Theory, formula, rewrite

# These two differ from half_pixel only in corners, so they would fit wherever it does.
_VARIANTS = ("pytorch_half_pixel", "half_pixel_symmetric")
_TO_EVEN = Cause("resize-round-half-even", "a place midway between two inputs takes the even one")


def _changed(name: str, value: str, call: Call) -> Call | None:
    if value in _VARIANTS and call.attrs[name] != "half_pixel":
        return None
    return call.with_attrs(**{name: value})


def _resamples(call: Call) -> bool:
    """Shortcuts also copy an axis of unchanged length, or give a lone output the first input."""
    both = lines(call.named["x"].shape, **call.attrs)
    return any(line.size not in (1, line.length) for line in both)


def _ties_to_even(call: Call) -> Tensors | None:
    if call.attrs["mode"] != "nearest" or not call.attrs["rounding"].startswith("round"):
        return None
    y, grad = widen(call.named["x"]), widen(call.grad)
    for line in lines(y.shape, **call.attrs):
        index = np.clip(np.rint(line.places()), 0, line.length - 1).astype(np.int64)
        taps = [(index, np.ones(line.size))]
        y = line.gather(y, taps)
        grad = None if grad is None else line.scatter(grad, taps)
    return {"y": y} | ({} if grad is None else {"grad_x": grad})


def _taken_as(name: str, value: str) -> Theory:
    cause = Cause(f"resize-{value.replace('_', '-')}", f"{name} is taken as {value}", True)
    theory = rewrite(cause, partial(_changed, name, value))
    return replace(theory, tells=_resamples) if value in ("align_corners", "asymmetric") else theory


BY_OP = {
    "resize": (
        *(_taken_as("coordinates", value) for value in COORDINATES),
        *(_taken_as("rounding", value) for value in ROUNDINGS if value != "floor"),
        formula(_TO_EVEN, _ties_to_even),
    )
}
