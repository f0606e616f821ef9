"""Other conventions of pad."""

from typing import Any

import numpy as np

from opspec.spec.call import Call
from opspec.spec.dtypes import widen
from opspec_conformance.causes.cause import Cause, Convention, Conventions


def _as_mode(mode: str) -> Convention:
    return lambda call, actual: call.with_attrs(mode=mode)


def _symmetric(call: Call, actual: dict[str, Any]) -> dict[str, Any]:
    return {"y": np.pad(widen(call.named["x"]), call.attrs["widths"], "symmetric")}


BY_OP: dict[str, Conventions] = {
    "pad": {
        **{
            Cause(f"pads-as-{mode}", f"it pads as mode {mode!r} does"): _as_mode(mode)
            for mode in ("constant", "reflect", "edge", "wrap")
        },
        Cause(
            "pads-as-symmetric",
            "the reflection repeats the edge element, as NumPy's symmetric mode does",
        ): _symmetric,
        Cause("widths-last-first", "the widths are read last axis first"): lambda p, _: (
            p.with_attrs(widths=p.attrs["widths"][::-1])
        ),
        Cause("widths-swapped", "the widths of the last two axes are swapped"): lambda p, _: (
            p.with_attrs(widths=(*p.attrs["widths"][:-2], *p.attrs["widths"][:-3:-1]))
        ),
        Cause("widths-reversed", "the widths before and after an axis are swapped"): lambda p, _: (
            p.with_attrs(widths=[pair[::-1] for pair in p.attrs["widths"]])
        ),
    }
}
