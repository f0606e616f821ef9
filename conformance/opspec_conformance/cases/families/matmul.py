from collections.abc import Iterator
from typing import ClassVar

from opspec.spec.op import Attrs
from opspec_conformance.cases.family import Family, Settings, Shapes, each

# The axes of x and of y. A number is a size.
_FORMS: dict[str, tuple[tuple[str | int, ...], ...]] = {
    "stacks": (("n", "rows", "depth"), ("n", "depth", "columns")),
    "stack-matrix": (("n", "rows", "depth"), ("depth", "columns")),
    "matrices": (("rows", "depth"), ("depth", "columns")),
    "matrix-stack": (("rows", "depth"), ("n", "depth", "columns")),
    "heads": (("n", "heads", "rows", "depth"), ("n", "heads", "depth", "columns")),
    "heads-matrix": (("n", "heads", "rows", "depth"), ("depth", "columns")),
    "matrix-heads": (("rows", "depth"), ("n", "heads", "depth", "columns")),
    "shared-head": (("n", "heads", "rows", "depth"), ("n", 1, "depth", "columns")),
    "shared-batch": ((1, "heads", "rows", "depth"), ("n", "heads", "depth", "columns")),
    "outer": (("n", 1, "rows", "depth"), ("heads", "depth", "columns")),
    "rank5": (("n", 1, 2, "rows", "depth"), ("n", "heads", 1, "depth", "columns")),
    "vector-matrix": (("depth",), ("depth", "columns")),
    "vector-stack": (("depth",), ("n", "depth", "columns")),
    "matrix-vector": (("rows", "depth"), ("depth",)),
    "stack-vector": (("n", "rows", "depth"), ("depth",)),
    "vectors": (("depth",), ("depth",)),
}


def _layer(form: str, n: int, heads: int, rows: int, depth: int, columns: int) -> Settings:
    return {"form": form, "n": n, "heads": heads, "rows": rows, "depth": depth, "columns": columns}


class Matmul(Family):
    op = "matmul"
    exact = multiplies = True
    sizes: ClassVar = {"n": 2, "rows": 4, "depth": 7, "columns": 5}
    small: ClassVar = {"n": 2, "depth": 2, "columns": 2}
    ragged: ClassVar = {"n": 3, "rows": 19, "depth": 131, "columns": 37}
    aligned: ClassVar = {"n": 2, "rows": 16, "depth": 64, "columns": 32}
    blocked: ClassVar = {"n": 2, "rows": 64, "depth": 128, "columns": 64}
    bulk: ClassVar = {"n": 3, "rows": 131, "depth": 515, "columns": 301}
    plentiful: ClassVar = {"n": 4, "rows": 16, "depth": 16, "columns": 32}
    inner_sizes: ClassVar = {"heads": 3}
    options: ClassVar = {"form": tuple(_FORMS)}
    variants: ClassVar = {
        "plain": {},
        "broadcast": {"form": "stack-matrix"},
        "matrices": {"form": "matrices"},
        "vector": {"form": "stack-vector"},
    }
    corners: ClassVar = {
        "square": {"n": 6, "rows": 6, "depth": 6, "columns": 6},
        "square-vector": {"form": "vector-stack", "n": 6, "depth": 6, "columns": 6},
        "many-copies": {"form": "matrix-stack", "n": 300},
    }
    layers: ClassVar = {
        "vit-scores": _layer("heads", 1, 3, 197, 64, 197),
        "bert-mixing": _layer("heads", 2, 4, 128, 128, 64),
        "lm-decode-scores": _layer("shared-head", 2, 8, 1, 128, 1024),
        "lm-projection": _layer("stack-matrix", 2, 1, 64, 768, 256),
    }
    other_layers: ClassVar = {
        "lm-decode-mixing": _layer("heads", 1, 8, 1, 1024, 64),
        "lm-rotary-angles": _layer("stacks", 2, 1, 64, 1, 512),
        "swin-windows": _layer("heads", 16, 3, 49, 32, 49),
        "clip-logits": _layer("matrices", 1, 1, 256, 512, 256),
        "detector-masks": _layer("stacks", 1, 1, 100, 32, 4096),
    }
    forms: ClassVar = ()
    conditions: ClassVar = {
        "rows": each("rows", 4, 1, 16, 67),
        "depth": each("depth", 7, 1, 64, 131),
        "columns": each("columns", 5, 1, 32, 37),
        "form": each("form", "stacks", "stack-matrix", "matrix-stack", "outer"),
        "batch": each("n", 2, 1, 8),
    }
    crossed: ClassVar = ("rows", "depth", "columns")

    @property
    def long_axes(self) -> tuple[str, ...]:
        return "rows", "depth", "columns"

    def arrange(self, s: Settings) -> tuple[Shapes, Attrs]:
        x, y = (
            tuple(axis if isinstance(axis, int) else s[axis] for axis in axes)
            for axes in _FORMS[s["form"]]
        )
        return {"x": x, "y": y}, {}

    def aimed(self) -> Iterator[tuple[str, Settings, dict[str, str]]]:
        # A shared matrix's gradient stalls if its copies are added up in a half type.
        for form in ("stack-matrix", "matrix-stack"):
            yield f"shared-{form}", _layer(form, 2100, 1, 1, 2, 2), {"*": "positive"}
        # Parts of a long sum that are stored in a half type show where the whole cancels.
        yield "deep", _layer("matrices", 1, 1, 8, 4096, 8), {}


DECLARED = (Matmul(),)
