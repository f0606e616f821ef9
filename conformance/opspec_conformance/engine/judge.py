"""Hold tensors against their expected values and bounds."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from opspec.expected import Expected, expect, is_gradient
from opspec.spec.call import Call
from opspec.spec.chain import Chain
from opspec.spec.dtypes import Array
from opspec.spec.op import TensorInfo, describe
from opspec_conformance.engine.outcome import Finding, Kind
from opspec_conformance.engine.propagation import expect_chain
from opspec_conformance.engine.ulps import Ulps

# What a backend computed, by output name. None stands where it gave None.
Results = Mapping[str, Array | None]


def expected_for(
    call: Call, names: Iterable[str] | None = None, accuracy: Sequence[str] = ()
) -> dict[str, Expected]:
    """The call's expected tensors. Gradients are skipped if `names` has none."""
    grad = call.grad if names is None or any(map(is_gradient, names)) else None
    if isinstance(call.op, Chain):
        return expect_chain(replace(call, grad=grad), call.op, accuracy)
    return expect(call.op, call.inputs, call.attrs, grad, accuracy)


def judge(expected: Mapping[str, Expected], actual: Results) -> tuple[Finding, ...]:
    """A finding for each tensor that `actual` names."""
    return tuple(
        _finding(name, expected.get(name), None if array is None else np.asarray(array))
        for name, array in actual.items()
        if name in expected or array is not None
    )


def misfit(name: str, wanted: TensorInfo | None, got: TensorInfo | None) -> Finding | None:
    """What is wrong with a result before its values are looked at."""
    if wanted == got:
        return None
    if wanted is None:
        return Finding(name, np.inf, Kind.EXTRA, "expected None, as no such input came in")
    if got is None:
        return Finding(name, np.inf, Kind.MISSING, "expected a tensor, got None")
    if got.shape != wanted.shape:
        note = f"expected shape {list(wanted.shape)}, got {list(got.shape)}"
        return Finding(name, np.inf, Kind.SHAPE, note)
    return Finding(name, np.inf, Kind.DTYPE, f"expected dtype {wanted.dtype}, got {got.dtype}")


def _finding(name: str, expected: Expected | None, actual: Array | None) -> Finding:
    wanted = None if expected is None else TensorInfo(expected.value.shape, expected.dtype)
    if wrong := misfit(name, wanted, describe(actual)):
        return wrong
    assert expected is not None and actual is not None
    if actual.size == 0:
        return Finding(name, 0.0)
    shares = expected.share_of_bound(actual)
    worst = np.unravel_index(shares.argmax(), shares.shape)
    share, value, got = float(shares[worst]), float(expected.value[worst]), float(actual[worst])
    ulps = Ulps.of(expected, actual, share == 0)
    if 0 < share <= 1 and (excess := expected.excess(actual)):
        return Finding(
            name, excess.share, Kind(excess.flaw), excess.text, size=actual.size, ulps=ulps
        )
    return Finding(
        name,
        share,
        Kind.NAN if share > 1 and np.isnan(value) != np.isnan(got) else Kind.VALUE,
        position=tuple(map(int, worst)),
        expected=value,
        actual=got,
        bound=float(expected.bound[worst]),
        wrong=int((shares > 1).sum()) if share > 1 else 0,
        size=actual.size,
        informative=expected.proves_something,
        ulps=ulps,
    )
