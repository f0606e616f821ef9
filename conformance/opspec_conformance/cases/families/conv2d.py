from collections.abc import Callable
from typing import ClassVar

from opspec.spec.op import Attrs
from opspec_conformance.cases.families import _windows
from opspec_conformance.cases.family import BY_LAYOUT, LAYOUTS, Family, Settings, Shapes, each

_3X3 = {"kh": 3, "kw": 3}
_1X1 = {"kh": 1, "kw": 1}


def _layer(n: int, c: int, out: int, side: int, kernel: int, **others: object) -> Settings:
    usual = {"out": out, "padding": kernel // 2, "bias": False}
    return _windows.window(n, c, side, kernel) | usual | others


def _outputs(count: int) -> Callable[[Settings], Settings]:
    """A depthwise filter keeps its one output, or has two for an odd count."""
    return lambda s: {"out": 1 + count % 2 if s["c"] == 1 < s["groups"] else count}


class Conv2d(Family):
    op = "conv2d"
    exact = multiplies = True
    # "c" and "out" count the channels of one group.
    sizes: ClassVar = {"n": 2, "c": 3, "out": 4, "h": 8, "w": 7, "kh": 3, "kw": 2}
    small: ClassVar = {"kw": 2, "w": 2}
    ragged: ClassVar = {"c": 19, "out": 37, "h": 5, "w": 37}
    aligned: ClassVar = {"c": 32, "out": 64, "h": 8, "w": 16}
    blocked: ClassVar = {"c": 128, "out": 64, "h": 8, "w": 8}
    bulk: ClassVar = {"n": 2, "c": 67, "out": 70, "h": 45, "w": 51, **_3X3}
    plentiful: ClassVar = {"c": 4, "out": 8, "h": 16, "w": 16}
    longest: ClassVar = {"kh": 1025, "kw": 1025, "groups": 1400}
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
    layers: ClassVar = {
        "resnet-stem": _layer(1, 3, 64, 224, 7, stride=2) | {"h": 112},
        "resnet-3x3": _layer(1, 64, 64, 56, 3),
        "resnet-strided": _layer(2, 128, 128, 28, 3, stride=2),
        "resnet-shortcut": _layer(1, 256, 512, 28, 1, stride=2),
        "resnet-deep": _layer(2, 512, 128, 7, 3),
        "resnet-256": _layer(1, 256, 256, 14, 3),
        "resnet-reduce": _layer(2, 2048, 512, 7, 1),
        "resnext-grouped": _layer(2, 8, 8, 14, 3, groups=32),
        "mobilenet-expand": _layer(8, 96, 576, 7, 1),
        "mobilenet-depthwise": _layer(1, 1, 1, 56, 3, groups=96, stride=2),
        "mobilenet-5x5": _layer(2, 1, 1, 7, 5, groups=960),
        "mobilenet-squeeze": _layer(32, 256, 1024, 1, 1, bias=True),
        "unet-3x3": _layer(1, 128, 128, 64, 3, bias=True),
        "unet-head": _layer(1, 16, 2, 128, 1, bias=True),
        "vit-patches": _layer(1, 3, 192, 224, 16, stride=16, padding=0, bias=True),
    }
    other_layers: ClassVar = {
        "resnet-bottleneck": _layer(2, 64, 64, 56, 1),
        "resnet-expand": _layer(1, 512, 2048, 4, 1),
        "resnet-middle": _layer(4, 128, 256, 28, 1),
        "resnet-last": _layer(1, 512, 512, 7, 3, stride=2, bias=True),
        "resnet-batch": _layer(32, 32, 32, 8, 3),
        "resnet-image": _layer(1, 3, 8, 224, 7, stride=2),
        "mobilenet-stem": _layer(1, 3, 16, 224, 3, stride=2),
        "mobilenet-3x3": _layer(4, 1, 1, 28, 3, groups=144),
        "mobilenet-down": _layer(1, 1, 1, 28, 5, groups=240, stride=2, bias=True),
        "convnext-depthwise": _layer(1, 1, 1, 14, 7, groups=384, bias=True),
        "convnext-down": _layer(1, 96, 192, 28, 2, stride=2, padding=0, bias=True),
        "inception-5x5": _layer(1, 64, 64, 14, 5),
    }
    conditions: ClassVar = {
        "kernel": _windows.kernels((3, 3), (1, 1), (5, 5), (7, 7), (2, 2), (1, 3), (3, 1)),
        "stride": each("stride", 1, 2) | {"stride=1x3": {"stride": (1, 3)}},
        "layout": BY_LAYOUT,
        "padding": _windows.PADDING_CLASSES,
        "channels": each("c", 3, 16, 19)
        | {
            "gray": {"c": 1},
            "depthwise": {"c": 1, "groups": 24},
            "grouped": {"c": 4, "groups": 2},
        },
        "outputs": {f"out={count}": _outputs(count) for count in (4, 16, 19)},
        "image": _windows.IMAGE_CLASSES,
        "batch": each("n", 2, 1),
        "dilation": each("dilation", 1, 2),
        "bias": each("bias", True, False),
    }
    crossed: ClassVar = ("kernel", "stride", "layout", "padding", "channels")
    corners: ClassVar = {
        "pointwise-strided": _1X1 | {"stride": (2, 3)},
        # A stride that divides the image lets a library gather the pixels first.
        "pointwise-halving-nhwc": _layer(2, 3, 16, 8, 1, stride=2, layout="NHWC"),
        "pointwise-halving-image-nhwc": _layer(2, 7, 4, 32, 1, stride=2, layout="NHWC"),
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

    @property
    def long_axes(self) -> tuple[str, ...]:
        return ("n", "c", "out", "h", "w", "groups")

    def arrange(self, s: Settings) -> tuple[Shapes, Attrs]:
        out = s["out"] * s["groups"]
        shapes = {
            "x": _windows.fitting_image(s, s["c"] * s["groups"]),
            "weight": (out, s["c"], s["kh"], s["kw"]),
        }
        attrs = {name: s[name] for name in self.options if name != "bias"}
        return shapes | ({"bias": (out,)} if s["bias"] else {}), attrs


DECLARED = (Conv2d(),)
