"""layer_norm, rms_norm and group_norm."""

from collections.abc import Iterator
from typing import ClassVar

from opspec.spec.dtypes import summing_dtype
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

Aimed = Iterator[tuple[str, Settings, dict[str, str]]]

_PARAMETERS = {"all": ("weight", "bias"), "weight": ("weight",), "bias": ("bias",), "none": ()}
_MIXED = {"float32_parameters": True}
_NHWC = {"layout": "NHWC"}
_PARAMETER_TYPES: Levels = {"like-x": {}, "float32": _MIXED}
_BARELY_SHIFTED = {"weight": "positive", "bias": "small"}


class SampleNorm(Family):
    def dtype_of(self, name: str, s: Settings, dtype: str) -> str:
        return summing_dtype(dtype) if s["float32_parameters"] and name != "x" else dtype

    def aimed(self) -> Aimed:
        # The mean's own error is least on a short row, so cancellation shows most there.
        yield "short-offset", self.plentiful | {"n": 8}, {"x": "offset"}
        yield "eps-sized", {}, {"x": "small", "bias": "zeros"}
        yield "wide-eps", {"eps": 0.5}, {"x": "positive", "bias": "zeros"}
        # A variance under eps, which tells adding eps from dropping it or taking the larger.
        yield "under-eps", {"eps": 0.5}, {"x": "mild", "bias": "zeros"}
        # A kernel's own guard against dividing by 0 shows only on a variance as small as it.
        yield "no-eps", {"eps": 0.0}, {"x": "faint", "bias": "zeros"}
        yield "large-gradient-sum", self.ragged, {"grad": "large", "x": "large"}


def _tokens(n: int, tokens: int, w: int, **others: object) -> Settings:
    return {"rank": 3, "n": n, "tokens": tokens, "w": w, **others}


class LayerNorm(SampleNorm):
    op = "layer_norm"
    sizes: ClassVar = {"n": 3, "w": 7}
    small: ClassVar = {"n": 2, "w": 3}
    ragged: ClassVar = {"n": 5, "w": 131}
    aligned: ClassVar = {"n": 4, "w": 64}
    blocked: ClassVar = {"n": 8, "w": 1024}
    bulk: ClassVar = {"n": 301, "w": 1001}
    plentiful: ClassVar = {"n": 512, "w": 8}
    inner_sizes: ClassVar = {"tokens": 2, "columns": 3}
    options: ClassVar = {
        "axis": (-1, -2, 0, 1),
        "rank": (2, 3, 4, 1),
        "eps": (1e-5, 1e-3, 0.5, 1e-6, 1e-12, 0.0),
        "inputs": tuple(_PARAMETERS),
        "float32_parameters": (False, True),
    }
    variants: ClassVar = {
        "plain": {},
        "two-axes": {"rank": 3, "axis": 1} | _MIXED,
        "bare": {"rank": 3, "inputs": "none"},
    }
    corners: ClassVar = {
        "square": {"n": 6, "w": 6},
        "three-axes": {"rank": 4, "axis": 1},
        "whole": {"rank": 3, "axis": 0},
    }
    layers: ClassVar = {
        "bert": _tokens(1, 128, 768, eps=1e-12),
        "vit": _tokens(1, 197, 384, eps=1e-6, **_MIXED),
        "convnext": {"rank": 4, "n": 1, "tokens": 28, "columns": 28, "w": 96, "eps": 1e-6},
        "lm-decode": _tokens(1, 1, 4096),
    }
    other_layers: ClassVar = {
        "gpt2-xl": _tokens(2, 16, 1600),
        "dit-modulated": _tokens(2, 32, 1152, inputs="none", eps=1e-6),
        "gpt3": {"n": 4, "w": 12288},
        "whole-image": {"rank": 4, "n": 2, "tokens": 32, "columns": 28, "w": 28, "axis": 1},
    }
    forms: ClassVar = ("axis",)
    conditions: ClassVar = {
        "rows": each("n", 3, 1, 32, 67),
        "width": each("w", 7, 2, 32, 131, 256),
        "axes": {"last": {}, "tokens": {"rank": 3}, "two": {"rank": 3, "axis": 1}},
        "inputs": each("inputs", "all", "weight", "none"),
        "parameters": _PARAMETER_TYPES,
    }

    def arrange(self, s: Settings) -> tuple[Shapes, Attrs]:
        shape = (*(s["n"], s["tokens"], s["columns"])[: s["rank"] - 1], s["w"])
        parameters = dict.fromkeys(_PARAMETERS[s["inputs"]], shape[s["axis"] :])
        return {"x": shape} | parameters, {"axis": s["axis"], "eps": s["eps"]}

    def aimed(self) -> Aimed:
        yield from super().aimed()
        # So many rows that each thread's share of a sum is long, however many threads there are.
        yield "many-rows", {"n": 4096, "w": 24}, {"*": "positive"}

    def aimed_at_rounding(self) -> Aimed:
        # With one row, the parameters' gradients have nothing to cancel.
        yield "one-row", {"n": 1, "w": 2048}, _BARELY_SHIFTED
        yield "bert", {"n": 8, "w": 768}, _BARELY_SHIFTED


