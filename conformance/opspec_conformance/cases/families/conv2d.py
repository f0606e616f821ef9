from typing import ClassVar

from opspec.spec.op import Attrs
from opspec_conformance.cases.families import _windows
from opspec_conformance.cases.family import LAYOUTS, Family, Settings, Shapes

_3X3 = {"kh": 3, "kw": 3}
_1X1 = {"kh": 1, "kw": 1}


class Conv2d(Family):
    op = "conv2d"
    exact = True
    # "c" and "out" count the channels of one group.
    sizes: ClassVar = {"n": 2, "c": 3, "out": 4, "h": 8, "w": 7, "kh": 3, "kw": 2}
    small: ClassVar = {"kw": 2, "w": 2}
    ragged: ClassVar = {"c": 19, "out": 37, "h": 5, "w": 37}
    aligned: ClassVar = {"c": 32, "out": 64, "h": 8, "w": 16}
    bulk: ClassVar = {"n": 2, "c": 67, "out": 70, "h": 45, "w": 51, **_3X3}
    longest: ClassVar = {"kh": 1025, "kw": 1025}
    options: ClassVar = {
        "stride": (1, *_windows.STRIDES),
        "padding": _windows.PADDINGS,
        "dilation": _windows.DILATIONS,
        "groups": (1, 2, 3),
        "bias": (True, False),
        "layout": LAYOUTS,
    }
    variants: ClassVar = {
        "plain": {},
        "nhwc": {"layout": "NHWC", "padding": (1, 0)},
        "pointwise": _1X1,
        "3x3": _3X3 | {"padding": 1, "bias": False},
        "depthwise": _3X3 | {"c": 1, "out": 1, "groups": 5, "padding": "same"},
        "grouped": {"groups": 2, "stride": (2, 1), "dilation": (1, 2), "padding": ((0, 1), (2, 0))},
    }
    corners: ClassVar = {
        "pointwise-strided": _1X1 | {"stride": (2, 3)},
        "pointwise-padded": _1X1 | {"padding": ((0, 2), (1, 0))},
        "pointwise-grouped-nhwc": _1X1 | {"groups": 2, "layout": "NHWC"},
        "depthwise-multiplier": {"c": 1, "out": 2, "groups": 3},
        "depthwise-dilated": _3X3 | {"c": 1, "out": 1, "groups": 4, "dilation": (2, 3)},
        "depthwise-strided": _3X3 | {"c": 1, "out": 1, "groups": 19, "stride": 2, "padding": 1},
        "depthwise-nhwc": _3X3 | {"c": 1, "out": 1, "groups": 35, "layout": "NHWC"},
        "many-groups": _1X1 | {"c": 1, "out": 1, "groups": 1027, "h": 2, "w": 3},
        "most-groups": _1X1 | {"n": 1, "c": 1, "out": 1, "groups": 65539, "h": 1, "w": 2},
        "same-dilated": _3X3 | {"padding": "same", "dilation": (2, 3)},
        "same-strided": _3X3 | {"padding": "same", "stride": 2},
        "same-clamped": {"h": 8, "w": 6, "kh": 1, "stride": (4, 3), "padding": "same"},
        "full-dilated": {"padding": "full", "dilation": (2, 3)},
        "padding-past-kernel": {"padding": (4, 3)},
        "kernel-past-input": _3X3 | {"h": 2, "w": 1, "padding": 1, "tight": True},
        "whole-image": {"h": 5, "w": 4, "kh": 5, "kw": 4},
        "stem": {"h": 17, "w": 14, "kh": 7, "kw": 7, "stride": 2, "padding": 3},
        "5x5": {"kh": 5, "kw": 5, "padding": 2},
        "square": _3X3 | {"n": 4, "c": 4, "out": 4, "h": 4, "w": 4},
        "wide-kernel": {"n": 1, "c": 1, "out": 1, "h": 2, "w": 2, "kh": 182, "kw": 183},
    }

    def arrange(self, s: Settings) -> tuple[Shapes, Attrs]:
        out = s["out"] * s["groups"]
        shapes = {
            "x": _windows.fitting_image(s, s["c"] * s["groups"]),
            "weight": (out, s["c"], s["kh"], s["kw"]),
        }
        attrs = {name: s[name] for name in self.options if name != "bias"}
        return shapes | ({"bias": (out,)} if s["bias"] else {}), attrs


DECLARED = (Conv2d(),)
