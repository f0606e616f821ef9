from typing import ClassVar

from opspec_conformance.cases.families import _windows


class AvgPool2d(_windows.Pool):
    op = "avg_pool2d"
    longest: ClassVar = {"kh": 4099, "kw": 4099}
    options: ClassVar = _windows.Pool.options | {"count_include_pad": (True, False)}
    conditions: ClassVar = _windows.Pool.conditions | {
        "divisor": {"inclusive": {}, "exclusive": {"count_include_pad": False}}
    }
    other_layers: ClassVar = _windows.Pool.other_layers | {
        "inception-exclusive": _windows.window(
            1, 64, 17, 3, stride=1, padding=1, count_include_pad=False
        )
    }
    variants: ClassVar = _windows.Pool.variants | {
        "exclusive": {"stride": 2, "padding": "same", "count_include_pad": False}
    }


DECLARED = (AvgPool2d(),)
