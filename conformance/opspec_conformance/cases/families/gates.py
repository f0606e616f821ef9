"""gelu, silu, tanh and hardsigmoid."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from opspec.spec.dtypes import Array
from opspec_conformance.cases.families.elementwise import Elementwise
from opspec_conformance.cases.family import Settings, each


class Gate(Elementwise):
    bulk: ClassVar = {"n": 5, "w": 150_001}
    layers: ClassVar = {
        "unet-32": {"rank": 4, "n": 1, "c": 320, "h": 32, "w": 32},
        "convnext-7-nhwc": {"rank": 4, "n": 1, "c": 7, "h": 7, "w": 3072},
        "mobilenet-squeeze": {"rank": 4, "n": 8, "c": 960, "h": 1, "w": 1},
        "vit-tokens": {"rank": 3, "n": 1, "c": 197, "w": 768},
        "lm-decode": {"n": 1, "w": 11008},
    }

    def aimed(self) -> Iterator[tuple[str, Settings, dict[str, str]]]:
        # A piecewise kernel or a table may be wrong on one short stretch alone.
        for variant, settings in self.variants.items():
            yield f"{variant}-sweep", settings | {"rank": 2, "n": 3, "w": 4099, "sweep": 12.0}, {}

    def adjust(self, arrays: dict[str, Array], s: Settings) -> None:
        if reach := s.get("sweep"):
            x = arrays["x"]
            x[...] = np.linspace(-reach, reach, x.size).reshape(x.shape)


class Gelu(Gate):
    op = "gelu"
    options: ClassVar = Gate.options | {"approximate": ("none", "tanh")}
    variants: ClassVar = {"plain": {}, "tanh": {"rank": 4, "approximate": "tanh"}}
    layers: ClassVar = Gate.layers | {"gpt-tokens": {"n": 32, "w": 3072, "approximate": "tanh"}}
    conditions: ClassVar = Gate.conditions | {"form": each("approximate", "none", "tanh")}


class Silu(Gate):
    op = "silu"


class Tanh(Gate):
    op = "tanh"


class HardSigmoid(Gate):
    op = "hardsigmoid"
    kinks = (-3.0, 3.0, -2.5, 2.5, 0.0)
    options: ClassVar = Gate.options | {
        "slope": (1 / 6, 0.2, 0.5, -0.25),
        "offset": (0.5, 0.6, 0.0),
    }
    variants: ClassVar = {"plain": {}, "rank4": {"rank": 4, "slope": 0.2}}


DECLARED = (Gelu(), Silu(), Tanh(), HardSigmoid())
