"""A case before its tensors are drawn: small enough to list, send to a worker and shrink."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opspec import SpecError
from opspec.ops import OPS
from opspec.spec.call import Call
from opspec.spec.dtypes import FLOATS, Array
from opspec.spec.op import Attrs, TensorInfo
from opspec_conformance.cases.families import FAMILIES
from opspec_conformance.cases.family import Family, Settings
from opspec_conformance.cases.fills import Source, fill


def generator(*key: object) -> np.random.Generator:
    return np.random.default_rng(int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8]))


@dataclass(frozen=True)
class Sketch:
    op: str
    stratum: str
    label: str
    settings: Settings = field(default_factory=dict)  # those that differ from the family's
    fills: dict[str, str] = field(default_factory=dict)  # by tensor, or "*" for the rest
    plants: dict[str, tuple[str, str]] = field(default_factory=dict)  # (value, place) by tensor
    views: dict[str, str] = field(default_factory=dict)
    graph: int = 0  # 0 is eager; otherwise the backend's first or second graph mode
    before: "Sketch | None" = None
    # Run in every dtype. The others run in the backend's main dtype and in one more.
    core: bool = False
    dtype: str = "float32"
    seed: int = 0

    @property
    def id(self) -> str:
        return f"{self.op}/{self.dtype}/{self.stratum}/{self.label}"

    @property
    def family(self) -> Family:
        return FAMILIES[self.op]

    @property
    def all_settings(self) -> Settings:
        return self.family.defaults | self.settings

    @property
    def shape_key(self) -> tuple[object, ...]:
        """Equal for cases that share one compilation: the same shapes, dtype and attributes."""
        return self.op, self.dtype, repr(self.all_settings), self.graph and self.label

    def _described(self) -> tuple[dict[str, TensorInfo], Attrs]:
        """Each input and the incoming gradient, and the attributes in their one form."""
        settings = self.all_settings
        shapes, given = self.family.arrange(settings)
        op = OPS.find(self.op).holding(shapes)
        infos = {
            name: TensorInfo(shape, self.family.dtype_of(name, settings, self.dtype))
            for name, shape in shapes.items()
        }
        inputs, attrs = op.arguments(*map(infos.get, op.inputs), **given)
        attrs = op.check(*inputs, **attrs)
        y = op.results(inputs, attrs)["y"]
        return infos | ({"grad": y} if y.dtype in FLOATS else {}), attrs

    def tensors(self) -> dict[str, TensorInfo] | None:
        """What the backend would be given, or None if the spec refuses these settings."""
        try:
            return self._described()[0]
        except SpecError:
            return None

    def build(self, graph_modes: Sequence[str] = ()) -> Call:
        infos, attrs = self._described()
        arrays = {name: self._draw(name, info) for name, info in infos.items()}
        self.family.adjust(arrays, self.all_settings)
        for name, view in self.views.items():
            if view == "broadcast" and name in arrays:
                arrays[name] = _repeating(arrays[name], self.label)
        modes = list(graph_modes[: self.graph]) or ["graph"]
        before = self.before and replace(self.before, dtype=self.dtype, seed=self.seed).build()
        op = OPS[self.op].holding(arrays)
        return Call(
            op,
            tuple(arrays.get(name) for name in op.inputs),
            attrs,
            arrays.get("grad"),
            {name: view for name, view in self.views.items() if name in arrays},
            modes[-1] if self.graph else None,
            (before,) if before else (),
        )

    def _draw(self, name: str, info: TensorInfo) -> Array:
        rng = generator(self.id, self.seed, name)
        if info.dtype == "bool":
            return np.asarray(rng.random(info.shape) < 0.5)
        if info.dtype not in FLOATS:
            return np.asarray(rng.integers(1 << 20, size=info.shape)).astype(info.dtype)
        source = Source(rng, info.shape, info.dtype, self.family.kinks)
        return fill(
            self.fills.get(name, self.fills.get("*", "normal")), source, self.plants.get(name)
        )

    def traits(self) -> dict[str, Any]:
        """Everything that failing cases might have in common."""
        traits = self.all_settings | {"dtype": self.dtype}
        traits |= {f"{name} is": view for name, view in self.views.items()}
        traits |= {f"{name} holds": value for name, (value, _) in self.plants.items()}
        traits |= {f"{name} values are": kind for name, kind in self.fills.items() if name != "*"}
        flags = {
            "in graph mode": self.graph > 0,
            "after another call": self.before is not None,
            "an input is a strided view": bool(self.views),
        }
        return traits | {name: True for name, holds in flags.items() if holds}


def _repeating(array: Array, label: str) -> Array:
    """`array` made constant along all axes, or along every second one from the first."""
    step = 1 if label.endswith("-all") else 2
    index = tuple(slice(1 if axis % step == 0 else None) for axis in range(array.ndim))
    return np.array(np.broadcast_to(array[index], array.shape))
