"""Other ways to compute convolution and pooling."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from opspec.ops.avg_pool2d import divisors
from opspec.spec import windows
from opspec.spec.call import Call
from opspec.spec.dtypes import FORMATS, Array, widen
from opspec.spec.layout import channels_first, into_layout
from opspec.spec.rounding import Precision
from opspec.spec.windows import Padding, window_axes
from opspec_conformance.causes.cause import Cause
from opspec_conformance.causes.theory import (
    Expect,
    Prediction,
    Stage,
    Tensors,
    Theory,
    evaluate,
    formula,
    moved,
    rewrite,
)
from opspec_conformance.causes.values import NAN_DROPPED

_REVERSED = Cause("padding-reversed", "the padding before and after an axis are swapped")
_SHIFTED = Cause("padding-shifted", "the padding is shifted by one element")
_CEIL = Cause("ceil-keeps-window", "ceil mode keeps a last window that starts past the input", True)
_SAME = Cause("same-drops-dilation", 'the dilation is dropped when the padding is "same"')
_FLIPPED = Cause("kernel-flipped", "the kernel is flipped: a convolution, not a cross-correlation")
_EXTRA_FIRST = Cause("output-padding-first", "output_padding comes before an axis, not after it")
_COUNT_REVERSED = Cause("count-include-pad-reversed", "count_include_pad is the other way round")
_NOT_COUNTED = Cause("padding-not-counted", "the padding never counts towards the divisor", True)
_OVERHANG = Cause(
    "overhang-counted", "a window that overhangs the padding is divided by the whole kernel", True
)
_ZERO_PADDING = Cause("zero-padding-wins", "the padding is filled with zeros, which can win")
FROM_ZERO = Cause("max-from-zero", "the maximum starts from 0, not from -inf")
_FROM_LOWEST = Cause("max-from-lowest", "the maximum starts from -3.4e38, not from -inf")
_TIES_ALL = Cause("ties-all", "every tied maximum gets the whole gradient", convention=True)
_TIES_SHARED = Cause("ties-shared", "tied maxima share the gradient", convention=True)
_TIES_LAST = Cause("ties-last", "the last tied maximum gets the gradient, not the first", True)


def _padding_reversed(call: Call) -> Call:
    rows, columns = (pair[::-1] for pair in call.attrs["padding"])
    return call.with_attrs(padding=Padding((rows, columns)))


def _padding_shifted(call: Call) -> Call:
    rows, columns = (
        (before - 1, after + 1) if before else (before, after)
        for before, after in call.attrs["padding"]
    )
    return call.with_attrs(padding=Padding((rows, columns)))


def _keeps_last_window(call: Call, actual: Tensors, expect: Expect) -> Prediction | None:
    """The spec's windows are right. What the extra ones hold is anyone's guess."""
    if not call.attrs["ceil_mode"] or "y" not in actual:
        return None
    right, layout = expect(call), call.attrs["layout"]
    axes = window_axes(call.named["x"].shape, **call.attrs)
    size = [-(-(a.before + a.size + a.after - a.span) // a.stride) + 1 for a in axes]
    extra = [(0, 0), (0, 0), *((0, n - a.windows) for n, a in zip(size, axes, strict=True))]

    def grown(array: Array, fill: float) -> Array:
        return into_layout(
            np.pad(channels_first(array, layout), extra, constant_values=fill), layout
        )

    y = right["y"]
    return right | {
        "y": replace(y, value=grown(y.value, 0), bound=grown(y.bound, np.inf), steps=None)
    }


def _flipped(call: Call, actual: Tensors, expect: Expect) -> Prediction:
    found = dict(expect(call.with_tensors(weight=call.named["weight"][:, :, ::-1, ::-1])))
    if item := found.get("grad_weight"):
        value, bound = (array[:, :, ::-1, ::-1] for array in (item.value, item.bound))
        found["grad_weight"] = replace(item, value=value, bound=bound)
    return found


def _same_without_dilation(call: Call) -> Call | None:
    return call.with_attrs(dilation=1) if call.attrs["padding"].name == "same" else None


def _divided_by_the_kernel(always: bool, call: Call) -> Tensors | None:
    x, attrs, layout = call.named["x"], call.attrs, call.attrs["layout"]
    if attrs["count_include_pad"] == always:  # `always` is for calls that leave the padding out
        return None
    shares = divisors(window_axes(x.shape, **attrs), not always, np.arange) / math.prod(
        attrs["kernel"]
    )

    def rescaled(array: Array) -> Array:
        return into_layout(channels_first(array, layout) * shares, layout)

    found = evaluate(call, **({} if call.grad is None else {"grad": rescaled(widen(call.grad))}))
    return found | {"y": rescaled(found["y"])}


def _first(wins: Array) -> Array:
    return np.asarray(wins & (wins.cumsum(-1) == 1))


def _maximum(
    call: Call,
    actual: Tensors,
    expect: Expect,
    *,
    start: float = -np.inf,
    padding: float | None = None,
    share: Callable[[Array], Array] = _first,
) -> Prediction:
    """`share` gives each tap's part of the gradient, from which of them equal the maximum."""
    x, layout, found = widen(call.named["x"]), call.attrs["layout"], dict(expect(call))
    axes, x = window_axes(x.shape, **call.attrs), channels_first(x, layout)
    taps = windows.gather(x, axes, -np.inf if padding is None else padding)
    best = taps.max((4, 5), initial=start)
    found["y"] = moved(found["y"], into_layout(best, layout))
    if call.grad is None:
        return found
    wins = taps == best[..., None, None]
    if padding is None:
        wins &= windows.gather(np.ones_like(x), axes) > 0
    weights = np.nan_to_num(share(wins.reshape(*best.shape, -1)).reshape(wins.shape))

    def route(grad: Array) -> Array:
        parts = np.where(weights, weights * channels_first(grad, layout)[..., None, None], 0.0)
        return into_layout(windows.scatter(parts, axes), layout)

    grad = widen(call.grad)
    error = Precision(call.dtype).routing_error(route, grad)
    if (weights % 1).any():
        error = error + 4 * call.unit_roundoff * route(np.abs(np.nan_to_num(grad)))
    return found | {"grad_x": moved(found["grad_x"], route(grad), error)}


