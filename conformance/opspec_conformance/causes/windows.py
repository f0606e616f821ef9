"""Other conventions of convolution and pooling."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opspec.ops.avg_pool2d import divisors
from opspec.spec import windows
from opspec.spec.call import Call
from opspec.spec.dtypes import FORMATS, Array, widen
from opspec.spec.layout import channels_first, image_shape, into_layout
from opspec.spec.windows import Padding, window_axes
from opspec_conformance.causes.cause import Cause, Convention, Conventions


def padding_moved_to_the_start(call: Call, actual: dict[str, Any]) -> Call:
    rows, columns = (pair[::-1] for pair in call.attrs["padding"])
    return call.with_attrs(padding=Padding((rows, columns)))


def padding_shifted(call: Call, actual: dict[str, Any]) -> Call | None:
    rows, columns = (
        (before - 1, after + 1) if before else (before, after)
        for before, after in call.attrs["padding"]
    )
    return call.with_attrs(padding=Padding((rows, columns)))


def keeps_last_window(call: Call, actual: dict[str, Any]) -> bool:
    if not call.attrs["ceil_mode"]:
        return False
    axes = window_axes(call.named["x"].shape, **call.attrs)
    size = [-(-(a.before + a.size + a.after - a.span) // a.stride) + 1 for a in axes]
    right = call.results["y"].shape
    channels = right[1 if call.attrs["layout"] == "NCHW" else 3]
    kept = image_shape(right[0], channels, size, call.attrs["layout"])
    return bool(actual["y"].shape == kept != right)


def _flipped(call: Call, actual: dict[str, Any]) -> Call:
    return call.with_tensors(weight=call.named["weight"][:, :, ::-1, ::-1])


def _same_without_dilation(call: Call, actual: dict[str, Any]) -> Call | None:
    return call.with_attrs(dilation=1) if call.attrs["padding"].name == "same" else None


def _divided_by_the_kernel(call: Call, actual: dict[str, Any]) -> dict[str, Array]:
    x, attrs, layout = widen(call.named["x"]), call.attrs, call.attrs["layout"]
    counts = divisors(window_axes(x.shape, **attrs), attrs["count_include_pad"], np.arange)

    def rescaled(array: Array) -> Array:
        return into_layout(
            channels_first(array, layout) * counts / math.prod(attrs["kernel"]), layout
        )

    if "y" in actual:
        return {"y": rescaled(call.op.forward(x, **attrs))}
    return {"grad_x": call.op.backward(rescaled(widen(call.grad)), x, **attrs)[0]}


def _taps(call: Call, fill: float) -> tuple[Array, Any]:
    x = widen(call.named["x"])
    axes = windows.window_axes(x.shape, **call.attrs)
    return windows.gather(channels_first(x, call.attrs["layout"]), axes, fill), axes


def _starting_from(start: float, padding: float = -np.inf) -> Convention:
    def convention(call: Call, actual: dict[str, Any]) -> dict[str, Array]:
        best = _taps(call, padding)[0].max((4, 5), initial=start)
        return {"y": into_layout(best, call.attrs["layout"])}

    return convention


def _ties(share: Callable[[Array], Array]) -> Convention:
    def convention(call: Call, actual: dict[str, Any]) -> dict[str, Array]:
        (taps, axes), layout = _taps(call, np.nan), call.attrs["layout"]
        wins = taps == np.fmax.reduce(taps, (4, 5), keepdims=True)
        weights = share(wins.reshape(*wins.shape[:4], -1)).reshape(wins.shape)
        grad = channels_first(widen(call.grad), layout)[..., None, None]
        return {"grad_x": into_layout(windows.scatter(weights * grad, axes), layout)}

    return convention


_WINDOW: Conventions = {
    Cause(
        "padding-reversed", "the padding before and after an axis are swapped"
    ): padding_moved_to_the_start,
    Cause("padding-shifted", "the padding is shifted by one element"): padding_shifted,
}
_POOL = _WINDOW | {
    Cause(
        "ceil-keeps-window", "ceil mode keeps a last window that starts past the input"
    ): keeps_last_window
}
BY_OP: dict[str, Conventions] = {
    "conv2d": {
        Cause(
            "same-drops-dilation", 'the dilation is dropped when the padding is "same"'
        ): _same_without_dilation,
        Cause(
            "kernel-flipped", "the kernel is flipped: a convolution, not a cross-correlation"
        ): _flipped,
        **_WINDOW,
    },
    "avg_pool2d": {
        Cause(
            "count-include-pad-reversed", "count_include_pad is the other way round"
        ): lambda p, _: p.with_attrs(count_include_pad=not p.attrs["count_include_pad"]),
        Cause(
            "overhang-counted", "a window that overhangs the padding is divided by the whole kernel"
        ): _divided_by_the_kernel,
        **_POOL,
    },
    "max_pool2d": {
        **_POOL,
        Cause(
            "zero-padding-wins", "the padding is filled with zeros, which can win"
        ): _starting_from(-np.inf, 0.0),
        Cause("max-from-zero", "the maximum starts from 0, not from -inf"): _starting_from(0.0),
        Cause("max-from-lowest", "the maximum starts from -3.4e38, not from -inf"): _starting_from(
            -FORMATS["float32"].max
        ),
        Cause("ties-all", "every tied maximum gets the whole gradient"): _ties(
            lambda wins: 1.0 * wins
        ),
        Cause("ties-shared", "tied maxima share the gradient"): _ties(
            lambda wins: wins / wins.sum(-1, keepdims=True)
        ),
        Cause("ties-last", "the last tied maximum gets the gradient, not the first"): _ties(
            lambda wins: 1.0 * (wins & (wins.cumsum(-1) == wins.sum(-1, keepdims=True)))
        ),
    },
}
