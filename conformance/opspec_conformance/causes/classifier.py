"""Other conventions of linear, softmax and cross_entropy."""

from typing import Any

import numpy as np

from opspec.ops.softmax import shifted
from opspec.spec.call import Call
from opspec.spec.dtypes import widen
from opspec_conformance.causes.cause import Cause, Conventions


def _clipped(call: Call, actual: dict[str, Any]) -> Any:
    x, axis = widen(call.inputs[0]), call.attrs.get("axis", 1)
    if call.op.name == "softmax":
        return {"y": call.op.forward(np.maximum(shifted(x, axis), -64), axis=axis)}
    return {"y": call.op.forward(np.maximum(shifted(x, 1), -64), call.inputs[1])}


def _unshifted(call: Call, actual: dict[str, Any]) -> bool:
    x = widen(call.inputs[0])
    offset = np.abs(x.max(call.attrs.get("axis", 1))).max()
    right = call.op.forward(x, *call.inputs[1:], **call.attrs)
    error = np.abs(widen(actual["y"]) - right)
    cancelled = 8 < error.max() / call.unit_roundoff <= 4 * offset
    return bool(
        np.isfinite(x).all() and offset > 10 and (cancelled or not np.isfinite(error).all())
    )


_EXPONENTIAL: Conventions = {
    Cause("softmax-clipped", "x - max is clipped at -64"): _clipped,
    Cause(
        "softmax-unshifted",
        "the row's maximum is not taken off first, so large logits overflow or cancel",
    ): _unshifted,
}
BY_OP: dict[str, Conventions] = {
    "linear": {
        Cause("weight-transposed", "the weight is read as (in, out)"): lambda p, _: p.with_tensors(
            weight=p.named["weight"].T
        )
    },
    "softmax": _EXPONENTIAL,
    "cross_entropy": _EXPONENTIAL,
}
