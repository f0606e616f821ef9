"""A narrower type is used on the way. Each theory repeats that rounding: size alone is no proof."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from opspec.spec.call import Call
from opspec.spec.dtypes import FORMATS, Array, round_to, widen
from opspec.spec.op import Op
from opspec.spec.rounding import magnitude
from opspec_conformance.causes.cause import Cause
from opspec_conformance.causes.theory import Expect, Prediction, Stage, Tensors, Theory, rewrite

_TF32 = Cause("tf32", 'operands are cut to TF32: turn it off, or declare accuracy = ("tf32",)')
_FLOAT32 = Cause("through-float32", "a float64 value or attribute passes through float32")
_MULTIPLYING = ("conv2d", "linear", "matmul", "conv_transpose2d")
# What is added to a float32's bits before the last 13 are cleared.
_TF32_ROUNDINGS: tuple[Callable[[Array], Array | int], ...] = (
    lambda bits: 0,
    lambda bits: 0x1000,
    lambda bits: 0xFFF + (bits >> 13 & 1),
)


FAST_MATH_HINT = (
    "this is within the bounds of fast-math. If the backend means to use fast elementary "
    'functions, declare accuracy = ("fast-math",)'
)


def theories(op: Op) -> Iterator[Theory]:
    if op.name in _MULTIPLYING:
        yield from (rewrite(_TF32, partial(_as_tf32, rounding)) for rounding in _TF32_ROUNDINGS)
    yield rewrite(_FLOAT32, _narrow_attributes)
    yield rewrite(_FLOAT32, _narrow_tensors)
    yield Theory(_FLOAT32, _computed_in_float32, Stage.RESULTS)


def _as_tf32(rounding: Callable[[Array], Array | int], call: Call) -> Call | None:
    if call.dtype != "float32":
        return None
    cut = {}
    for name, array in call.tensors.items():
        if array.ndim > 1:  # the bias is only added
            bits = np.ascontiguousarray(array).view(np.uint32)
            cut[name] = ((bits + rounding(bits)) & 0xFFFFE000).view(np.float32)
    return call.with_tensors(**cut)


def _narrow_attributes(call: Call) -> Call | None:
    floats = {k: float(np.float32(v)) for k, v in call.attrs.items() if isinstance(v, float)}
    return call.with_attrs(**floats) if call.dtype == "float64" else None


def _in_float32(call: Call) -> dict[str, Array]:
    return {k: round_to(x, "float32") for k, x in call.tensors.items() if x.dtype == np.float64}


def _narrow_tensors(call: Call) -> Call:
    return call.with_tensors(**{name: widen(x) for name, x in _in_float32(call).items()})


def _computed_in_float32(call: Call, actual: Tensors, expect: Expect) -> Prediction | None:
    """The proof is that a result's last 29 bits are all zero, where the right one's are not."""
    if call.dtype != "float64":
        return None
    right = expect(call)
    names = [k for k in actual if _fits_float32(actual[k]) and not _fits_float32(right[k].value)]
    if not names:
        return None
    narrow, u = expect(call.with_tensors(**_in_float32(call))), FORMATS["float32"].u
    found = dict(right)
    for name in names:
        loose, got = narrow[name], actual[name]
        loose = replace(loose, bound=loose.bound + u * magnitude(loose.value))
        # It may have been rounded only at the end.
        late = got == round_to(right[name].value, "float32")
        near = (loose.share_of_bound(got) <= 1) & np.isfinite(loose.bound)
        value = np.where(late | near, got, loose.value)
        found[name] = replace(right[name], value=value)
    return found


def _fits_float32(array: Array) -> bool:
    return bool(np.array_equal(round_to(array, "float32"), array, equal_nan=True))
