"""Sums that are held in a half type, repeated rounding for rounding in the usual orders."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from opspec import expected
from opspec.ops import max_pool2d
from opspec.ops.avg_pool2d import divisors
from opspec.ops.softmax import shifted
from opspec.primitives._pointwise import Pointwise
from opspec.primitives.indexing import Read, Write
from opspec.spec import windows
from opspec.spec.call import Call
from opspec.spec.dtypes import HALVES, Array, round_to, widen
from opspec.spec.layout import channels_first, into_layout
from opspec.spec.op import Op
from opspec_conformance.causes import normalisation
from opspec_conformance.causes.cause import Cause
from opspec_conformance.causes.theory import Expect, Prediction, Tensors, Theory, moved

NARROW = Cause("narrow-sums", "sums are held in the half type, not in float32")
# How many terms are added exactly before they join the sum, and whether they are rounded first.
_ORDERS = ((1, True), (1, False), (16, False), (32, False), (32, True), (64, False), (64, True))
_MANY_PRODUCTS = 1 << 21
_WINDOW = 32


class OtherOrder(Exception):
    """It is plain without the whole sum that this is not the backend's order."""


@dataclass(frozen=True)
class Adder:
    dtype: str
    block: int
    rounds_terms: bool

    def total(self, terms: Array, axis: int = -1) -> Array:
        """The sum along `axis`, which stays as an axis of size 1."""
        terms = np.moveaxis(terms, axis, 0)
        terms = np.add.reduceat(terms, np.arange(0, len(terms), self.block))
        if self.rounds_terms:
            total = np.cumsum(round_to(terms, self.dtype), 0)[-1]
        else:
            total = round_to(terms[0], self.dtype)
            for term in terms[1:]:
                total = round_to(widen(total) + term, self.dtype)
        return np.moveaxis(np.asarray(total, np.float64)[None], 0, axis)

    def product(self, left: Array, right: Array, first: float | None = None) -> Array:
        """`left @ right`. `first` is the backend's own first element, to spare a large one."""
        rows = max(_MANY_PRODUCTS // max(right.size, 1), 1)
        if len(left) > rows:
            own = self.total(left[0] * right[:, 0])[0]
            if first is None or abs(own - first) > abs(left[0] @ right[:, 0] - first) / 2:
                raise OtherOrder
        parts = (left[start : start + rows] for start in range(0, len(left), rows))
        return np.concatenate([self.total(part[..., None] * right, 1)[:, 0] for part in parts])


Values = Callable[[Call, Adder, Tensors], dict[str, Array]]


def theories(op: Op) -> Iterator[Theory]:
    if op.name in _BY_OP:
        yield from narrow_sums(_BY_OP[op.name])
    elif op.name == "broadcast" or (isinstance(op, Pointwise) and len(op.inputs) > 1):
        yield from narrow_sums(_of_broadcast_operands)
    elif op.name == "cumsum":
        yield IN_ANY_ORDER


def narrow_sums(values: Values) -> tuple[Theory, ...]:
    """A theory for each order, from a function that computes an op's tensors with an `Adder`."""
    return tuple(Theory(NARROW, partial(_model, values, *order)) for order in _ORDERS)


def _model(
    values: Values, block: int, rounds_terms: bool, call: Call, actual: Tensors, expect: Expect
) -> Prediction | None:
    if call.dtype not in HALVES:
        return None
    try:
        found = values(call, Adder(call.dtype, block, rounds_terms), actual)
    except OtherOrder:
        return None
    right = expect(call)
    return right | {name: moved(right[name], found[name]) for name in found.keys() & right}


def _in_any_order(call: Call, actual: Tensors, expect: Expect) -> Prediction | None:
    """For a function that is spelled out, whose kernel's order of summing nobody knows."""
    if call.dtype not in HALVES:
        return None
    return expected.expect(call.op, call.inputs, call.attrs, call.grad, (NARROW.id,))


IN_ANY_ORDER = Theory(NARROW, _in_any_order)


def _first(actual: Tensors, name: str, bias: Array | None = None) -> float | None:
    if name not in actual:
        return None
    return float(actual[name].flat[0]) - (0.0 if bias is None else float(bias[0]))


def _linear(call: Call, adder: Adder, actual: Tensors) -> dict[str, Array]:
    x, weight, bias = map(widen, call.inputs)
    rows, found = x.reshape(-1, x.shape[-1]), {}
    if "y" in actual:
        y = adder.product(rows, weight.T, _first(actual, "y", bias))
        found["y"] = (y if bias is None else y + bias).reshape(call.results["y"].shape)
    if call.grad is not None:
        grad = widen(call.grad).reshape(-1, len(weight))
        found["grad_x"] = adder.product(grad, weight, _first(actual, "grad_x")).reshape(x.shape)
        found["grad_weight"] = adder.product(grad.T, rows, _first(actual, "grad_weight"))
        found["grad_bias"] = adder.total(grad, 0)[0]
    return found


def _conv2d(call: Call, adder: Adder, actual: Tensors) -> dict[str, Array]:
    (x, weight, bias), layout, found = map(widen, call.inputs), call.attrs["layout"], {}
    if "y" in actual:
        axes = windows.window_axes(x.shape, kernel=weight.shape[2:], **call.attrs)
        taps = windows.gather(channels_first(x, layout), axes).transpose(0, 2, 3, 1, 4, 5)
        rows = taps.reshape(-1, call.attrs["groups"], weight[0].size).swapaxes(0, 1)
        filters = weight.reshape(len(rows), -1, weight[0].size).swapaxes(1, 2)
        first = _first(actual, "y", bias) if len(rows) == 1 else None
        y = np.concatenate(
            [adder.product(*two, first) for two in zip(rows, filters, strict=True)], 1
        )
        y = (y if bias is None else y + bias).reshape(*taps.shape[:3], -1)
        found["y"] = into_layout(np.moveaxis(y, 3, 1), layout)
    if call.grad is not None and bias is not None:
        grad = channels_first(widen(call.grad), layout).swapaxes(0, 1)
        found["grad_bias"] = adder.total(grad.reshape(len(bias), -1))[:, 0]
    return found


def _global_mean(call: Call, adder: Adder, actual: Tensors) -> dict[str, Array]:
    x = channels_first(widen(call.named["x"]), call.attrs["layout"])
    return {"y": adder.total(x.reshape(*x.shape[:2], -1))[..., 0] / math.prod(x.shape[2:])}


def _window_mean(call: Call, adder: Adder, actual: Tensors) -> dict[str, Array]:
    x, attrs = widen(call.named["x"]), call.attrs
    axes = windows.window_axes(x.shape, **attrs)
    taps = windows.gather(channels_first(x, attrs["layout"]), axes)
    totals = adder.total(taps.reshape(*taps.shape[:4], -1))[..., 0]
    counts = divisors(axes, attrs["count_include_pad"], np.arange)
    return {"y": into_layout(totals / counts, attrs["layout"])}


def _window_maximum(call: Call, adder: Adder, actual: Tensors) -> dict[str, Array]:
    """Overlapping windows add their gradients to the winner's, one after another."""
    if call.grad is None or (adder.block, adder.rounds_terms) != _ORDERS[0]:
        raise OtherOrder
    x, layout = widen(call.named["x"]), call.attrs["layout"]
    totals = np.zeros(x.size + 1, call.grad.dtype)
    winners = max_pool2d.OP.winners(x, **call.attrs)
    np.add.at(totals, winners, channels_first(call.grad, layout).ravel())
    planes = widen(totals[:-1]).reshape(channels_first(x, layout).shape)
    return {"grad_x": into_layout(planes, layout)}


def _picked(call: Call, adder: Adder, actual: Tensors) -> dict[str, Array]:
    """An element that is picked several times gets their gradients one after another."""
    if call.grad is None or (adder.block, adder.rounds_terms) != _ORDERS[0]:
        raise OtherOrder
    if call.attrs.get("mode") == "constant":
        raise OtherOrder
    x = call.named["x"]
    places = call.op.forward(np.arange(x.size).reshape(x.shape), *call.inputs[1:], **call.attrs)
    totals = np.zeros(x.size, call.grad.dtype)
    np.add.at(totals, np.ravel(places).astype(np.int64), call.grad.ravel())
    return {"grad_x": widen(totals).reshape(x.shape)}


def _softmax(call: Call, adder: Adder, actual: Tensors) -> dict[str, Array]:
    axis = call.attrs["axis"]
    terms = np.exp(shifted(widen(call.named["x"]), axis))
    y, grad = terms / adder.total(terms, axis), widen(call.grad)
    return {"y": y} | ({} if grad is None else {"grad_x": y * (grad - adder.total(grad * y, axis))})


def _normalised(call: Call, adder: Adder, actual: Tensors) -> dict[str, Array]:
    return normalisation.simulate(call, total=adder.total)


def _reduced(call: Call, adder: Adder, actual: Tensors) -> dict[str, Array]:
    x, axes = widen(call.named["x"]), call.attrs["axes"]
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    count = math.prod(x.shape[axis] for axis in axes)
    terms = x.transpose(*kept, *axes).reshape(-1, *(x.shape[axis] for axis in axes), 1)
    y = _in_windows(terms, adder).reshape(call.results["y"].shape)
    return {"y": y / count if call.op.name == "mean" else y}


def _scattered(call: Call, adder: Adder, actual: Tensors) -> dict[str, Array]:
    """What several indices send to one place is added there, one after another."""
    x, reads = call.named["x"], "values" not in call.named
    name, terms = ("grad_x", call.grad) if reads else ("y", call.named["values"])
    adds = call.attrs.get("reduce", "add") == "add"
    if terms is None or not adds or (adder.block, adder.rounds_terms) != _ORDERS[0]:
        raise OtherOrder
    assert isinstance(call.op, (Read, Write))
    places = call.op.places(x, call.named["indices"], axis=call.attrs["axis"])
    totals = np.zeros(x.size, x.dtype) if reads else x.flatten()
    np.add.at(totals, places.ravel(), terms.ravel())
    return {name: widen(totals).reshape(x.shape)}


def _of_broadcast_operands(call: Call, adder: Adder, actual: Tensors) -> dict[str, Array]:
    """An operand that was broadcast gets the sum of its copies' gradients."""
    if call.grad is None:
        raise OtherOrder
    shape, found = call.grad.shape, {}
    spread = [x if x is None else np.broadcast_to(widen(x), shape) for x in call.inputs]
    gradients = call.op.backward(widen(call.grad), *spread, **call.attrs)
    for name, terms in zip(call.op.differentiable, gradients, strict=True):
        if (x := call.named.get(name)) is not None and x.size < call.grad.size:
            sizes = (1,) * (len(shape) - x.ndim) + x.shape
            axes = [axis for axis, size in enumerate(sizes) if size != shape[axis]]
            moved_last = np.moveaxis(terms, axes, range(-len(axes), 0))
            total = _in_windows(moved_last.reshape(x.size, *(shape[n] for n in axes)), adder)
            found[expected.gradient_name(name)] = total.reshape(x.shape)
    return found


def _in_windows(terms: Array, adder: Adder) -> Array:
    """The sum over all axes but the first. XLA first adds windows of 32 along each long one."""
    while (adder.block, adder.rounds_terms) == _ORDERS[0] and max(terms.shape[1:]) > _WINDOW:
        windows_ = [min(size, _WINDOW) for size in terms.shape[1:]]
        extra = [-size % window for size, window in zip(terms.shape[1:], windows_, strict=True)]
        terms = np.pad(terms, [(0, 0), *((n // 2, n - n // 2) for n in extra)])
        counts = [size // window for size, window in zip(terms.shape[1:], windows_, strict=True)]
        split = terms.reshape(
            len(terms), *(n for pair in zip(counts, windows_, strict=True) for n in pair)
        )
        grouped = split.transpose(0, *range(1, split.ndim, 2), *range(2, split.ndim, 2))
        terms = adder.total(grouped.reshape(len(terms), *counts, -1))[..., 0]
    return adder.total(terms.reshape(len(terms), -1))


_BY_OP: dict[str, Values] = {
    **dict.fromkeys(("sum", "mean"), _reduced),
    **dict.fromkeys(("take", "gather", "put", "scatter"), _scattered),
    "linear": _linear,
    "conv2d": _conv2d,
    "global_avg_pool2d": _global_mean,
    "avg_pool2d": _window_mean,
    "max_pool2d": _window_maximum,
    "softmax": _softmax,
    "pad": _picked,
    "take": _picked,
    "gather": _picked,
    "batch_norm": _normalised,
    "inplace_abn": _normalised,
}
