from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from opspec.spec.dtypes import FORMATS, Array
from opspec.spec.op import Attrs
from opspec_conformance.cases.family import Family, Settings, Shapes, each

Aimed = Iterator[tuple[str, Settings, dict[str, str]]]

# Which of (batch, heads, queries, keys) a mask or a bias has. A shorter one lacks the first axes.
_SPANS = {
    "full": (1, 1, 1, 1),
    "padding": (1, 0, 0, 1),
    "plane": (1, 1),
    "heads": (1, 1, 1),
    "samples": (1, 0, 1, 1),
    "keys": (1,),
    "rows": (1, 0),
}
# Scores of about 1, as in a model: every key has a say, and rounding moves the weights little.
_MILD = {"key": "mild"}


def _layer(n: int, heads: int, queries: int, keys: int, depth: int, **more: object) -> Settings:
    return {"n": n, "heads": heads, "queries": queries, "keys": keys, "depth": depth, **more}


class Attention(Family):
    """`heads` counts the key's. `drops` is the value by which the bias drops keys, if it does."""

    op = "attention"
    sizes: ClassVar = {"n": 2, "heads": 2, "queries": 5, "keys": 7, "depth": 8}
    small: ClassVar = {"queries": 2, "keys": 3, "depth": 2}
    ragged: ClassVar = {"n": 1, "queries": 37, "keys": 131, "depth": 9}
    aligned: ClassVar = {"n": 1, "queries": 32, "keys": 64, "depth": 16}
    blocked: ClassVar = {"n": 1, "heads": 1, "queries": 64, "keys": 128, "depth": 64}
    bulk: ClassVar = {"n": 1, "heads": 3, "queries": 259, "keys": 515, "depth": 40}
    plentiful: ClassVar = {"n": 8, "heads": 2, "queries": 16, "keys": 4, "depth": 4}
    options: ClassVar = {
        "causal": (False, True),
        "group": (1, 2, 3),
        "mask": (None, *_SPANS),
        "bias": (None, "full", "padding", "heads", "plane"),
        "drops": (None, "-inf", "lowest"),
        "scale": (None, 0.3, 1.0),
        "wider": (0, 3),  # by how much the value's depth exceeds the key's
        "rank": (4, 3, 5),
    }
    variants: ClassVar = {
        "plain": {},
        "masked": {"mask": "samples", "group": 2},
        "biased": {"bias": "heads", "scale": 0.3},
        "causal": {"causal": True, "group": 2},
    }
    corners: ClassVar = {
        "causal-square": {"causal": True, "queries": 7},
        "causal-tall": {"causal": True, "queries": 11},
        "causal-one-query": {"causal": True, "queries": 1},
        "one-key-head": {"heads": 1, "group": 4},
        "narrower-value": {"wider": -5},
        "scale-zero": {"scale": 0.0},
        "scale-negative": {"scale": -0.5},
        "scale-negative-causal": {"scale": -0.5, "causal": True},
        "all-square": _layer(4, 4, 4, 4, 4, mask="plane", bias="heads"),
    }
    layers: ClassVar = {
        "vit": _layer(1, 2, 197, 197, 64),
        "bert": _layer(2, 2, 128, 128, 64, bias="padding", drops="lowest"),
        "llama": _layer(1, 2, 160, 160, 128, group=2, causal=True),
        "llama-decode": _layer(1, 2, 1, 1031, 128, group=4, mask="padding"),
    }
    other_layers: ClassVar = {
        "gpt2": _layer(1, 1, 640, 640, 64, causal=True),
        "t5": _layer(2, 2, 64, 64, 64, bias="heads", scale=1.0),
        "swin-windows": _layer(8, 3, 49, 49, 32, bias="heads"),
        "unet-cross": _layer(1, 2, 1024, 77, 40),
        "detr-cross": _layer(1, 2, 100, 850, 32, mask="padding"),
        "latent-heads": _layer(1, 2, 96, 96, 192, wider=-64, causal=True),
    }
    forms: ClassVar = ("causal",)
    conditions: ClassVar = {
        "queries": each("queries", 5, 1, 64, 67),
        "keys": each("keys", 7, 1, 64, 131),
        "masking": {
            "open": {},
            "causal": {"causal": True},
            "mask": {"mask": "samples"},
            "bias": {"bias": "heads", "drops": "-inf"},
        },
        "depth": each("depth", 8, 3, 64),
        "group": each("group", 1, 2),
    }
    crossed: ClassVar = ("queries", "keys", "masking")

    @property
    def long_axes(self) -> tuple[str, ...]:
        return "queries", "keys"

    @property
    def sides(self) -> list[Settings]:
        return [{"causal": False}, {"causal": True}]

    @property
    def sharpest_fills(self) -> dict[str, str]:
        return _MILD

    @property
    def telling_fills(self) -> dict[str, str]:
        return _MILD | {"value": "spiked", "grad": "spiked"}

    def arrange(self, s: Settings) -> tuple[Shapes, Attrs]:
        batch = {3: (), 4: (s["n"],), 5: (3, s["n"])}[s["rank"]]
        heads, keys = s["heads"] * s["group"], (*batch, s["heads"], s["keys"])
        shapes = {
            "query": (*batch, heads, s["queries"], s["depth"]),
            "key": (*keys, s["depth"]),
            "value": (*keys, max(s["depth"] + s["wider"], 1)),
        }
        scores = (*batch, heads, s["queries"], s["keys"])
        for name in ("mask", "bias"):
            if s[name] is not None:
                span = _SPANS[s[name]][-len(scores) :]
                sizes = zip(scores[-len(span) :], span, strict=True)
                shapes[name] = tuple(size if has else 1 for size, has in sizes)
        return shapes, {"scale": s["scale"], "causal": s["causal"]}

    def dtype_of(self, name: str, s: Settings, dtype: str) -> str:
        return "bool" if name == "mask" else dtype

    def adjust(self, arrays: dict[str, Array], s: Settings) -> None:
        if "mask" in arrays:
            arrays["mask"][...] = _kept(arrays["mask"], s)
        if "bias" in arrays and s["drops"]:
            bias = arrays["bias"]
            lowest = -np.inf if s["drops"] == "-inf" else -FORMATS[bias.dtype.name].max
            bias[~_kept(bias > -1, s)] = lowest
        for name in ("key", "value") if s.get("opposed") else ():
            arrays[name][..., 1::2, :] *= -1
        if s.get("rising"):  # so that the running maximum changes in every block
            arrays["key"][...] = np.sort(arrays["key"], axis=-2)

    def aimed(self) -> Aimed:
        by = {
            "mask": {"mask": "samples"},
            "-inf": {"bias": "samples", "drops": "-inf"},
            "lowest": {"bias": "samples", "drops": "lowest"},
        }
        long = {"n": 1, "queries": 3, "keys": 600}
        for name, settings in by.items():
            yield f"empty-row-{name}", settings | {"pattern": "empty-row"}, _MILD
            for pattern in ("left-padded", "right-padded"):  # whole blocks of keys are dropped
                yield f"{pattern}-{name}", settings | long | {"pattern": pattern}, _MILD
        padded: Settings = {"mask": "padding", "pattern": "left-padded", "causal": True}
        yield "left-padded-causal", padded | {"queries": 7}, _MILD
        yield "rising", long | {"rising": True}, _MILD | {"query": "positive"}
        # A finite stand-in for -inf lets a dropped key win, or a kept one lose.
        yield "far-apart-mask", {"mask": "full"}, {"query": "large"}
        yield "far-apart-causal", {"causal": True}, {"query": "large"}
        yield "all-low", {}, {"query": "negative", "key": "offset"}
        # Equal terms all round one way in a sum that is held in a half type.
        even = {"query": "zeros", "value": "constant", "grad": "positive"}
        yield "even-keys", _layer(1, 1, 2, 12000, 2), even
        yield "even-queries", _layer(1, 1, 12000, 3, 2), even

    def aimed_at_rounding(self) -> Aimed:
        yield "mild", {}, _MILD
        yield "one-sign", {}, _MILD | {"value": "positive", "grad": "positive"}
        # Past the first block, with weights so even that only the sums can be wrong.
        level = {"query": "small", "value": "positive", "grad": "positive"}
        yield "level", _layer(1, 1, 16, 133, 8), level
        # Two keys of opposite signs: no sum of the backward pass cancels, so a bias shows.
        pairs = _layer(128, 2, 1, 2, 2, bias="full", scale=0.25, opposed=True)
        positive = dict.fromkeys(("key", "value", "grad"), "positive")
        yield "opposed", pairs, positive | {"query": "mild", "bias": "mild"}


def _kept(drawn: Array, s: Settings) -> Array:
    """Every row keeps a key that `causal` leaves it, unless the case's pattern says otherwise."""
    kept = np.array(drawn, ndmin=2)
    rows, keys = kept.shape[-2:]
    position = np.arange(keys)
    kept |= position == np.minimum(np.arange(rows), keys - 1)[:, None]
    match s.get("pattern"):
        case "empty-row":
            kept[..., 1::3, :] = False
        case "left-padded":
            kept[...] = position >= keys * 7 // 8 - 3
        case "right-padded":
            kept[...] = position <= keys // 8
    return kept.reshape(drawn.shape)


DECLARED = (Attention(),)
