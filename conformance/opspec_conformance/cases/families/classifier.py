"""linear, softmax, cross_entropy and global_avg_pool2d."""

from collections.abc import Iterator
from typing import ClassVar

from opspec.spec.dtypes import Array
from opspec.spec.layout import image_shape
from opspec.spec.op import Attrs
from opspec_conformance.cases.family import BY_LAYOUT, LAYOUTS, Family, Settings, Shapes, each

# A row that a kernel takes in several blocks, even if those have 8,192 elements.
_MANY_BLOCKS = 10_000


class Linear(Family):
    op = "linear"
    exact = multiplies = True
    sizes: ClassVar = {"n": 3, "c": 7, "out": 5}
    small: ClassVar = {"c": 2, "out": 2}
    ragged: ClassVar = {"n": 19, "c": 131, "out": 37}
    aligned: ClassVar = {"n": 16, "c": 64, "out": 32}
    blocked: ClassVar = {"n": 128, "c": 256, "out": 128}
    bulk: ClassVar = {"n": 301, "c": 1030, "out": 515}
    plentiful: ClassVar = {"n": 32, "c": 16, "out": 32}
    options: ClassVar = {"bias": (True, False), "rank": (2, 3, 4)}
    variants: ClassVar = {"plain": {}, "rank3": {"rank": 3}, "nobias": {"bias": False}}
    corners: ClassVar = {"square": {"n": 6, "c": 6, "out": 6}}
    inner_sizes: ClassVar = {"tokens": 2}
    layers: ClassVar = {
        "resnet-head": {"n": 8, "c": 2048, "out": 1000},
        "mobilenet-head": {"n": 32, "c": 576, "out": 1024},
        "vit-qkv": {"rank": 3, "n": 1, "tokens": 197, "c": 384, "out": 1152},
        "vit-projection": {"rank": 3, "n": 2, "tokens": 64, "c": 768, "out": 768},
        "lm-up": {"n": 1024, "c": 256, "out": 1024, "bias": False},
        "lm-down": {"rank": 3, "n": 2, "tokens": 32, "c": 4096, "out": 256, "bias": False},
        "lm-decode": {"n": 1, "c": 1024, "out": 1024, "bias": False},
        "lm-vocabulary": {"n": 16, "c": 64, "out": 32000, "bias": False},
        "lm-router": {"n": 4096, "c": 128, "out": 32},
        "mlp": {"n": 128, "c": 512, "out": 512},
    }
    other_layers: ClassVar = {
        "vit-up": {"n": 1, "c": 512, "out": 3072},
        "vit-down": {"n": 16, "c": 3072, "out": 128},
        "lm-batch": {"rank": 3, "n": 8, "tokens": 128, "c": 512, "out": 512},
    }
    forms: ClassVar = ("rank", "bias")
    conditions: ClassVar = {
        "rows": each("n", 3, 1, 16, 67, 256),
        "depth": each("c", 7, 1, 64, 131, 512),
        "columns": each("out", 5, 1, 32, 37, 256),
        "rank": each("rank", 2, 3, 4),
        "bias": each("bias", True, False),
    }
    crossed: ClassVar = ("rows", "depth", "columns", "bias")

    def arrange(self, s: Settings) -> tuple[Shapes, Attrs]:
        shapes = {
            "x": (s["n"], *(s["tokens"], 3)[: s["rank"] - 2], s["c"]),
            "weight": (s["out"], s["c"]),
        }
        return shapes | ({"bias": (s["out"],)} if s["bias"] else {}), {}


