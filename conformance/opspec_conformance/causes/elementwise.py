"""Other conventions of the activations."""

from typing import Any

import numpy as np

from opspec.spec.call import Call
from opspec.spec.dtypes import widen
from opspec_conformance.causes.cause import Cause, Conventions


def _wrong_only_on_kinks(call: Call, actual: dict[str, Any]) -> Any:
    x, got = widen(call.named["x"]), actual.get("grad_x")
    if got is None or got.shape != x.shape:
        return None
    right = call.op.backward(widen(call.grad), x, **call.attrs)[0]
    on_kink = np.abs(x) == 3 if call.op.name == "hswish" else x == 0
    return {"grad_x": np.where(on_kink, widen(got), right)}


def _without_expm1(call: Call, actual: dict[str, Any]) -> bool:
    x = widen(call.named["x"])
    right = call.op.forward(x, **call.attrs)
    near_zero = np.abs(x) < 0.5
    close = np.abs(widen(actual["y"]) - right) <= 8 * call.unit_roundoff * np.maximum(1, abs(right))
    return bool(close.all() and (widen(actual["y"]) != right)[near_zero].any())


BY_OP: dict[str, Conventions] = {
    "hswish": {
        Cause(
            "kink-slope", "another slope on the kinks: the spec's is 0 at -3 and 1 at 3"
        ): _wrong_only_on_kinks
    },
    "relu": {
        Cause("kink-slope", "another slope on the kink: the spec's is 0"): _wrong_only_on_kinks
    },
    "elu": {
        Cause("no-expm1", "exp(x) - 1 loses the digits of a small x: use expm1"): _without_expm1
    },
}
