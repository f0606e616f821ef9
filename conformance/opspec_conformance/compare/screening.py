"""A quick pass for a large float32 call. Whatever it does not pass is judged in full.

It leaves out the costly terms that only widen a bound, and works on pieces that fit the cache.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from opspec.expected import expect, gradient_name, is_gradient
from opspec.spec.call import Call
from opspec.spec.dtypes import Array
from opspec.spec.layout import channel_axis
from opspec.spec.rounding import LEAN
from opspec_conformance.engine.outcome import Finding, Outcome, Status

_PIECE = 1 << 15
_LARGE = 4 * _PIECE
_BY_ELEMENT = ("relu", "add", "hswish", "leaky_relu", "gelu", "silu", "sigmoid", "tanh")
_BY_CHANNEL = ("batch_norm", "inplace_abn")
_WHOLE = ("conv2d", "conv_transpose2d", "linear", "matmul")

Piece = tuple[list[Array | None], Array | None, Mapping[str, Array]]


def screened(call: Call, actual: Mapping[str, Array], accuracy: Sequence[str]) -> Outcome | None:
    is_large = max(x.size for x in (*call.inputs, actual["y"]) if x is not None) >= _LARGE
    if not is_large or call.op.name not in _BY_ELEMENT + _BY_CHANNEL + _WHOLE:
        return None
    forms = {
        gradient_name(k): (x.shape, x.dtype.name) for k, x in call.named.items() if x is not None
    }
    forms |= call.results
    if any(
        forms.get(k) != (x.shape, "float32") or x.dtype != np.float32 for k, x in actual.items()
    ):
        return None
    shares, informative = dict.fromkeys(actual, 0.0), set[str]()
    for inputs, grad, results in _pieces(call, actual):
        expected = expect(call.op, inputs, call.attrs, grad, (*accuracy, LEAN))
        for name, array in results.items():
            if name not in expected:
                return None
            shares[name] = max(shares[name], expected[name].largest_share(array))
            if shares[name] > 1:
                return None
            if name not in informative and expected[name].proves_something:
                informative.add(name)
    if len(informative) < len(actual):
        return None
    findings = (Finding(name, share, size=actual[name].size) for name, share in shares.items())
    return Outcome(Status.PASS, findings=tuple(findings))


def _pieces(call: Call, actual: Mapping[str, Array]) -> Iterator[Piece]:
    grad = call.grad if any(map(is_gradient, actual)) else None
    y = actual["y"]
    if call.op.name in _WHOLE:
        yield list(call.inputs), grad, actual
        return
    axis = None if call.op.name in _BY_ELEMENT else channel_axis(y.ndim, call.attrs["layout"])
    count = y.size if axis is None else y.shape[axis]
    step = max(_PIECE * count // y.size, 1)
    for start in range(0, count, step):

        def cut(array: Array, part: slice = slice(start, start + step)) -> Array:
            if axis is None or array.ndim == 1:
                return array.reshape(-1)[part]
            return np.ascontiguousarray(array[(slice(None),) * axis + (part,)])

        inputs = [None if x is None else cut(x) for x in call.inputs]
        yield inputs, None if grad is None else cut(grad), {k: cut(x) for k, x in actual.items()}