class Softmax(Family):
    op = "softmax"
    sizes: ClassVar = {"n": 3, "w": 7}
    small: ClassVar = {"n": 2, "w": 2}
    ragged: ClassVar = {"n": 5, "w": 131}
    aligned: ClassVar = {"n": 4, "w": 64}
    blocked: ClassVar = {"n": 8, "w": 1024}
    bulk: ClassVar = {"n": 301, "w": 1001}
    plentiful: ClassVar = {"n": 2048, "w": 4}
    options: ClassVar = {"axis": (-1, 0, 1, -2, 2), "rank": (2, 4, 1, 3)}
    variants: ClassVar = {"plain": {}, "middle": {"rank": 3, "axis": 1}, "first": {"axis": 0}}
    corners: ClassVar = {f"rank4-axis{axis}": {"rank": 4, "axis": axis} for axis in (0, 1, 2, -3)}
    inner_sizes: ClassVar = {"rows": 2, "columns": 3}
    layers: ClassVar = {
        "resnet-classes": {"n": 64, "w": 1000},
        "unet-classes": {"rank": 4, "n": 1, "w": 21, "rows": 64, "columns": 64, "axis": 1},
        "unet-classes-nhwc": {"rank": 4, "n": 1, "w": 64, "rows": 64, "columns": 21},
        "vit-attention": {"rank": 4, "n": 1, "w": 3, "rows": 197, "columns": 197},
        "lm-attention": {"rank": 4, "n": 2, "w": 8, "rows": 128, "columns": 128},
        "lm-context": {"rank": 3, "n": 4, "w": 16, "rows": 2048},
        "lm-vocabulary": {"n": 4, "w": 32000},
        "lm-odd-vocabulary": {"n": 2, "w": 50257},
        "lm-router": {"n": 4096, "w": 32},
    }
    other_layers: ClassVar = {
        "vit-windows": {"rank": 3, "n": 16, "w": 64, "rows": 64},
        "lm-512": {"n": 256, "w": 512},
        "lm-4096": {"n": 32, "w": 4096},
    }
    forms: ClassVar[tuple[str, ...]] = ("rank", "axis")
    conditions: ClassVar = {
        "first": each("n", 3, 1, 32, 67),
        "second": each("w", 7, 1, 32, 131, 256),
        "rank": each("rank", 2, 3, 4),
        "axis": each("axis", -1, 0, 1),
        "inner": {"odd": {}, "one": {"rows": 1, "columns": 1}, "even": {"rows": 4, "columns": 2}},
    }
    crossed: ClassVar = ("first", "second", "axis")

    @property
    def sides(self) -> list[Settings]:
        return [{"rank": 2, "axis": axis} for axis in (1, 0)]

    def arrange(self, s: Settings) -> tuple[Shapes, Attrs]:
        sizes = s["n"], s["w"], s["rows"], s["columns"]
        shape = sizes[: s["rank"]] if s["rank"] > 1 else (s["w"],)
        return {"x": shape}, {"axis": s["axis"]}

    def aimed(self) -> Iterator[tuple[str, Settings, dict[str, str]]]:
        yield "all-low", {}, {"x": "low"}
        yield "left-padded", {"n": 2, "w": _MANY_BLOCKS}, {"x": "left-padded"}

    def aimed_at_rounding(self) -> Iterator[tuple[str, Settings, dict[str, str]]]:
        # Close logits leave `exp` itself as the main source of error.
        yield "close", {}, {"x": "positive"}
        yield "pairs", {"w": 2}, {"x": "positive"}
        yield "pairs-middle", {"w": 2, "rank": 3, "axis": 1}, {"x": "positive"}
        yield "pairs-first", {"n": 2, "w": 2048, "axis": 0}, {"x": "positive"}
        # In a long row, rounding explains several percent, unless a single logit counts.
        for rows, length in ((64, 197), (8, 1024), (2, 4096)):
            yield f"masked-{length}", {"n": rows, "w": length}, {"x": "masked"}


class CrossEntropy(Family):
    op = "cross_entropy"
    sizes: ClassVar = {"n": 5, "c": 7}
    small: ClassVar = {"n": 2, "c": 2}
    ragged: ClassVar = {"n": 19, "c": 131}
    aligned: ClassVar = {"n": 16, "c": 64}
    blocked: ClassVar = {"n": 8, "c": 1024}
    bulk: ClassVar = {"n": 301, "c": 1001}
    plentiful: ClassVar = {"n": 1024, "c": 4}
    options: ClassVar = {"labels": ("int64", "int32")}
    layers: ClassVar = {
        "resnet-classes": {"n": 256, "c": 1000},
        "unet-pixels": {"n": 16384, "c": 21},
        "lm-characters": {"n": 1024, "c": 256},
        "lm-vocabulary": {"n": 8, "c": 32000},
        "lm-odd-vocabulary": {"n": 4, "c": 50257, "labels": "int32"},
    }
    forms: ClassVar = ("labels",)
    conditions: ClassVar = {
        "rows": each("n", 5, 1, 32, 67),
        "classes": each("c", 7, 1, 2, 32, 131, 256),
        "labels": each("labels", "int64", "int32"),
    }

    def arrange(self, s: Settings) -> tuple[Shapes, Attrs]:
        return {"logits": (s["n"], s["c"]), "labels": (s["n"],)}, {}

    def dtype_of(self, name: str, s: Settings, dtype: str) -> str:
        return str(s["labels"]) if name == "labels" else dtype

    def adjust(self, arrays: dict[str, Array], s: Settings) -> None:
        arrays["labels"] %= s["c"]
        arrays["labels"][:1] = s["c"] - 1  # a narrow index type shows on the last class
        if s.get("learnt"):
            arrays["labels"][:] = arrays["logits"].argmax(1)

    def aimed(self) -> Iterator[tuple[str, Settings, dict[str, str]]]:
        yield "all-low", {}, {"logits": "low"}
        yield "left-padded", {"n": 1, "c": _MANY_BLOCKS}, {"logits": "left-padded"}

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
    blocked: ClassVar = {"c": 128, "h": 8, "w": 8}
    bulk: ClassVar = {"n": 1, "c": 3, "h": 512, "w": 515}
    plentiful: ClassVar = {"n": 4, "c": 256, "h": 1, "w": 7}
    options: ClassVar = {"layout": LAYOUTS}
    variants: ClassVar = {"plain": {}, "nhwc": {"layout": "NHWC"}}
    layers: ClassVar = {
        "resnet-head": {"n": 2, "c": 2048, "h": 7, "w": 7},
        "mobilenet-squeeze": {"n": 8, "c": 120, "h": 14, "w": 14},
        "unet-64": {"n": 1, "c": 128, "h": 64, "w": 64},
    }
    conditions: ClassVar = {
        "layout": BY_LAYOUT,
        "channels": each("c", 3, 1, 32, 37),
        "height": each("h", 5, 1, 8),
        "width": each("w", 7, 1, 16),
        "batch": each("n", 2, 1, 16),
    }

    def arrange(self, s: Settings) -> tuple[Shapes, Attrs]:
        shape = image_shape(s["n"], s["c"], (s["h"], s["w"]), s["layout"])
        return {"x": shape}, {"layout": s["layout"]}


DECLARED = (Linear(), Softmax(), CrossEntropy(), GlobalAvgPool2d())
