from typing import ClassVar

from opspec.spec.op import Attrs
from opspec_conformance.cases.family import Family, Settings, Shapes, each

_CORNERS: dict[str, Settings] = {
    "limit": {"widths": "limit"},
    "axis": {"widths": "axis"},
    "wide": {"widths": "wide"},
    "single": {"h": 1, "w": 1},
    "square": {"h": 4, "w": 4, "widths": "width"},
}
_MODES = ("constant", "reflect", "edge", "wrap")


def _image(n: int, c: int, h: int, w: int, widths: str, mode: str) -> Settings:
    return {"n": n, "c": c, "h": h, "w": w, "widths": widths, "mode": mode}


class Pad(Family):
    op = "pad"
    exact = True
    # "extra" widens the last axis's padding.
    sizes: ClassVar = {"n": 2, "c": 3, "h": 5, "w": 7, "extra": 1}
    small: ClassVar = {"h": 2, "w": 2}
    ragged: ClassVar = {"c": 5, "h": 9, "w": 71}
    aligned: ClassVar = {"c": 4, "h": 8, "w": 64}
    blocked: ClassVar = {"c": 16, "h": 8, "w": 32}
    bulk: ClassVar = {"c": 9, "h": 131, "w": 259}
    plentiful: ClassVar = {"c": 8, "h": 16, "w": 16}
    options: ClassVar = {
        "mode": _MODES,
        "widths": (
            *("uneven", "every", "even", "height", "width", "nhwc", "none"),
            *("limit", "axis", "wide", "crop", "shift", "crop-all"),
        ),
        "value": (0.0, 0.1, -2.5, float("-inf"), float("nan"), 1e30),
        "rank": (4, 2, 1, 3, 5, 0, 6),
    }
    variants: ClassVar = {
        "plain": {"value": 0.1},
        "reflect": {"mode": "reflect"},
        "edge": {"mode": "edge"},
        "wrap": {"mode": "wrap"},
        "crop": {"widths": "shift"},
    }
    layers: ClassVar = {
        "resnet-reflect": _image(1, 128, 64, 64, "even", "reflect"),
        "resnet-reflect-nhwc": _image(1, 64, 64, 128, "nhwc", "reflect"),
        "mobilenet-same": _image(1, 32, 112, 112, "uneven", "constant"),
        "mobilenet-same-nhwc": _image(2, 14, 14, 576, "nhwc", "constant"),
        "unet-edge": _image(1, 3, 256, 256, "even", "edge"),
        "unet-edge-nhwc": _image(1, 32, 32, 256, "nhwc", "edge"),
        "unet-wrap": _image(2, 512, 16, 16, "even", "wrap"),
        "unet-wrap-nhwc": _image(1, 64, 64, 64, "nhwc", "wrap"),
        "unet-crop": _image(1, 64, 64, 64, "shift", "constant"),
        "lm-causal": _image(1, 2, 256, 512, "width", "constant") | {"rank": 3},
    }
    forms: ClassVar = ("rank", "mode")
    conditions: ClassVar = {
        "mode": each("mode", *_MODES),
        "widths": each("widths", "uneven", "even", "height", "width", "nhwc", "every", "limit"),
        "rank": each("rank", 4, 3, 5, 2),
        "row": each("w", 7, 32, 67),
        "channels": each("c", 3, 1, 16),
        "batch": each("n", 2, 1),
    }
    crossed: ClassVar = ("mode", "widths", "rank")
    corners: ClassVar = {
        f"{mode}-{label}": {"mode": mode, **settings}
        for mode in _MODES[1:]
        for label, settings in _CORNERS.items()
    }

    @property
    def long_axes(self) -> tuple[str, ...]:
        return ("n", "c", "h", "w")

    @property
    def sides(self) -> list[Settings]:
        return [{"widths": "width"}, {"widths": "nhwc"}]

    def arrange(self, s: Settings) -> tuple[Shapes, Attrs]:
        h, w, extra, none = s["h"], s["w"], s["extra"], (0, 0)
        last_four = {
            "uneven": (none, none, (1, 2), (3, extra)),
            "every": ((1, 0), (2, 1), (0, 2), (1, extra + 1)),
            "even": (none, none, (1, 1), (extra, extra)),
            "height": (none, none, (2, 1), none),
            "width": (none, none, none, (1, extra + 1)),
            "nhwc": (none, (2, 1), (1, extra), none),
            "none": (none,) * 4,
            "limit": (none, none, (h - 1, 0), (1, w - 1)),
            "axis": (none, none, (0, h), (w, 1)),
            "wide": (none, none, (2 * h + 1, h + 1), (w + 2, 3 * w + extra)),
            "crop": (none, (0, -1), (-1, -2), (-2, 0)),
            "shift": (none, none, (2, -1), (-1, extra + 1)),
            "crop-all": (none, none, (-h, 1), (0, -w)),
        }[s["widths"]]
        start = 6 - s["rank"]
        shape = (2, 1, s["n"], s["c"], h, w)[start:]
        widths = (none, (0, 1), *last_four)[start:]
        return {"x": shape}, {"widths": widths, "mode": s["mode"], "value": s["value"]}


DECLARED = (Pad(),)
