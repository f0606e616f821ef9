import math
from typing import Any, ClassVar

import numpy as np

from opspec.ops.avg_pool2d import divisors
from opspec.spec.call import Call
from opspec.spec.dtypes import Array, widen
from opspec.spec.layout import channels_first, into_layout
from opspec.spec.windows import window_axes
from opspec_conformance.cases.families import _windows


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


class AvgPool2d(_windows.Pool):
    op = "avg_pool2d"
    longest: ClassVar = {"kh": 4099, "kw": 4099}
    options: ClassVar = _windows.Pool.options | {"count_include_pad": (True, False)}
    variants: ClassVar = _windows.Pool.variants | {
        "exclusive": {"stride": 2, "padding": "same", "count_include_pad": False}
    }
    conventions: ClassVar = {
        "count_include_pad is the other way round": lambda p, _: p.with_attrs(
            count_include_pad=not p.attrs["count_include_pad"]
        ),
        "a window that overhangs the padding is divided by the whole kernel": (
            _divided_by_the_kernel
        ),
        **_windows.POOL_CONVENTIONS,
    }


DECLARED = (AvgPool2d(),)
