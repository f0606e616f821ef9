"""Hold arrays against a graph's propagated bound, with no more replays than the verdict needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from opspec.expected import Expected, with_last_rounding
from opspec.graph.averages import Averages
from opspec.graph.carry import gap
from opspec.graph.propagate import REPLAYS, Propagation
from opspec.graph.ranks import ruled_out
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
_MOST_REPLAYS = 128
# In elements over all replays: a few seconds' work. A call costs as much as so many by itself.
_AFFORDABLE, _ELEMENTS_A_CALL = 1 << 27, 1 << 12
# In roundings of the norm. A kernel that is nearer than this to the exact tensor is seldom wrong.
_FAR, _FAR_IN_WIDE_TYPES = 3, 256


@dataclass(frozen=True, eq=False)
class Judged:
    """One tensor of one side. With `averages`, it is judged as a whole too."""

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
    def has_free_elements(self) -> bool:
        return bool(np.isinf(self.expected.bound).any())

    @property
    def is_mostly_free(self) -> bool:
        return bool(2 * np.count_nonzero(np.isinf(self.expected.bound)) > self.actual.size)

    @cached_property
    def distance(self) -> float:
        """From the exact tensor, as a share of its norm, over the elements that are specified."""
        specified = np.isfinite(self.expected.bound)
        value = self.expected.value[specified]
        with np.errstate(all="ignore"):
            errors = gap(widen(self.actual[specified]), value)
            size = np.linalg.norm(value[np.isfinite(value)].astype(np.float64))
            distance = float(np.linalg.norm(errors) / (size or 1))
        return math.inf if math.isnan(distance) else distance


def judge(
    graph: Graph, sides: Sequence[Side], accuracy: Sequence[str] = ()
) -> list[list[Judged | None]]:
    """Each side's tensors, which have the shapes of `graph.results` and then of `graph.wanted`.

    On a costly graph it stops at the first side's first certain fault, so others may be missed.
    """
    judging = _Judging(graph, sides, accuracy)
    elements = sum(math.prod(x.shape) for x in graph.consumers)
    found = judging.by_first_replays(is_costly=elements > _COSTLY_ELEMENTS)
    affordable = _AFFORDABLE // (elements + _ELEMENTS_A_CALL * len(graph.calls) + 1)
    if judging.u and affordable >= 2 * REPLAYS:
        judging.sharpen(found, min(affordable, _MOST_REPLAYS))
    elif not judging.u and affordable >= _FEWEST_REPLAYS:
        judging.add_averages(found)
    judging.narrow_ties(found)
    return found


class _Judging:
    """`u` is the roundoff of the graph's coarsest half type, if it has one."""

    def __init__(self, graph: Graph, sides: Sequence[Side], accuracy: Sequence[str]) -> None:
        self._propagation, self._sides = Propagation(graph, accuracy), sides
        self._dtypes = [x.dtype for x in (*graph.results, *graph.wanted)]
        self._accuracy = tuple(accuracy)
        halves = (FORMATS[x.dtype].u for x in graph.consumers if x.dtype in HALVES)
        self.u = max(halves, default=0.0)
        self._averages = [
            Averages(x.value, dtype, self.u, x.least) if self.u and dtype in FLOATS else None
            for dtype, x in zip(self._dtypes, self._propagation.tensors, strict=True)
        ]

    def by_first_replays(self, is_costly: bool) -> list[list[Judged | None]]:
        propagation = self._propagation
        uncovered = [_Uncovered(propagation, side, self._dtypes) for side in self._sides]
        while propagation.done < REPLAYS:
            if not self.u and not any(x.is_open for x in propagation.tensors):
                break
            self._replay()
            if not is_costly or not _FEWEST_REPLAYS <= propagation.done < REPLAYS:
                continue
            if not any(side.remains() for side in uncovered):
                found = self._judged(REPLAYS)
                if not any(x and x.is_wrong for side in found for x in side):
                    return found
            elif propagation.done == _FEWEST_REPLAYS:
                found = self._judged(_FEWEST_REPLAYS, whole=False)
                if any(x and x.is_wrong for x in found[0]):
                    return found
        return self._judged(propagation.done)

    def sharpen(self, found: list[list[Judged | None]], replays: int) -> None:
        """More replays halve a bound. They are run where that may change a verdict."""
        doubtful = [
            (side, number)
            for side, tensors in enumerate(found)
            if not any(x and x.is_wrong for x in tensors)
            for number, x in enumerate(tensors)
            if x and x.averages and (x.distance > _FAR * self.u or _is_blunt(x))
        ]
        if not doubtful:
            return
        hoped = self._judged(_MOST_REPLAYS**2)
        doubtful = [(s, n) for s, n in doubtful if _would_change(found[s][n], hoped[s][n])]
        while doubtful and self._propagation.done < replays:
            self._replay()
        sharper = self._judged(replays) if doubtful else found
        for side, number in doubtful:
            found[side][number] = sharper[side][number]

    def add_averages(self, found: list[list[Judged | None]]) -> None:
        """In a wide type, only a tensor that passes and is far off is judged as a whole."""
        tensors = self._propagation.tensors
        far = [
            (side, number, x)
            for side, judged in enumerate(found)
            if not any(x and x.is_wrong for x in judged)
            for number, x in enumerate(judged)
            if x and x.expected.dtype in FLOATS and tensors[number].is_open and not x.is_nought
            if x.distance > _FAR_IN_WIDE_TYPES * FORMATS[x.expected.dtype].u
        ]
        coarsest = max((FORMATS[x].u for x in self._dtypes if x in FLOATS), default=0.0)
        for _, number, x in far:
            least = max(tensors[number].least, tensors[number].floor)
            self._averages[number] = Averages(x.expected.value, x.expected.dtype, coarsest, least)
        for _ in range(REPLAYS if far else 0):
            self._replay()
        for side, number, x in far:
            found[side][number] = Judged(x.expected, x.actual, self._averages[number])

    def narrow_ties(self, found: list[list[Judged | None]]) -> None:
        """An index that is in doubt may be one of its rivals, and not just any number."""
        propagation = self._propagation
        for side in found:
            for number, result in enumerate(propagation.graph.results):
                if not (x := side[number]) or result.dtype in FLOATS or not x.has_free_elements:
                    continue
                if (wrong := ruled_out(result, propagation.found, x.actual)) is not None:
                    bound = np.where(wrong, 0.0, x.expected.bound)
                    side[number] = Judged(replace(x.expected, bound=bound), x.actual)

    def _replay(self) -> None:
        for average, array in zip(self._averages, self._propagation.replay(), strict=True):
            if average:
                average.observe(array)

    def _judged(self, replays: int, whole: bool = True) -> list[list[Judged | None]]:
        """With the limits of so many `replays`."""
        propagation = self._propagation
        each = zip(self._dtypes, propagation.tensors, propagation.errors(replays), strict=True)
        with np.errstate(all="ignore"):
            expected = [
                with_last_rounding(x.value, error, dtype, True, Precision(dtype, self._accuracy))
                for dtype, x, error in each
            ]
        averages = [x.as_after(replays) if x and whole else None for x in self._averages]
        return [
            [
                None if array is None else Judged(one, array, average)
                for one, array, average in zip(expected, side, averages, strict=True)
            ]
            for side in self._sides
        ]


def _is_blunt(judged: Judged) -> bool:
    return not judged.is_nought and judged.passes_zeros


def _would_change(now: Judged | None, hoped: Judged | None) -> bool:
    assert now is not None and hoped is not None
    return hoped.is_wrong or (_is_blunt(now) and not hoped.passes_zeros)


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
