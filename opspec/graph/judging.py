"""Hold arrays against a graph's propagated bound, with no more replays than the verdict needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from opspec.expected import Expected, with_last_rounding
from opspec.graph.averages import Averages
from opspec.graph.carry import gap
from opspec.graph.propagate import REPLAYS, Propagation
from opspec.graph.replay import Graph
from opspec.spec.dtypes import FLOATS, FORMATS, HALVES, Array, widen
from opspec.spec.rounding import Precision
from opspec.spec.whole import Excess

# One implementation's results and then its gradients, with None for those that are not judged.
Side = Sequence[Array | None]

_FEWEST_REPLAYS = 4
# Over all of a graph's values. A smaller graph gets every replay that could tell anything.
_COSTLY_ELEMENTS = 1 << 23
# A value this far under its bound is float64's own noise, around a true 0.
_NOUGHT = 1e-6


@dataclass(frozen=True, eq=False)
class Judged:
    """One tensor of one side. `averages` is there if the graph rounds to a half type."""

    expected: Expected
    actual: Array
    averages: Averages | None = None

    @cached_property
    def shares(self) -> Array:
        return self.expected.share_of_bound(self.actual)

    @cached_property
    def excess(self) -> Excess | None:
        return self.averages.excess(self.actual, self.expected.bound) if self.averages else None

    @cached_property
    def share(self) -> float:
        """Of what rounding explains. Above 1 is a fault."""
        largest = float(self.shares.max(initial=0))
        return self.excess.share if largest <= 1 and self.excess else largest

    @property
    def is_wrong(self) -> bool:
        return self.share > 1

    @cached_property
    def passes_zeros(self) -> bool:
        zeros = np.zeros(self.actual.shape, self.actual.dtype)
        return not Judged(self.expected, zeros, self.averages).is_wrong

    @property
    def is_nought(self) -> bool:
        """Whether the tensor is 0 in theory, so that a bound around 0 is all there is to check."""
        value, bound = self.expected.value, self.expected.bound
        share = 1.0 if self.expected.dtype == "float64" else _NOUGHT
        return bool(np.isfinite(bound).all() and (np.abs(value) <= share * bound).all())

    @property
    def is_mostly_free(self) -> bool:
        return bool(2 * np.count_nonzero(np.isinf(self.expected.bound)) > self.actual.size)

    @property
    def distance(self) -> float:
        """From the exact tensor, as a share of its norm, over the elements that are specified."""
        specified = np.isfinite(self.expected.bound)
        value = self.expected.value[specified]
        with np.errstate(all="ignore"):
            errors = gap(widen(self.actual[specified]), value)
            size = np.linalg.norm(value[np.isfinite(value)].astype(np.float64))
            return float(np.nan_to_num(np.linalg.norm(errors), nan=np.inf) / (size or 1))


def judge(
    graph: Graph, sides: Sequence[Side], accuracy: Sequence[str] = ()
) -> list[list[Judged | None]]:
    """Each side's tensors, which have the shapes of `graph.results` and then of `graph.wanted`.

    On a costly graph it stops at the first side's first certain fault, so others may be missed.
    """
    propagation, symbols = Propagation(graph, accuracy), (*graph.results, *graph.wanted)
    u = max((FORMATS[x.dtype].u for x in graph.consumers if x.dtype in HALVES), default=None)
    averages = [
        Averages(tensor.value, x.dtype, u, tensor.least) if u and x.dtype in FLOATS else None
        for x, tensor in zip(symbols, propagation.tensors, strict=True)
    ]
    is_costly = sum(math.prod(x.shape) for x in graph.consumers) > _COSTLY_ELEMENTS

    def judged(errors: Sequence[Array], whole: bool = True) -> list[list[Judged | None]]:
        with np.errstate(all="ignore"):
            expected = [
                with_last_rounding(t.value, e, x.dtype, True, Precision(x.dtype, tuple(accuracy)))
                for x, t, e in zip(symbols, propagation.tensors, errors, strict=True)
            ]
        return [
            [
                None if array is None else Judged(one, array, average if whole else None)
                for one, array, average in zip(expected, side, averages, strict=True)
            ]
            for side in sides
        ]

    uncovered = [_Uncovered(propagation, side, [x.dtype for x in symbols]) for side in sides]
    while propagation.done < REPLAYS and (u or any(x.is_open for x in propagation.tensors)):
        for average, array in zip(averages, propagation.replay(), strict=True):
            if average:
                average.observe(array)
        if not is_costly or not _FEWEST_REPLAYS <= propagation.done < REPLAYS:
            continue
        if not any(side.remains() for side in uncovered):
            found = judged(propagation.errors(REPLAYS))
            if not any(x and x.is_wrong for side in found for x in side):
                return found
        elif propagation.done == _FEWEST_REPLAYS:
            found = judged(propagation.errors(), whole=False)
            if any(x and x.is_wrong for x in found[0]):
                return found
    return judged(propagation.errors())


class _Uncovered:
    """The elements of one side that could still fail. More replays only widen a bound."""

    def __init__(self, propagation: Propagation, side: Side, dtypes: Sequence[str]) -> None:
        self._propagation, self._side, self._dtypes = propagation, side, dtypes
        self._open = [number for number, array in enumerate(side) if array is not None]

    def remains(self) -> bool:
        while self._open and self._is_covered(self._open[-1]):
            self._open.pop()
        return bool(self._open)

    def _is_covered(self, number: int) -> bool:
        tensor, dtype = self._propagation.tensors[number], self._dtypes[number]
        with np.errstate(all="ignore"):
            error = gap(widen(self._side[number]), tensor.value)
            if dtype in FLOATS:
                error -= FORMATS[dtype].u * np.abs(tensor.value) + FORMATS[dtype].tiny
            least = tensor.error(REPLAYS, REPLAYS)
            return bool(((error <= least) | (error == 0) | np.isinf(least)).all())
