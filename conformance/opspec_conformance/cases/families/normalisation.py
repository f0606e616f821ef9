"""batch_norm and inplace_abn."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from opspec.spec.dtypes import Array, summing_dtype
from opspec.spec.layout import image_shape
from opspec.spec.op import Attrs
from opspec_conformance.cases.family import BY_LAYOUT, LAYOUTS, Family, Settings, Shapes, each

_PER_CHANNEL = {
    "all": ("weight", "bias", "running_mean", "running_var"),
    "statistics": ("running_mean", "running_var"),
    "affine": ("weight", "bias"),
    "weight": ("weight", "running_mean", "running_var"),
    "bias": ("bias", "running_mean", "running_var"),
    "none": (),
}
_EVAL = {"training": False}


def _layer(n: int, c: int, side: int, **others: object) -> Settings:
    return {"n": n, "c": c, "h": side, "w": side, **others}


class Normalisation(Family):
    sizes: ClassVar = {"n": 2, "c": 3, "h": 3, "w": 5}
    small: ClassVar = {"n": 2}
    ragged: ClassVar = {"n": 2, "c": 37, "h": 3, "w": 23}
    aligned: ClassVar = {"n": 2, "c": 32, "h": 4, "w": 16}
    blocked: ClassVar = {"n": 2, "c": 128, "h": 4, "w": 8}
    bulk: ClassVar = {"n": 3, "c": 7, "h": 113, "w": 115}
    plentiful: ClassVar = {"n": 4, "c": 512, "h": 2, "w": 2}
    options: ClassVar = {
        "training": (True, False),
        "layout": LAYOUTS,
        "momentum": (0.1, 0.7, 0.0, 1.0),
        "eps": (1e-5, 1e-3, 0.5, 1e-12),
        "inputs": tuple(_PER_CHANNEL),
        "rank": (4, 2, 3, 5),
        "float32_parameters": (False, True),
    }
    variants: ClassVar = {
        "plain": {},
        "nhwc": {"layout": "NHWC", "float32_parameters": True},
        "eval": _EVAL,
        "eval-nhwc": _EVAL | {"layout": "NHWC", "float32_parameters": True},
        "rank2": {"rank": 2, "n": 6},
    }
    layers: ClassVar = {
        "resnet-56": _layer(1, 64, 56, float32_parameters=True),
        "resnet-7": _layer(2, 2048, 7),
        "resnet-eval": _layer(2, 512, 14, **_EVAL),
        "mobilenet-batch": _layer(32, 96, 7, float32_parameters=True),
        "unet-64": _layer(1, 128, 64),
        "unet-eval": _layer(1, 16, 96, float32_parameters=True, **_EVAL),
        "mlp-rows": _layer(1024, 64, 1, rank=2),
    }
    other_layers: ClassVar = {
        "resnet-112": _layer(1, 16, 112),
        "resnet-batch": _layer(8, 32, 28),
        "resnet-frozen": _layer(16, 1024, 4, **_EVAL),
        "unet-frozen": _layer(1, 128, 64, **_EVAL),
        "unet-volume": _layer(1, 32, 16, rank=5, inputs="statistics"),
        "speech": _layer(2, 128, 64, rank=3),
    }
    forms: ClassVar = ("layout", "rank", "training")
    conditions: ClassVar = {
        "mode": {"training": {}, "eval": _EVAL},
        "layout": BY_LAYOUT,
        "rank": each("rank", 4, 2, 3, 5),
        "channels": each("c", 3, 1, 32, 37),
        "plane": {"odd": {}, "pixel": {"h": 1, "w": 1}, "aligned": {"h": 4, "w": 16}},
        "batch": each("n", 2, 1, 16),
        "inputs": each("inputs", "all", "statistics", "affine", "weight"),
        "parameters": {"like-x": {}, "float32": {"float32_parameters": True}},
    }
    crossed: ClassVar = ("mode", "layout", "rank", "channels")
    corners: ClassVar = {
        "cube": {"n": 4, "c": 4, "h": 4, "w": 4},
        "cube-nhwc": {"n": 4, "c": 4, "h": 4, "w": 4, "layout": "NHWC"},
        "eval-one-value": _EVAL | {"n": 1, "h": 1, "w": 1},
        "one-pixel": {"n": 5, "h": 1, "w": 1},
    }

    def arrange(self, s: Settings) -> tuple[Shapes, Attrs]:
        spatial = ((), (s["w"],), (s["h"], s["w"]), (2, s["h"], s["w"]))[s["rank"] - 2]
        shapes = {"x": image_shape(s["n"], s["c"], spatial, s["layout"])}
        own = ("inputs", "rank", "float32_parameters")
        attrs = {name: s[name] for name in self.options if name not in own}
        return shapes | dict.fromkeys(_PER_CHANNEL[s["inputs"]], (s["c"],)), attrs

    def dtype_of(self, name: str, s: Settings, dtype: str) -> str:
        return summing_dtype(dtype) if s["float32_parameters"] and name != "x" else dtype

    def adjust(self, arrays: dict[str, Array], s: Settings) -> None:
        if "running_var" in arrays:
            arrays["running_var"] = np.abs(arrays["running_var"])

    def aimed(self) -> Iterator[tuple[str, Settings, dict[str, str]]]:
        # The mean's own error is least on a short channel, so cancellation shows most there.
        yield "short-offset", {"h": 1, "w": 2}, {"x": "offset"}
        yield "short-offset-nhwc", {"h": 1, "w": 2, "layout": "NHWC"}, {"x": "offset"}
        yield "eps-sized", {}, {"x": "small", "bias": "zeros", "running_var": "zeros"}
        yield "eval-eps-sized", _EVAL, {"*": "small", "running_var": "zeros", "weight": "normal"}
        yield "eval-offset", _EVAL, {"x": "offset", "running_mean": "offset"}
        yield "large-gradient-sum", self.ragged, {"grad": "large", "x": "large"}

    def aimed_at_rounding(self) -> Iterator[tuple[str, Settings, dict[str, str]]]:
        # Few terms, or terms of one sign, keep the parameters' gradients from cancelling.
        for layout in LAYOUTS:
            short = {"n": 2, "c": 1024, "h": 1, "layout": layout}
            yield f"short-{layout}", short, {"weight": "positive", "bias": "small"}
            one_sign = _EVAL | {"layout": layout}
            yield f"eval-one-sign-{layout}", one_sign, {"*": "positive", "running_mean": "small"}


class BatchNorm(Normalisation):
    op = "batch_norm"
    options: ClassVar = Normalisation.options | {"unbiased": (True, False)}


_ELU = {"activation": "elu", "activation_param": 1.0}


class InplaceAbn(Normalisation):
    op = "inplace_abn"
    options: ClassVar = Normalisation.options | {
        "activation": ("leaky_relu", "elu", "identity"),
        "activation_param": (0.01, 0.3, 1.0, 2.5),
    }
    layers: ClassVar = Normalisation.layers | {
        "resnet-7": Normalisation.layers["resnet-7"] | {"activation": "identity"},
        "mobilenet-batch": Normalisation.layers["mobilenet-batch"] | _ELU,
    }
    conditions: ClassVar = Normalisation.conditions | {
        "activation": {"leaky": {}, "elu": _ELU, "identity": {"activation": "identity"}}
    }
    variants: ClassVar = Normalisation.variants | {
        "identity": {"activation": "identity"},
        "elu": _ELU,
    }

    def aimed(self) -> Iterator[tuple[str, Settings, dict[str, str]]]:
        yield from super().aimed()
        yield "zero-weight-and-bias", {}, {"weight": "zeros", "bias": "zeros"}
        yield "zero-weight-wide-eps", {"eps": 0.5}, {"weight": "sparse"}
        yield "small-weight", {}, {"weight": "small", "bias": "small"}
        yield "elu-saturated", _ELU, {"bias": "saturating"}
        yield "elu-saturated-eval", _ELU | _EVAL, {"weight": "saturating"}
        yield "elu-near-zero", _ELU, {"weight": "small", "bias": "zeros"}


DECLARED = (BatchNorm(), InplaceAbn())
