from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from opspec.spec import windows
from opspec.spec.call import Call
from opspec.spec.dtypes import FORMATS, Array, widen
from opspec.spec.layout import channels_first, into_layout
from opspec_conformance.cases.families import _windows
from opspec_conformance.cases.family import Convention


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


class MaxPool2d(_windows.Pool):
    op = "max_pool2d"
    options: ClassVar = _windows.Pool.options | {"dilation": _windows.DILATIONS}
    variants: ClassVar = _windows.Pool.variants | {
        "dilated": {"stride": (2, 1), "padding": 1, "dilation": (1, 2)}
    }
    conventions: ClassVar = {
        **_windows.POOL_CONVENTIONS,
        "the padding is filled with zeros, which can win": _starting_from(-np.inf, 0.0),
        "the maximum starts from 0, not from -inf": _starting_from(0.0),
        "the maximum starts from -3.4e38, not from -inf": _starting_from(-FORMATS["float32"].max),
        "every tied maximum gets the whole gradient": _ties(lambda wins: 1.0 * wins),
        "tied maxima share the gradient": _ties(lambda wins: wins / wins.sum(-1, keepdims=True)),
        "the last tied maximum gets the gradient, not the first": _ties(
            lambda wins: 1.0 * (wins & (wins.cumsum(-1) == wins.sum(-1, keepdims=True)))
        ),
    }


DECLARED = (MaxPool2d(),)
