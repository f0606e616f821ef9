import math
from collections.abc import Iterator
from typing import Any, ClassVar

from opspec.ops._resampling import COORDINATES, ROUNDINGS
from opspec.spec.layout import image_shape
from opspec.spec.op import Attrs
from opspec_conformance.cases.family import BY_LAYOUT, LAYOUTS, Family, Settings, Shapes, each

_BILINEAR = {"mode": "bilinear"}
_CORNERS = _BILINEAR | {"coordinates": "align_corners"}
# Places fall on whole numbers when one axis is doubled, and on halves when the other is halved.
_TIES = {"h": 5, "w": 8, "factor": (2, 0.5)}
_GEOMETRIES: dict[str, Settings] = {
    "ties": _TIES,
    "ties-across": {"h": 8, "w": 5, "factor": (0.5, 2)},
    "uneven": {"h": 7, "w": 11, "factor": (1.9, 0.7)},
    "scaled": {"h": 7, "w": 11, "factor": (1.7, 0.6), "scaled": True},
    "one-output": {"factor": (0.2, 0.2)},
}


def _image(n: int, c: int, side: int, factor: float, **others: object) -> Settings:
    return {"n": n, "c": c, "h": side, "w": side, "factor": (factor, factor), **others}


def _conventions() -> dict[str, Settings]:
    """Each convention on each geometry that tells it from the others."""
    ways = {"bilinear": _BILINEAR} | {name: {"rounding": name} for name in ROUNDINGS}
    return {
        f"{way}-{coordinates}-{label}": settings | geometry | {"coordinates": coordinates}
        for way, settings in ways.items()
        for coordinates in COORDINATES
        for label, geometry in _GEOMETRIES.items()
        if coordinates != "pytorch_half_pixel" or label in ("one-output", "uneven")
        if coordinates != "half_pixel_symmetric" or label == "scaled"
        if label != "ties-across" or way == "bilinear"
    }


class Resize(Family):
    op = "resize"
    sizes: ClassVar = {"n": 2, "c": 3, "h": 5, "w": 7}
    small: ClassVar = {"h": 2, "w": 2}
    ragged: ClassVar = {"c": 19, "h": 5, "w": 37}
    aligned: ClassVar = {"c": 16, "h": 4, "w": 32}
    blocked: ClassVar = {"c": 32, "h": 8, "w": 8}
    bulk: ClassVar[dict[str, Any]] = {"n": 2, "c": 5, "h": 131, "w": 137, **_BILINEAR}
    plentiful: ClassVar = {"c": 6, "h": 11, "w": 13}
    options: ClassVar = {
        "mode": ("nearest", "bilinear"),
        "coordinates": (None, *COORDINATES),
        "rounding": tuple(ROUNDINGS),
        # The result's size is the input's times these, rounded down.
        "factor": ((2, 2), (1.7, 0.6), (0.5, 3), (1, 1.3), (0.3, 0.5), (4, 1)),
        # Whether the factors are passed as `scale`.
        "scaled": (False, True),
        "layout": LAYOUTS,
    }
    forms: ClassVar = ("layout", "mode")
    variants: ClassVar = {
        "plain": {"factor": (2, 1.3)},
        "bilinear": _BILINEAR | {"factor": (1.7, 0.6)},
        "corners-nhwc": _CORNERS | {"factor": (0.8, 2), "layout": "NHWC"},
        "exact-nhwc": {
            "coordinates": "half_pixel",
            "rounding": "round_prefer_ceil",
            "factor": (0.5, 1.5),
            "layout": "NHWC",
        },
        "doubling": _BILINEAR,
    }
    layers: ClassVar = {
        "yolo-neck": _image(1, 128, 20, 2),
        "unet-up": _image(1, 32, 32, 2, **_CORNERS),
        "segformer-head": _image(1, 64, 8, 8, **_BILINEAR),
        "image-input": _image(1, 3, 250, 0.897, **_BILINEAR),
    }
    other_layers: ClassVar = {
        "fpn-odd": _image(2, 64, 13, 1.93),
        "deeplab-logits": _image(1, 21, 17, 7.6, **_CORNERS),
        "deeplab-pooled": _image(2, 64, 1, 33, **_BILINEAR),
        "pspnet-pyramid": _image(2, 32, 6, 10, **_BILINEAR),
        "hrnet-fuse": _image(2, 32, 7, 8),
        "mask-down": _image(4, 1, 224, 0.125),
    }
    conditions: ClassVar = {
        "way": {
            "nearest": {},
            "nearest-exact": {"coordinates": "half_pixel", "rounding": "round_prefer_ceil"},
            "bilinear": _BILINEAR,
            "corners": _CORNERS,
        },
        "factor": {
            f"by={h}x{w}": {"factor": (h, w)}
            for h, w in ((2, 2), (1, 1), (0.5, 0.5), (3, 3), (1, 2), (1.7, 1.3), (0.3, 0.7))
        },
        "layout": BY_LAYOUT,
        "channels": each("c", 3, 1, 16, 19),
        "image": {"odd": {}, "square": {"h": 8, "w": 8}, "wide": {"h": 4, "w": 70}},
        "batch": each("n", 2, 1),
    }
    crossed: ClassVar = ("way", "factor", "layout")
    corners: ClassVar = _conventions() | {
        "one-input": _CORNERS | {"h": 1, "w": 1, "factor": (3, 4)},
        "square": _BILINEAR | {"c": 4, "h": 4, "w": 4, "factor": (1, 1.5)},
        # In float32, 41 times 1 / 41 is less than 1.
        "inexact-factor": {"h": 2, "w": 2, "factor": (41, 47)},
        # A kernel may copy, or halve each index, when it sees these sizes.
        "scaled-to-same": {"factor": (1.15, 1.1), "scaled": True},
        "scaled-to-same-bilinear": _BILINEAR | {"factor": (1.15, 1.1), "scaled": True},
        "scaled-to-double": {"factor": (2.15, 2.1), "scaled": True},
        "scaled-large": {"h": 67, "w": 71, "c": 1, "factor": (1.01, 2.01), "scaled": True},
        "long-sums": {"h": 1, "w": 2, "factor": (40, 32)},
        "long-sums-bilinear": _BILINEAR | {"h": 1, "w": 2, "factor": (40, 32)},
    }

    def arrange(self, s: Settings) -> tuple[Shapes, Attrs]:
        old = s["h"], s["w"]
        size = tuple(max(math.floor(old[i] * s["factor"][i]), 1) for i in (0, 1))
        attrs = {name: s[name] for name in ("mode", "coordinates", "rounding", "layout")}
        attrs |= {"size": size, "scale": s["factor"] if s["scaled"] else None}
        return {"x": image_shape(s["n"], s["c"], old, s["layout"])}, attrs

    def aimed(self) -> Iterator[tuple[str, Settings, dict[str, str]]]:
        # An input's gradient stalls if its many outputs are added up in a half type.
        stretched = {"n": 1, "c": 1, "h": 1, "w": 2, "factor": (1, 2100)}
        yield "stretched", stretched, {"grad": "positive"}
        yield "stretched-bilinear", stretched | _BILINEAR, {"grad": "positive"}


DECLARED = (Resize(),)
