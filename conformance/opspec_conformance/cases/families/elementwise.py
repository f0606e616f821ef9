"""The activations, add and reshape."""

import math
from typing import ClassVar

from opspec.spec.op import Attrs
from opspec_conformance.cases.family import Family, Settings, Shapes, each


class Elementwise(Family):
    sizes: ClassVar = {"n": 2, "w": 19}
    ragged: ClassVar = {"n": 3, "w": 131}
    aligned: ClassVar = {"n": 2, "w": 64}
    blocked: ClassVar = {"n": 8, "w": 512}
    bulk: ClassVar = {"n": 7, "w": 150_001}
    plentiful: ClassVar = {"n": 8, "w": 512}
    options: ClassVar = {"rank": (2, 4, 0, 1, 3, 5)}
    variants: ClassVar = {"plain": {}, "rank4": {"rank": 4}}
    inner_sizes: ClassVar = {"c": 2, "h": 3}
    layers: ClassVar = {
        "unet-64": {"rank": 4, "n": 1, "c": 128, "h": 64, "w": 64},
        "resnet-7-nhwc": {"rank": 4, "n": 2, "c": 7, "h": 7, "w": 2048},
        "mobilenet-14": {"rank": 4, "n": 2, "c": 240, "h": 14, "w": 14},
        "vit-tokens": {"rank": 3, "n": 1, "c": 197, "w": 768},
        "lm-rows": {"n": 1024, "w": 128},
    }
    conditions: ClassVar = {
        "rank": each("rank", 2, 4, 3, 5, 1),
        "row": each("w", 19, 1, 64),
        "batch": each("n", 2, 1, 32),
        "channels": each("c", 2, 1, 16),
    }

    def shape(self, s: Settings) -> tuple[int, ...]:
        if s["rank"] < 2:
            return (s["n"] * s["w"],)[: s["rank"]]
        return (s["n"], *(s["c"], s["h"], 2)[: s["rank"] - 2], s["w"])

    def arrange(self, s: Settings) -> tuple[Shapes, Attrs]:
        return {"x": self.shape(s)}, {name: s[name] for name in self.options if name != "rank"}


class HSwish(Elementwise):
    op = "hswish"
    kinks = (-3.0, 3.0, 0.0)


class Relu(Elementwise):
    op = "relu"


class LeakyRelu(Elementwise):
    op = "leaky_relu"
    options: ClassVar = Elementwise.options | {"slope": (0.01, 0.3, 0.0, 2.5, -0.5)}
    variants: ClassVar = {"plain": {}, "rank4": {"rank": 4, "slope": 0.3}}


class Elu(Elementwise):
    op = "elu"
    options: ClassVar = Elementwise.options | {"alpha": (1.0, 0.3, 2.5)}
    variants: ClassVar = {"plain": {}, "rank4": {"rank": 4, "alpha": 0.3}}


class Sigmoid(Elementwise):
    op = "sigmoid"


class Add(Elementwise):
    op = "add"

    def arrange(self, s: Settings) -> tuple[Shapes, Attrs]:
        return {"x": self.shape(s), "y": self.shape(s)}, {}


class Reshape(Elementwise):
    op = "reshape"
    options: ClassVar = Elementwise.options | {"into": ("reversed", "flat", "rows", "same", "ones")}
    variants: ClassVar = {"plain": {}, "rank4": {"rank": 4, "into": "rows"}}

    def arrange(self, s: Settings) -> tuple[Shapes, Attrs]:
        shape = self.shape(s)
        targets = {
            "reversed": shape[::-1],
            "flat": (-1,),
            "rows": (*shape[:1], math.prod(shape[1:])),
            "same": shape,
            "ones": (1, *shape, 1),
        }
        return {"x": shape}, {"shape": targets[s["into"]]}


DECLARED = (HSwish(), Relu(), LeakyRelu(), Elu(), Sigmoid(), Add(), Reshape())
