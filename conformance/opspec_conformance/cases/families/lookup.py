"""embedding and concat."""

from collections.abc import Iterator
from typing import ClassVar

from opspec.spec.dtypes import Array
from opspec.spec.op import Attrs
from opspec_conformance.cases.family import Family, Settings, Shapes, each


class Embedding(Family):
    op = "embedding"
    exact = True
    sizes: ClassVar = {"n": 5, "c": 7, "rows": 6}
    small: ClassVar = {"n": 3, "c": 2, "rows": 3}
    ragged: ClassVar = {"n": 19, "c": 131, "rows": 37}
    aligned: ClassVar = {"n": 16, "c": 64, "rows": 32}
    blocked: ClassVar = {"n": 128, "c": 128, "rows": 256}
    bulk: ClassVar = {"n": 1001, "c": 259, "rows": 1030}
    plentiful: ClassVar = {"n": 256, "c": 32, "rows": 64}
    options: ClassVar = {
        "padding_index": (None, 0, -1, 1),
        "rank": (2, 1, 0, 3),
        "indices": ("int64", "int32"),
    }
    variants: ClassVar = {"plain": {}, "padded": {"rank": 1, "padding_index": 0}}
    corners: ClassVar = {"square": {"rank": 1, "n": 6, "c": 6, "rows": 6}}
    inner_sizes: ClassVar = {"tokens": 2}
    layers: ClassVar = {
        "bert-words": {"n": 2, "tokens": 128, "rows": 30522, "c": 16, "padding_index": 0},
        "bert-segments": {"n": 4, "tokens": 128, "rows": 2, "c": 768},
        "gpt-positions": {"n": 1, "tokens": 197, "rows": 512, "c": 768},
        "lm-odd-vocabulary": {"n": 8, "tokens": 1, "rows": 50257, "c": 8, "indices": "int32"},
        # Past 3,072 indices, GPU kernels sort them before they add the gradients up.
        "lm-characters": {"n": 8, "tokens": 512, "rows": 256, "c": 64, "padding_index": 1},
    }
    other_layers: ClassVar = {
        "lm-large-vocabulary": {"n": 4, "tokens": 8, "rows": 128256, "c": 4},
        # Real tables are far larger than activations, so their flat offsets are too.
        "lm-large-table": {"n": 4, "tokens": 8, "rows": 32000, "c": 72},
    }
    forms: ClassVar = ("indices",)
    conditions: ClassVar = {
        "count": each("n", 5, 1, 67),
        "features": each("c", 7, 1, 64, 131),
        "rows": each("rows", 6, 2, 300),
        "padding": each("padding_index", None, 0, -1),
        "indices": each("indices", "int64", "int32"),
    }

    def arrange(self, s: Settings) -> tuple[Shapes, Attrs]:
        shapes = {"indices": (s["n"], s["tokens"], 3)[: s["rank"]], "weight": (s["rows"], s["c"])}
        return shapes, {"padding_index": s["padding_index"]}

    def dtype_of(self, name: str, s: Settings, dtype: str) -> str:
        return str(s["indices"]) if name == "indices" else dtype

    def adjust(self, arrays: dict[str, Array], s: Settings) -> None:
        indices, rows = arrays["indices"], len(arrays["weight"])
        indices %= rows
        # The last row shows a narrow index type, and the padding row must be met to be tested.
        indices.flat[:1] = rows - 1
        indices.flat[1:2] = (s["padding_index"] or 0) % rows

    def aimed(self) -> Iterator[tuple[str, Settings, dict[str, str]]]:
        # A frequent token's gradient stalls if it is held in a half type.
        yield "frequent", {"n": 2048, "rows": 2}, {"grad": "positive"}


class Concat(Family):
    op = "concat"
    # `c` is the first tensor's size along the axis, `n` that before it and `w` that after it.
    sizes: ClassVar = {"n": 2, "c": 3, "w": 5}
    small: ClassVar = {"n": 2}
    ragged: ClassVar = {"n": 3, "c": 19, "w": 37}
    aligned: ClassVar = {"n": 2, "c": 16, "w": 32}
    blocked: ClassVar = {"n": 2, "c": 64, "w": 64}
    bulk: ClassVar = {"n": 5, "c": 67, "w": 1003}
    plentiful: ClassVar = {"n": 8, "c": 8, "w": 32}
    options: ClassVar = {
        "axis": (1, 0, -1, 2, -2),
        "rank": (3, 4, 1, 2, 5),
        "count": (2, 3, 1, 9),
        "lengths": ("unequal", "equal", "first-empty", "second-empty"),
    }
    variants: ClassVar = {
        "plain": {},
        "last": {"axis": -1, "rank": 4, "count": 3},
        "first": {"axis": 0, "rank": 2},
    }
    # GPU kernels take the tensors in batches, of up to 128.
    corners: ClassVar = {
        "many": {"count": 131, "lengths": "equal", "c": 1},
        # A path for equal lengths must look at every tensor.
        "equal-ends": {"count": 3, "lengths": "equal", "odd": 1},
        "equal-but-last": {"count": 4, "lengths": "equal", "odd": 3},
        "empty-between": {"count": 3, "lengths": "second-empty"},
    }
    layers: ClassVar = {
        "unet-skip": {"rank": 4, "n": 1, "c": 64, "w": 2048, "lengths": "equal"},
        "unet-skip-nhwc": {"rank": 4, "axis": -1, "n": 32, "c": 64, "w": 32, "lengths": "equal"},
        "detector-levels": {"n": 2, "c": 400, "w": 85, "count": 3},
        "vit-class-token": {"n": 2, "c": 1, "w": 384, "others": 196},
        "lm-cache": {"rank": 4, "axis": 2, "n": 8, "c": 127, "w": 64, "others": 1},
        "lm-rotary": {"axis": -1, "n": 8, "c": 32, "w": 128, "lengths": "equal"},
    }
    forms: ClassVar = ("axis",)
    conditions: ClassVar = {
        "axis": each("axis", 1, 0, -1),
        "joined": each("c", 3, 1, 16),
        "inner": each("w", 5, 1, 32),
        "count": each("count", 2, 5),
        "lengths": each("lengths", "unequal", "equal", "second-empty"),
    }

    def arrange(self, s: Settings) -> tuple[Shapes, Attrs]:
        rank, first = s["rank"], s["c"]
        others = [s["n"], *(2, 1)[: max(rank - 3, 0)], s["w"]][: rank - 1]
        # The others stay short beside a long first one, which is where a case's cost lies.
        rest = s.get("others", first if s["lengths"] == "equal" else first % 32 + 1)
        lengths = [first, *(rest + i * (s["lengths"] != "equal") for i in range(s["count"] - 1))]
        if s["lengths"].endswith("empty"):
            lengths[min(s["lengths"] == "second-empty", len(lengths) - 1)] = 0
        if s.get("odd", len(lengths)) < len(lengths):
            lengths[s["odd"]] += 2
        at = s["axis"] % rank
        shapes = {f"xs{i}": (*others[:at], size, *others[at:]) for i, size in enumerate(lengths)}
        return shapes, {"axis": s["axis"]}


DECLARED = (Embedding(), Concat())