def _any_tap_for_nan(call: Call, actual: Tensors, expect: Expect) -> Prediction | None:
    """Comparisons that stumble over NaN lose some of a window, or all of it."""
    x, layout = widen(call.named["x"]), call.attrs["layout"]
    if "y" not in actual or not np.isnan(x).any():
        return None
    right, got = expect(call), widen(actual["y"])
    taps = windows.gather(channels_first(x, layout), window_axes(x.shape, **call.attrs), -np.inf)
    is_tap = (taps == channels_first(got, layout)[..., None, None]).any((4, 5))
    lowest = -min(FORMATS["float32"].max, FORMATS[call.dtype].max)
    taken = np.isnan(right["y"].value) & (into_layout(is_tap, layout) | (got <= lowest))
    return right | {"y": replace(right["y"], value=np.where(taken, got, right["y"].value))}


def _output_padding_first(call: Call) -> Call:
    pairs = zip(call.attrs["padding"], call.attrs["output_padding"], strict=True)
    rows, columns = ((before - more, after + more) for (before, after), more in pairs)
    return call.with_attrs(padding=Padding((rows, columns)))


_WINDOW = (rewrite(_REVERSED, _padding_reversed), rewrite(_SHIFTED, _padding_shifted))
_POOL = (*_WINDOW, Theory(_CEIL, _keeps_last_window, Stage.RESULTS, sharp=False))
BY_OP = {
    "conv2d": (
        rewrite(_SAME, _same_without_dilation),
        Theory(_FLIPPED, _flipped, Stage.INPUTS),
        *_WINDOW,
    ),
    "conv_transpose2d": (
        Theory(_FLIPPED, _flipped, Stage.INPUTS),
        rewrite(_EXTRA_FIRST, _output_padding_first),
        *_WINDOW,
    ),
    "avg_pool2d": (
        rewrite(
            _COUNT_REVERSED,
            lambda call: call.with_attrs(count_include_pad=not call.attrs["count_include_pad"]),
        ),
        rewrite(_NOT_COUNTED, lambda call: call.with_attrs(count_include_pad=False)),
        *(formula(_OVERHANG, partial(_divided_by_the_kernel, one)) for one in (False, True)),
        *_POOL,
    ),
    "max_pool2d": (
        *_POOL,
        Theory(_ZERO_PADDING, partial(_maximum, padding=0.0)),
        Theory(FROM_ZERO, partial(_maximum, start=0.0)),
        Theory(_FROM_LOWEST, partial(_maximum, start=-FORMATS["float32"].max)),
        Theory(_TIES_ALL, partial(_maximum, share=lambda wins: wins)),
        Theory(_TIES_SHARED, partial(_maximum, share=lambda w: w / w.sum(-1, keepdims=True))),
        Theory(_TIES_LAST, partial(_maximum, share=lambda w: _first(w[..., ::-1])[..., ::-1])),
        Theory(NAN_DROPPED, _any_tap_for_nan, Stage.RESULTS, proven=True),
    ),
}