class RmsNorm(LayerNorm):
    op = "rms_norm"
    options: ClassVar = LayerNorm.options | {
        "eps": (1e-6, 1e-3, 0.5, 1e-5, 1e-12, 0.0),
        "inputs": ("weight", "none"),
    }
    layers: ClassVar = {
        "llama": _tokens(1, 16, 4096, eps=1e-5),
        "t5": _tokens(2, 64, 512, **_MIXED),
        "qwen-heads": {"rank": 4, "n": 1, "tokens": 32, "columns": 16, "w": 128},
        "lm-decode": _tokens(1, 1, 8192),
    }
    other_layers: ClassVar = {
        "gemma": _tokens(1, 16, 2304),
        "qwen": _tokens(2, 32, 896),
        "unscaled": _tokens(1, 64, 768, inputs="none"),
    }
    conditions: ClassVar = LayerNorm.conditions | {"inputs": each("inputs", "weight", "none")}


def _image(n: int, groups: int, c: int, side: int, **others: object) -> Settings:
    return {"n": n, "groups": groups, "c": c, "h": side, "w": side, **others}


class GroupNorm(SampleNorm):
    """`c` counts the channels of one group."""

    op = "group_norm"
    sizes: ClassVar = {"n": 2, "groups": 2, "c": 3, "w": 5}
    small: ClassVar = {"w": 3}
    ragged: ClassVar = {"groups": 3, "c": 13, "w": 23}
    aligned: ClassVar = {"groups": 4, "c": 8, "w": 16}
    blocked: ClassVar = {"groups": 32, "c": 4, "w": 16}
    bulk: ClassVar = {"n": 3, "groups": 2, "c": 3, "h": 113, "w": 115}
    plentiful: ClassVar = {"n": 4, "groups": 128, "c": 2, "h": 2, "w": 2}
    inner_sizes: ClassVar = {"h": 3}
    options: ClassVar = {
        "layout": LAYOUTS,
        "rank": (4, 2, 3, 5, 6),
        "eps": (1e-5, 1e-3, 0.5, 1e-6, 1e-12, 0.0),
        "inputs": tuple(_PARAMETERS),
        "float32_parameters": (False, True),
    }
    variants: ClassVar = {
        "plain": {},
        "nhwc": _NHWC | _MIXED,
        "instance": {"c": 1, "groups": 3, "rank": 3, "inputs": "none"},
    }
    corners: ClassVar = {
        "cube": _image(4, 2, 2, 4),
        "cube-nhwc": _image(4, 2, 2, 4) | _NHWC,
        "one-group": {"groups": 1},
        "one-pixel": {"h": 1, "w": 1},
    }
    layers: ClassVar = {
        "diffusion-16": _image(1, 32, 10, 16),
        "diffusion-8": _image(1, 32, 40, 8, **_MIXED),
        "style-instance": _image(1, 16, 1, 64),
    }
    other_layers: ClassVar = {
        "vae-64": _image(1, 32, 2, 64, eps=1e-6),
        "detector-head": _image(4, 32, 8, 7),
        "wav2vec": _image(1, 128, 1, 499, rank=3),
        "poolformer": _image(2, 1, 64, 14),
        "unet-volume": _image(1, 8, 4, 16, rank=5),
    }
    forms: ClassVar = ("layout",)
    conditions: ClassVar = {
        "layout": BY_LAYOUT,
        "groups": each("groups", 2, 1, 32),
        "channels": each("c", 3, 1, 8, 17),
        "plane": {
            "odd": {},
            "none": {"rank": 2},
            "aligned": {"h": 4, "w": 16},
            "line": {"rank": 3},
        },
        "batch": each("n", 2, 1),
        "inputs": each("inputs", "all", "weight", "none"),
        "parameters": _PARAMETER_TYPES,
    }

    def arrange(self, s: Settings) -> tuple[Shapes, Attrs]:
        spatial, channels = (2, 2, s["h"], s["w"])[6 - s["rank"] :], s["groups"] * s["c"]
        shapes = {"x": image_shape(s["n"], channels, spatial, s["layout"])}
        attrs = {name: s[name] for name in ("groups", "eps", "layout")}
        return shapes | dict.fromkeys(_PARAMETERS[s["inputs"]], (channels,)), attrs

    def aimed(self) -> Aimed:
        yield from super().aimed()
        yield "short-offset-nhwc", {"n": 8, "h": 1, "w": 2} | _NHWC, {"x": "offset"}

    def aimed_at_rounding(self) -> Aimed:
        # With one term each, the parameters' gradients have nothing to cancel.
        for layout in LAYOUTS:
            one_pixel = {"n": 1, "c": 16, "h": 1, "w": 1, "layout": layout}
            yield f"one-pixel-{layout}", one_pixel, _BARELY_SHIFTED


DECLARED = (LayerNorm(), RmsNorm(), GroupNorm())
