from typing import Any, ClassVar

from opspec.spec.layout import image_shape
from opspec.spec.op import Attrs
from opspec_conformance.cases.families import _windows
from opspec_conformance.cases.family import BY_LAYOUT, LAYOUTS, Family, Settings, Shapes, each

_3X3 = {"kh": 3, "kw": 3}
_1X1 = {"kh": 1, "kw": 1}
_DOUBLING = {"kh": 4, "kw": 4, "stride": 2, "padding": 1}


def _layer(n: int, c: int, out: int, side: int, kernel: int, **others: object) -> Settings:
    return _windows.window(n, c, side, kernel) | {"out": out, "stride": 2} | others


def _pair(value: Any) -> Any:
    return (value, value) if isinstance(value, int) else value


class ConvTranspose2d(Family):
    op = "conv_transpose2d"
    exact = multiplies = True
    # "c" and "out" count the channels of one group.
    sizes: ClassVar = {"n": 2, "c": 3, "out": 4, "h": 6, "w": 5, "kh": 3, "kw": 2}
    small: ClassVar = {"kw": 2, "w": 2}
    ragged: ClassVar = {"c": 19, "out": 21, "h": 3, "w": 19}
    aligned: ClassVar = {"c": 32, "out": 16, "h": 4, "w": 16}
    blocked: ClassVar = {"c": 64, "out": 32, "h": 8, "w": 8}
    bulk: ClassVar = {"n": 2, "c": 67, "out": 35, "h": 37, "w": 43, "stride": 2, **_3X3}
    plentiful: ClassVar = {"c": 4, "out": 4, "h": 12, "w": 12}
    longest: ClassVar = {"kh": 1025, "kw": 1025, "groups": 1400}
    options: ClassVar = {
        "stride": (1, *_windows.STRIDES),
        "padding": _windows.PADDINGS,
        # The most that the spec allows is taken where one of these is more.
        "output_padding": (0, (1, 0), (0, 2), 1),
        "dilation": _windows.DILATIONS,
        "groups": (1, 2, 3),
        "bias": (True, False),
        "layout": LAYOUTS,
    }
    forms: ClassVar = ("layout",)
    variants: ClassVar = {
        "plain": {"stride": (2, 1)},
        "nhwc": {"layout": "NHWC", "stride": (1, 2), "padding": (1, 0), "output_padding": (0, 1)},
        "unet": {"kh": 2, "kw": 2, "stride": 2},
        "3x3": _3X3 | {"padding": 1, "bias": False},
        "depthwise": _DOUBLING | {"c": 1, "out": 1, "groups": 5},
        "grouped": {"groups": 2, "stride": (2, 1), "dilation": (1, 2), "padding": ((0, 1), (2, 0))},
    }
    layers: ClassVar = {
        "unet-up": _layer(1, 128, 64, 28, 2),
        "unet-deep": _layer(1, 512, 256, 4, 2),
        "dcgan-seed": _layer(8, 100, 128, 1, 4, stride=1, bias=False),
        "dcgan-image": _layer(2, 64, 3, 32, 4, padding=1, bias=False),
        "cyclegan-up": _layer(1, 64, 32, 24, 3, padding=1, output_padding=1),
    }
    other_layers: ClassVar = {
        "mask-head": _layer(8, 64, 64, 14, 2),
        "pose-head": _layer(2, 256, 64, 8, 4, padding=1, bias=False),
        "fcn-8x": _layer(1, 21, 21, 9, 16, stride=8, padding=4, bias=False),
        "centernet-depthwise": _layer(1, 1, 1, 32, 4, padding=1, groups=64, bias=False),
        "dpt-4x": _layer(1, 48, 48, 14, 4, stride=4),
        "keras-same": _layer(2, 32, 16, 14, 5, padding="same"),
    }
    conditions: ClassVar = {
        "kernel": _windows.kernels((3, 3), (2, 2), (4, 4), (1, 1), (5, 5), (1, 3)),
        "stride": each("stride", 2, 1) | {"stride=1x3": {"stride": (1, 3)}},
        "layout": BY_LAYOUT,
        "padding": _windows.PADDING_CLASSES,
        "channels": {
            "few": {},
            "aligned": {"c": 16, "out": 16},
            "ragged": {"c": 19, "out": 17},
            "depthwise": {"c": 1, "out": 1, "groups": 24},
            "grouped": {"c": 4, "groups": 2},
        },
        "output_padding": each("output_padding", 0, 1),
        "batch": each("n", 2, 1),
        "dilation": each("dilation", 1, 2),
        "bias": each("bias", True, False),
    }
    crossed: ClassVar = ("kernel", "stride", "layout", "channels")
    corners: ClassVar = {
        "gaps": _1X1 | {"stride": (2, 3)},
        "gaps-nhwc": _layer(2, 16, 3, 4, 1, output_padding=1, layout="NHWC"),
        "output-padding": {"stride": (2, 3), "output_padding": (1, 2)},
        "output-padding-inside": _3X3 | {"stride": 2, "padding": 1, "output_padding": (1, 0)},
        "output-padding-square": _3X3 | {"h": 4, "w": 4, "stride": 2, "output_padding": (0, 1)},
        "output-padding-past-stride": {"dilation": (2, 3), "output_padding": (1, 2)},
        "padding-past-kernel": {"stride": 3, "padding": (4, 3)},
        "one-output": _3X3 | {"h": 1, "w": 2, "padding": ((1, 1), (2, 1))},
        "one-pixel": _DOUBLING | {"h": 1, "w": 1},
        "same-uneven": _3X3 | {"stride": 2, "padding": "same"},
        "same-dilated": _3X3 | {"stride": 2, "dilation": (2, 3), "padding": "same"},
        "same-output-padding": {"stride": (2, 3), "output_padding": 1, "padding": "same"},
        "stride-and-dilation": _3X3 | {"stride": (2, 4), "dilation": 2},
        "depthwise-multiplier": {"c": 1, "out": 2, "groups": 3, "stride": 2},
        "depthwise-dilated": _3X3 | {"c": 1, "out": 1, "groups": 4, "dilation": (2, 3)},
        "depthwise-nhwc": _DOUBLING | {"c": 1, "out": 1, "groups": 35, "layout": "NHWC"},
        "many-groups": _1X1 | {"c": 1, "out": 1, "groups": 1027, "h": 2, "w": 3},
        "5x5": {"kh": 5, "kw": 5, "padding": 2},
        "square": _3X3 | {"n": 4, "c": 4, "out": 4, "h": 4, "w": 4, "stride": 2},
        "square-grouped": _3X3 | {"c": 2, "out": 2, "groups": 2},
    }

    @property
    def long_axes(self) -> tuple[str, ...]:
        return ("n", "c", "out", "h", "w")

    def arrange(self, s: Settings) -> tuple[Shapes, Attrs]:
        channels = s["c"] * s["groups"]
        shapes = {
            "x": image_shape(s["n"], channels, (s["h"], s["w"]), s["layout"]),
            "weight": (channels, s["out"], s["kh"], s["kw"]),
        }
        attrs = {name: s[name] for name in self.options if name != "bias"}
        steps = zip(
            *(_pair(s[key]) for key in ("output_padding", "stride", "dilation")), strict=True
        )
        attrs["output_padding"] = tuple(min(more, max(both) - 1) for more, *both in steps)
        return shapes | ({"bias": (s["out"] * s["groups"],)} if s["bias"] else {}), attrs


DECLARED = (ConvTranspose2d(),)
