"""A case before its tensors are drawn: small enough to list, send to a worker and shrink."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

import numpy as np

from opspec import SpecError
from opspec.ops import OPS
from opspec.spec.call import Call
from opspec.spec.chain import Chain
from opspec.spec.dtypes import FLOATS, Array
from opspec.spec.op import Attrs, Op, TensorInfo
from opspec_conformance.cases.families import FAMILIES
from opspec_conformance.cases.family import Family, Settings
from opspec_conformance.cases.fills import Source, fill
from opspec_conformance.cases.links import chained

# By the size of its largest tensor, how often a call is made. Threads, and so races, start at
# some size. Fewer cases reach a larger one, so each of those has to try more often.
_RUNS = ((1 << 19, 8), (1 << 17, 4), (1 << 14, 2), (0, 1))


def generator(*key: object) -> np.random.Generator:
    return np.random.default_rng(int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8]))


class Reuse(StrEnum):
    """How a tensor that the backend has met gets its new values."""

    WHOLE = "whole"
    ONE_ELEMENT = "one element"
    RECYCLED = "recycled"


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
    chain: tuple[str, ...] = ()  # names of links, with `OWN` for this op
    forward_only: bool = False
    wanted: tuple[str, ...] | None = None  # the only gradients that are asked for
    updated: tuple[str, ...] = ()  # tensors that held other values in an earlier call
    reuse: Reuse = Reuse.WHOLE
    runs: int | None = None  # None goes by size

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
        # The subsets of the plainest shape count as that shape, so that a sample keeps them.
        wanted = self.wanted if self.settings else None
        return self.op, self.dtype, repr(self.all_settings), self.graph and self.label, wanted

    @property
    def described(self) -> tuple[dict[str, TensorInfo], Attrs, Op]:
        """Each input and the incoming gradient, the attributes in their one form, and the op."""
        settings = self.all_settings
        shapes, given = self.family.arrange(settings)
        op = OPS.find(self.op).holding(shapes)
        infos = {
            name: TensorInfo(shape, self.family.dtype_of(name, settings, self.dtype))
            for name, shape in shapes.items()
        }
        if self.chain:
            (op, infos), given = chained(self.chain, self.op, infos, given), {}
        inputs, attrs = op.arguments(*map(infos.get, op.inputs), **given)
        attrs = op.check(*inputs, **attrs)
        y = op.results(inputs, attrs)["y"]
        if y.dtype in FLOATS and not self.forward_only:
            infos |= {"grad": y}
        if not {*self.updated, *(self.wanted or ())} <= infos.keys():
            raise SpecError(f"{self.id}: the case is about a tensor that is absent")
        return infos, attrs, op

    def tensors(self) -> dict[str, TensorInfo] | None:
        """What the backend would be given, or None if the spec refuses these settings."""
        try:
            return self.described[0]
        except SpecError:
            return None

    @property
    def elements(self) -> int:
        """In all of its tensors, which is what a large case costs."""
        return sum(math.prod(info.shape) for info in (self.tensors() or {}).values())

    def build(self, graph_modes: Sequence[str] = ()) -> Call:
        infos, attrs, op = self.described
        arrays = {name: self._draw(name, info) for name, info in infos.items()}
        self._adjust(op, arrays)
        for name, view in self.views.items():
            if view == "broadcast" and name in arrays:
                arrays[name] = _repeating(arrays[name], self.label)
        modes = list(graph_modes[: self.graph]) or ["graph"]
        before = self.before and replace(self.before, dtype=self.dtype, seed=self.seed).build(
            graph_modes
        )
        largest = max(math.prod(info.shape) for info in infos.values())
        return Call(
            op,
            tuple(arrays.get(name) for name in op.inputs),
            attrs,
            arrays.get("grad"),
            {name: view for name, view in self.views.items() if name in arrays},
            modes[-1] if self.graph else None,
            (before,) if before else (),
            self.wanted,
            self._previous(op, infos, arrays) if self.updated else {},
            self.reuse is Reuse.RECYCLED,
            self.runs or next(runs for size, runs in _RUNS if largest >= size),
        )

    def _adjust(self, op: Op, arrays: dict[str, Array]) -> None:
        if not isinstance(op, Chain):
            self.family.adjust(arrays, self.all_settings)
            return
        for stage in op.stages:
            family, pairs = FAMILIES[stage.op.name], zip(stage.op.inputs, stage.inputs, strict=True)
            names = {key: name for key, name in pairs if name is not None and name in arrays}
            own = {key: arrays[name] for key, name in names.items()}
            family.adjust(own, family.defaults)
            arrays |= {name: own[key] for key, name in names.items()}

    def _previous(
        self, op: Op, infos: dict[str, TensorInfo], arrays: dict[str, Array]
    ) -> dict[str, Array]:
        earlier = {name: array.copy() for name, array in arrays.items()}
        for name in self.updated:
            if self.reuse is Reuse.ONE_ELEMENT:  # which a fingerprint of some elements misses
                earlier[name].flat[arrays[name].size * 5 // 7] += 50
            else:
                earlier[name] = replace(self, label=f"{self.label}-earlier")._draw(
                    name, infos[name]
                )
        self._adjust(op, earlier)
        return {name: earlier[name] for name in self.updated}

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
            "in a chain": bool(self.chain),
            "some gradients are not asked for": self.wanted is not None,
            "a tensor held other values before": bool(self.updated),
        }
        return traits | {name: True for name, holds in flags.items() if holds}


def _repeating(array: Array, label: str) -> Array:
    """`array` made constant along all axes, or along every second one from the first."""
    step = 1 if label.endswith("-all") else 2
    index = tuple(slice(1 if axis % step == 0 else None) for axis in range(array.ndim))
    return np.array(np.broadcast_to(array[index], array.shape))
