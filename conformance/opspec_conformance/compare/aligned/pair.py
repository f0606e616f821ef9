"""Two aligned calls, with B's tensors brought into A's layout."""

import math
from functools import cached_property
from itertools import islice, permutations

import numpy as np

from opspec.spec.dtypes import Array
from opspec.trace.calls import Node, Stored
from opspec_conformance.compare.results import Difference
from opspec_conformance.compare.side import Side, flowing, is_weighted
from opspec_conformance.compare.values import Axes, channels_moved, distance

# Softmax gives nothing to what lies this far below the maximum, and masks lie further.
_MASKED = 1000
_MOST_ORDERS = 24  # that are tried for the activations of an op that commutes


class Pair:
    def __init__(self, sides: tuple[Side, Side], a: Node, b: Node, row: int) -> None:
        self.sides, self.a, self.b, self.row = sides, a, b, row
        names = list(flowing(a))
        rank = len(flowing(b)[names[0]].shape)
        commutes = len(names) > 1 and a.spec.commutes
        orders = list(islice(permutations(names), _MOST_ORDERS)) if commutes else [tuple(names)]
        best = math.inf
        for number, (axes, order) in enumerate(
            (axes, order) for axes in self._layouts(rank) for order in orders
        ):
            names_in_b = dict(zip(names, order, strict=True))
            apart = {name: self._input_distance(name, names_in_b[name], axes) for name in names}
            score = sum(min(value, 2) for value in apart.values())
            if number == 0 or score < best / 2:
                best, self.axes, self.names_in_b, self.inputs_apart = score, axes, names_in_b, apart
            if best < 1e-3:
                break

    def flowing(self, name: str) -> tuple[Stored, Stored]:
        return flowing(self.a)[name], flowing(self.b)[self.names_in_b[name]]

    def load(self, first: Stored, second: Stored, axes: Axes | None = None) -> tuple[Array, Array]:
        """Two tensors that are laid out like the calls' inputs, both in A's layout."""
        axes = self.axes if axes is None else axes
        a, b = self.sides[0].load(first), self.sides[1].load(second)
        b = b.transpose(axes) if b.ndim == len(axes) else b
        # Windows and channels give axes a meaning, so there only axes of size 1 may differ.
        reshaped = a.squeeze().shape == b.squeeze().shape or (
            a.size == b.size and a.ndim != b.ndim and "layout" not in self.a.attrs
        )
        return a, b.reshape(a.shape) if reshaped else b

    def distance(self, first: Stored, second: Stored) -> float:
        return 0.0 if first == second and not self.axes else distance(*self.load(first, second))

    @cached_property
    def apart(self) -> float:
        """The relative difference of the results."""
        return self.distance(self.a.outputs["y"], self.b.outputs["y"])

    @property
    def dtypes(self) -> tuple[str, str]:
        return self.a.outputs["y"].dtype, self.b.outputs["y"].dtype

    def difference(self, kind: str, message: str, *, backward: bool = False) -> Difference:
        names = self.sides[0].name(self.a), self.sides[1].name(self.b)
        sources = [self.a.source, self.b.source]
        return Difference(kind, names[0], message, names[1], sources, None, self.row, backward)

    def _layouts(self, rank: int) -> list[Axes]:
        """The transpositions of B that may apply. The empty one leaves it as it is."""
        if rank < 3:
            return [()]
        first, last = channels_moved(rank)
        if "layout" in self.a.attrs:
            layouts = self.a.attrs["layout"], self.b.attrs["layout"]
            return [() if layouts[0] == layouts[1] else first if layouts[0] == "NCHW" else last]
        time_first: list[Axes] = [(1, 0, 2)] if rank == 3 else []
        return [(), *time_first] if is_weighted(self.a) else [(), first, last, *time_first]

    def _input_distance(self, name: str, name_in_b: str, axes: Axes) -> float:
        first, second = flowing(self.a)[name], flowing(self.b)[name_in_b]
        if first == second and not axes:
            return 0.0
        a, b = self.load(first, second, axes)
        if self.a.op == "softmax" and a.shape == b.shape and a.size:
            # A mask's huge values would hide every other difference.
            axis, a, b = self.a.attrs["axis"], a.astype(np.float64), b.astype(np.float64)
            kept = np.logical_or(*(~(x < x.max(axis, keepdims=True) - _MASKED) for x in (a, b)))
            a, b = a[kept], b[kept]
        return distance(a, b)
