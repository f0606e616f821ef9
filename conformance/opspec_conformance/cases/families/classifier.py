"""linear, softmax, cross_entropy and global_avg_pool2d."""

from collections.abc import Iterator
from typing import ClassVar

from opspec.spec.dtypes import Array
from opspec.spec.layout import image_shape
from opspec.spec.op import Attrs
from opspec_conformance.cases.family import LAYOUTS, Family, Settings, Shapes


class Linear(Family):
    op = "linear"
    exact = True
    sizes: ClassVar = {"n": 3, "c": 7, "out": 5}
    small: ClassVar = {"c": 2, "out": 2}
    ragged: ClassVar = {"n": 19, "c": 131, "out": 37}
    aligned: ClassVar = {"n": 16, "c": 64, "out": 32}
    bulk: ClassVar = {"n": 301, "c": 1030, "out": 515}
    plentiful: ClassVar = {"n": 32, "c": 16, "out": 32}
    options: ClassVar = {"bias": (True, False), "rank": (2, 3, 4)}
    variants: ClassVar = {"plain": {}, "rank3": {"rank": 3}, "nobias": {"bias": False}}
    corners: ClassVar = {"square": {"n": 6, "c": 6, "out": 6}}

    def arrange(self, s: Settings) -> tuple[Shapes, Attrs]:
        shapes = {"x": (s["n"], *(2, 3)[: s["rank"] - 2], s["c"]), "weight": (s["out"], s["c"])}
        return shapes | ({"bias": (s["out"],)} if s["bias"] else {}), {}


class Softmax(Family):
    op = "softmax"
    sizes: ClassVar = {"n": 3, "w": 7}
    small: ClassVar = {"n": 2, "w": 2}
    ragged: ClassVar = {"n": 5, "w": 131}
    aligned: ClassVar = {"n": 4, "w": 64}
    bulk: ClassVar = {"n": 301, "w": 1001}
    plentiful: ClassVar = {"n": 2048, "w": 4}
    options: ClassVar = {"axis": (-1, 0, 1, -2, 2), "rank": (2, 4, 1, 3)}
    variants: ClassVar = {"plain": {}, "middle": {"rank": 3, "axis": 1}, "first": {"axis": 0}}
    corners: ClassVar = {f"rank4-axis{axis}": {"rank": 4, "axis": axis} for axis in (0, 1, 2, -3)}

    def arrange(self, s: Settings) -> tuple[Shapes, Attrs]:
        shape = (s["n"], s["w"], 2, 3)[: s["rank"]] if s["rank"] > 1 else (s["w"],)
        return {"x": shape}, {"axis": s["axis"]}

    def aimed_at_rounding(self) -> Iterator[tuple[str, Settings, dict[str, str]]]:
        # Close logits leave `exp` itself as the main source of error.
        yield "close", {}, {"x": "positive"}
        yield "pairs", {"w": 2}, {"x": "positive"}
        yield "pairs-middle", {"w": 2, "rank": 3, "axis": 1}, {"x": "positive"}
        yield "pairs-first", {"n": 2, "w": 2048, "axis": 0}, {"x": "positive"}


class CrossEntropy(Family):
    op = "cross_entropy"
    sizes: ClassVar = {"n": 5, "c": 7}
    small: ClassVar = {"n": 2, "c": 2}
    ragged: ClassVar = {"n": 19, "c": 131}
    aligned: ClassVar = {"n": 16, "c": 64}
    bulk: ClassVar = {"n": 301, "c": 1001}
    plentiful: ClassVar = {"n": 1024, "c": 4}
    options: ClassVar = {"labels": ("int64", "int32")}

    def arrange(self, s: Settings) -> tuple[Shapes, Attrs]:
        return {"logits": (s["n"], s["c"]), "labels": (s["n"],)}, {}

    def dtype_of(self, name: str, s: Settings, dtype: str) -> str:
        return str(s["labels"]) if name == "labels" else dtype

    def adjust(self, arrays: dict[str, Array], s: Settings) -> None:
        arrays["labels"] %= s["c"]
        arrays["labels"][:1] = s["c"] - 1  # a narrow index type shows on the last class
        if s.get("learnt"):
            arrays["labels"][:] = arrays["logits"].argmax(1)

    def aimed_at_rounding(self) -> Iterator[tuple[str, Settings, dict[str, str]]]:
        # A small loss is mostly the logarithm of the sum, and shows the error of `exp`.
        yield "learnt", {"learnt": True}, {}
        yield "close", {}, {"logits": "positive"}


class GlobalAvgPool2d(Family):
    op = "global_avg_pool2d"
    sizes: ClassVar = {"n": 2, "c": 3, "h": 5, "w": 7}
    small: ClassVar = {"c": 2, "w": 2}
    ragged: ClassVar = {"c": 37, "h": 7, "w": 19}
    aligned: ClassVar = {"c": 32, "h": 8, "w": 16}
    bulk: ClassVar = {"n": 1, "c": 3, "h": 512, "w": 515}
    plentiful: ClassVar = {"n": 4, "c": 256, "h": 1, "w": 7}
    options: ClassVar = {"layout": LAYOUTS}
    variants: ClassVar = {"plain": {}, "nhwc": {"layout": "NHWC"}}

    def arrange(self, s: Settings) -> tuple[Shapes, Attrs]:
        shape = image_shape(s["n"], s["c"], (s["h"], s["w"]), s["layout"])
        return {"x": shape}, {"layout": s["layout"]}


DECLARED = (Linear(), Softmax(), CrossEntropy(), GlobalAvgPool2d())
