"""Other ways to compute matmul and attention."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from opspec.ops import matmul
from opspec.ops._attention import Heads
from opspec.spec.call import Call
from opspec.spec.dtypes import Array, round_to, widen
from opspec_conformance.causes.cause import Cause
from opspec_conformance.causes.narrow_sums import Adder, OtherOrder, narrow_sums
from opspec_conformance.causes.theory import (
    Expect,
    Prediction,
    Stage,
    Tensors,
    Theory,
    evaluate,
    moved,
    rewrite,
)

_BOTTOM_RIGHT = Cause(
    "causal-bottom-right", "the causal mask aligns the last query with the last key", True
)
_OFF_BY_ONE = Cause("causal-off-by-one", "the causal mask shows the next key, or hides the own")
_INVERTED = Cause("mask-inverted", "True in the mask drops a key", convention=True)
_UNSCALED = Cause("scale-one", "the scores are not scaled, as in T5", convention=True)
_SQUARED = Cause("scale-twice", "the scale is applied twice")
_BIAS_SCALED = Cause("bias-scaled", "the bias is added before the scores are scaled", True)
_CYCLED = Cause("heads-cycled", "query head h uses key head h % key heads, not h // group", True)
_UNIFORM = Cause("masked-row-uniform", "a row with no key left gives the mean of the values", True)
_NAN_ROW = Cause("masked-row-nan", "a row with no key left gives NaN", convention=True)
_FINITE_MASK = Cause("mask-finite", "a dropped key only loses 10,000 from its score", True)
_MANY_MATRICES = 64


def _kept(call: Call) -> Array:
    """Where a query sees a key, in the shape of the scores."""
    heads = Heads.of([widen(x) for x in call.inputs], None, **call.attrs)
    shape = *call.named["query"].shape[:-1], heads.shape[-1]
    return np.broadcast_to(heads.kept, heads.shape).reshape(shape)


def _diagonal(offset: Callable[[int, int], int], call: Call) -> Call | None:
    queries, keys = call.named["query"].shape[-2], call.named["key"].shape[-2]
    if not call.attrs["causal"] or not offset(queries, keys):
        return None
    mask = np.tri(queries, keys, offset(queries, keys), bool) & call.named.get("mask", True)
    return call.with_tensors(mask=mask).with_attrs(causal=False)


def _inverted(call: Call) -> Call | None:
    return call.with_tensors(mask=~call.named["mask"]) if "mask" in call.named else None


def _with_bias(call: Call, bias: Array, expect: Expect) -> Prediction:
    """The call in its own dtype gives the bounds, and the unrounded bias the values."""
    near = expect(call.with_tensors(bias=round_to(bias, call.dtype)))
    values = evaluate(call, bias=bias)
    return {name: replace(near[name], value=values[name], steps=None) for name in near}


def _bias_scaled(call: Call, actual: Tensors, expect: Expect) -> Prediction | None:
    if "bias" not in call.named or (scale := call.attrs["scale"]) == 1:
        return None
    found = _with_bias(call, widen(call.named["bias"]) * scale, expect)
    if item := found.get("grad_bias"):
        found["grad_bias"] = moved(item, item.value * scale, item.bound * abs(scale))
    return found


def _finite_mask(call: Call, actual: Tensors, expect: Expect) -> Prediction | None:
    dropped = ~_kept(call.with_tensors(bias=None))
    if not dropped.any():
        return None
    bias = widen(call.named.get("bias", np.zeros(()))) - 1e4 * dropped
    found = _with_bias(call.with_tensors(mask=None).with_attrs(causal=False), bias, expect)
    return _with_own_bias(call, found)


def _with_own_bias(call: Call, found: Prediction) -> Prediction:
    """The gradient of a bias that was given the scores' whole shape, summed to the call's own."""
    item = found.pop("grad_bias", None)
    if item is None or "bias" not in call.named:
        return found
    own = call.named["bias"].shape
    padded = (1,) * (item.value.ndim - len(own)) + own
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    value, bound = (np.reshape(array.sum(axes), own) for array in (item.value, item.bound))
    return found | {"grad_bias": replace(item, value=value, bound=bound, steps=None)}


def _masked_rows(uniform: bool, call: Call, actual: Tensors, expect: Expect) -> Prediction | None:
    """Such a row's gradients are anyone's guess, so they are judged only where it has no part."""
    empty = ~_kept(call).any(-1, keepdims=True)
    if not empty.any() or not call.named["key"].size:
        return None
    found = dict(expect(call))
    flat = call.with_tensors(query=np.zeros_like(call.named["query"]), mask=None, bias=None)
    mean, y = expect(replace(flat.with_attrs(causal=False), grad=None))["y"], found["y"]
    value, bound = (mean.value, mean.bound) if uniform else (np.nan, 0.0)
    value, bound = np.where(empty, value, y.value), np.where(empty, bound, y.bound)
    found["y"] = replace(y, value=value, bound=bound, steps=None)
    heads = empty.reshape(*call.named["key"].shape[:-2], -1, 1).any(-2, keepdims=True)
    parts = {"grad_query": empty, "grad_key": heads, "grad_value": heads, "grad_bias": True}
    for name in parts.keys() & found.keys():
        bound = np.where(parts[name], np.inf, found[name].bound)
        found[name] = replace(found[name], bound=bound, steps=None)
    return found


def _cycled(call: Call, actual: Tensors, expect: Expect) -> Prediction | None:
    heads, key_heads = call.named["query"].shape[-3], call.named["key"].shape[-3]
    if key_heads in (1, heads):
        return None
    order = np.arange(heads).reshape(-1, key_heads).T.ravel()

    def taken(array: Array, places: Array) -> Array:
        by_query_head = array.ndim >= 3 and array.shape[-3] == heads
        return array.take(places, -3) if by_query_head else array

    found = expect(call.with_tensors(**{k: taken(x, order) for k, x in call.tensors.items()}))
    back = np.argsort(order)
    return {
        name: replace(one, value=taken(one.value, back), bound=taken(one.bound, back), steps=None)
        for name, one in found.items()
    }


def _summed_products(call: Call, adder: Adder, actual: Tensors) -> dict[str, Array]:
    x, y = map(widen, call.inputs)
    factors = {"y": matmul.as_stacks(x, y)}
    if call.grad is not None:
        each = matmul.gradient_factors(widen(call.grad), x, y)
        factors |= zip(("grad_x", "grad_y"), (matmul.joined(*two) for two in each), strict=True)
    found = {}
    for name in factors.keys() & actual.keys():
        left, right = factors[name]
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        if np.prod(batch) > _MANY_MATRICES:
            raise OtherOrder
        left, right = (np.broadcast_to(one, batch + one.shape[-2:]) for one in (left, right))
        got = widen(actual[name]).reshape(*batch, -1)
        parts = [adder.product(left[i], right[i], got[i][0]) for i in np.ndindex(batch)]
        found[name] = np.reshape(parts, actual[name].shape)
    return found


BY_OP = {
    "matmul": narrow_sums(_summed_products),
    "attention": (
        rewrite(_BOTTOM_RIGHT, partial(_diagonal, lambda queries, keys: keys - queries)),
        rewrite(_OFF_BY_ONE, partial(_diagonal, lambda queries, keys: 1)),
        rewrite(_OFF_BY_ONE, partial(_diagonal, lambda queries, keys: -1)),
        rewrite(_INVERTED, _inverted),
        rewrite(_UNSCALED, lambda call: call.with_attrs(scale=1.0)),
        rewrite(_SQUARED, lambda call: call.with_attrs(scale=call.attrs["scale"] ** 2)),
        Theory(_BIAS_SCALED, _bias_scaled, Stage.INPUTS),
        Theory(_FINITE_MASK, _finite_mask, Stage.INPUTS),
        Theory(_CYCLED, _cycled, Stage.INPUTS),
        Theory(_UNIFORM, partial(_masked_rows, True), Stage.RESULTS),
        Theory(_NAN_ROW, partial(_masked_rows, False), Stage.RESULTS),
    ),
}
