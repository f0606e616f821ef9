"""What the families of convolution and pooling share."""

from typing import ClassVar

from opspec.spec.layout import image_shape
from opspec.spec.op import Attrs
from opspec_conformance.cases.family import (
    BY_LAYOUT,
    LAYOUTS,
    Family,
    Levels,
    Settings,
    Shapes,
    each,
)

PADDINGS = (0, (1, 0), 1, "same", ((0, 1), (1, 0)), "full", "valid", ((2, 0), (0, 1)), (2, 1))
STRIDES = ((2, 1), (2, 3), (1, 2), 2)
DILATIONS = (1, (1, 2), (3, 2), 2)


def kernels(*shapes: tuple[int, int]) -> Levels:
    return {f"{kh}x{kw}": {"kh": kh, "kw": kw} for kh, kw in shapes}


def _centred(s: Settings) -> Settings:
    """The padding that keeps an image's size, or 1 where that takes none."""
    amounts = s["kh"] // 2, s["kw"] // 2
    return {"padding": amounts if any(amounts) else 1}


PADDING_CLASSES: Levels = {
    "unpadded": {},
    "padded": _centred,
    "uneven": lambda s: {"padding": ((0, 1), (0, int(s["kw"] > 1)))},
}
IMAGE_CLASSES: Levels = {
    "odd": {"h": 9, "w": 7},
    "square": {"h": 8, "w": 8},
    "wide": {"h": 7, "w": 34},
}


def window(n: int, c: int, side: int, kernel: int, **others: object) -> Settings:
    """The settings of a layer with a square image and a square kernel."""
    return {"n": n, "c": c, "h": side, "w": side, "kh": kernel, "kw": kernel, **others}


def fitting_image(s: Settings, channels: int) -> tuple[int, ...]:
    """The input's shape, grown where the kernel would not fit."""
    dilation, size = s.get("dilation", 1), []
    for i, (length, kernel) in enumerate(((s["h"], s["kh"]), (s["w"], s["kw"]))):
        span = (dilation if isinstance(dilation, int) else dilation[i]) * (kernel - 1) + 1
        grows = 0 < length < span and not s.get("tight")
        size.append(span + length - 1 if grows else length)
    return image_shape(s["n"], channels, size, s["layout"])


_CEIL = {"ceil_mode": True, "stride": 2}


class Pool(Family):
    sizes: ClassVar = {"n": 2, "c": 3, "h": 8, "w": 7, "kh": 3, "kw": 2}
    small: ClassVar = {"kw": 2, "w": 2}
    ragged: ClassVar = {"c": 19, "h": 11, "w": 71}
    aligned: ClassVar = {"c": 16, "h": 8, "w": 64, "kh": 2, "kw": 2}
    blocked: ClassVar = {"c": 64, "h": 8, "w": 8, "kh": 2, "kw": 2}
    bulk: ClassVar = {"n": 2, "c": 9, "h": 131, "w": 259}
    plentiful: ClassVar = {"c": 8, "h": 18, "w": 20}
    options: ClassVar = {
        "stride": (None, *STRIDES, 1),
        "padding": PADDINGS,
        "ceil_mode": (False, True),
        "layout": LAYOUTS,
    }
    variants: ClassVar = {
        "plain": {},
        "nhwc": {"layout": "NHWC", "stride": (2, 1), "padding": (1, 0)},
        "overlap": {"stride": 1},
        "resnet": {"kh": 3, "kw": 3, "stride": 2, "padding": 1},
        "ceil": {"stride": (2, 3), "padding": 1, "ceil_mode": True},
    }
    corners: ClassVar = {
        "ceil-drops-row": _CEIL | {"h": 6, "w": 7, "kh": 1, "kw": 1},
        "ceil-drops-column": _CEIL | {"h": 7, "w": 6, "kh": 1, "kw": 1, "layout": "NHWC"},
        "ceil-drops-padded": _CEIL | {"h": 5, "w": 3, "kh": 2, "kw": 2, "padding": 1},
        "ceil-overhangs": _CEIL | {"h": 6, "w": 9, "kh": 3, "kw": 4},
        "ceil-overhangs-padding": _CEIL | {"h": 9, "w": 8, "kh": 7, "stride": 3, "padding": (3, 1)},
        "ceil-kernel-past-input": _CEIL | {"h": 2, "w": 5, "tight": True},
        "whole-image": {"h": 5, "w": 4, "kh": 5, "kw": 4},
        "kernel-past-input": {"h": 2, "w": 1, "kw": 3, "padding": 1, "tight": True},
        "same-uneven": {"h": 5, "w": 5, "kh": 2, "kw": 3, "stride": 3, "padding": "same"},
        "same-clamped": {"h": 8, "w": 6, "kh": 1, "kw": 2, "stride": (4, 3), "padding": "same"},
        "halving": {"h": 8, "w": 6, "kh": 2, "kw": 2},
    }

    layers: ClassVar = {
        "resnet-stem": window(1, 64, 112, 3, stride=2, padding=1) | {"h": 56},
        "unet-down": window(1, 128, 64, 2),
        "unet-image": window(1, 4, 256, 2),
        "resnet-head": window(2, 2048, 7, 7),
        "inception-branch": window(2, 256, 14, 3, stride=1, padding=1),
        "googlenet-ceil": window(1, 192, 28, 3, stride=2) | {"ceil_mode": True},
    }
    other_layers: ClassVar = {
        "resnet-image": window(1, 16, 112, 3, stride=2, padding=1),
        "vgg-batch": window(8, 256, 8, 2),
        "inception-same": window(2, 64, 28, 3, stride=2, padding="same"),
        "yolo-pyramid": window(1, 64, 13, 5, stride=1, padding=2),
    }
    conditions: ClassVar = {
        "kernel": kernels((2, 2), (3, 3), (1, 1), (5, 5), (1, 3), (2, 1)),
        "stride": {"tiled": {}, **each("stride", 1, 2)},
        "layout": BY_LAYOUT,
        "padding": PADDING_CLASSES,
        "channels": each("c", 3, 32, 19),
        "image": IMAGE_CLASSES,
        "batch": each("n", 2, 1),
        "rounding": {"floor": {}, "ceil": {"ceil_mode": True}},
    }
    crossed: ClassVar = ("kernel", "stride", "layout", "padding", "channels")

    @property
    def long_axes(self) -> tuple[str, ...]:
        return ("n", "c", "h", "w")

    def arrange(self, s: Settings) -> tuple[Shapes, Attrs]:
        attrs = {name: s[name] for name in self.options}
        return {"x": fitting_image(s, s["c"])}, attrs | {"kernel": (s["kh"], s["kw"])}
