"""Pair the calls of two traces by their values, their weights and their neighbours.

Names and order only break ties, so other layer names and reordered branches do no harm.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

import numpy as np

from opspec.spec.dtypes import Array
from opspec.trace.calls import LOSS, OUTPUT, Node, Stored
from opspec_conformance.compare.side import Side, flowing, weight_of
from opspec_conformance.compare.values import channels_moved

_SAMPLES = 256
# Samples closer than the first are all equally good; further than the second, they are unrelated.
_TIED, _UNRELATED = 1e-5, 0.05
# How many calls of one side a neighbour may lie beyond.
_REACH = 4


def align(a: Side, b: Side) -> dict[Node, Node]:
    """Each paired call's partner, in both directions."""
    aligner = _Aligner(a, b)
    aligner.pair_outputs()
    aligner.pair_by_values(lambda call: [_first(call), call.outputs["y"]])
    aligner.pair_by_values(lambda call: [call.outputs["y"]])
    aligner.pair_by_values(lambda call: [_first(call)])
    aligner.pair_by_values(_filters)
    aligner.pair_neighbours()
    aligner.pair_endings()
    return aligner.partners


def _kind(call: Node) -> tuple[str, tuple[str, ...]]:
    """Calls of a variadic op pair only if they join as many tensors."""
    return call.op, tuple(flowing(call))


def _first(call: Node) -> Stored:
    return next(iter(flowing(call).values()))


def _filters(call: Node) -> list[Stored]:
    """Per-channel weights are left out: fresh norm layers all hold the same."""
    weight = weight_of(call)
    return [weight] if weight and len(weight.shape) > 1 else []


class _Aligner:
    def __init__(self, a: Side, b: Side) -> None:
        self.sides = (a, b)
        self.partners: dict[Node, Node] = {}
        self._samples: dict[Stored, Array] = {}

    def pair(self, first: Node, second: Node) -> bool:
        free = first not in self.partners and second not in self.partners
        if free:
            self.partners |= {first: second, second: first}
        return free

    def pair_outputs(self) -> None:
        """In order, so that swapped outputs show. If one side has more, values must decide."""
        first, second = self._free_outputs()
        if len(first) == len(second):
            for pair in zip(first, second, strict=True):
                self.pair(*pair)

    def pair_by_values(self, tensors: Callable[[Node], list[Stored]]) -> None:
        def sizes(call: Node) -> Hashable:
            return tuple(int(np.prod(stored.shape)) for stored in tensors(call))

        for group in self._groups(sizes):
            if not tensors(group[0][0]):
                continue
            apart = np.zeros((len(group[0]), len(group[1])))
            for which in range(len(tensors(group[0][0]))):
                first, second = (
                    np.stack([self._sample(side, tensors(call)[which]) for call in calls])
                    for side, calls in zip(self.sides, group, strict=True)
                )
                apart = np.maximum(apart, _distances(first, second))
            rows, columns = np.nonzero(apart < _UNRELATED)
            rank = np.ceil(np.log2(np.maximum(apart[rows, columns], _TIED)))
            for pick in np.argsort(rank, kind="stable"):
                self.pair(group[0][rows[pick]], group[1][columns[pick]])

    def pair_neighbours(self) -> None:
        """Grow outwards from the pairs so far, nearest and most alike first."""
        a, b = self.sides
        queue: list[tuple[tuple[int, ...], Node, Node]] = []
        ticket = itertools.count()

        def offer(first: Node | None, second: Node | None) -> None:
            for (near, x), (far, y) in itertools.product(
                self._free_below(a, first), self._free_below(b, second)
            ):
                if _kind(x) == _kind(y) and x.op != OUTPUT:
                    heapq.heappush(queue, ((near + far, *_unlikeness(x, y), next(ticket)), x, y))

        offer(None, None)
        for call in a.steps:
            if call in self.partners:
                offer(call, self.partners[call])
        while queue:
            _, first, second = heapq.heappop(queue)
            if self.pair(first, second):
                offer(first, second)

    def pair_endings(self) -> None:
        """Make sure that calls left over at the end are followed by something to compare."""
        if all(any(call.op == OUTPUT for call in side.steps) for side in self.sides):
            for pair in zip(*self._free_outputs(), strict=False):
                self.pair(*pair)
            return
        last = [
            [call for call in side.steps if call.op not in (OUTPUT, LOSS)][-1:]
            for side in self.sides
        ]
        if all(last) and any(calls[0] not in self.partners for calls in last):
            self.pair(*(side.add_output(c[0]) for side, c in zip(self.sides, last, strict=True)))

    def _free_outputs(self) -> list[list[Node]]:
        return [
            [call for call in side.steps if call.op == OUTPUT and call not in self.partners]
            for side in self.sides
        ]

    def _free_below(self, side: Side, call: Node | None) -> list[tuple[int, Node]]:
        found = side.descendants(call, self.partners, _REACH)
        return [item for item in found if item[1] not in self.partners]

    def _groups(self, key: Callable[[Node], Hashable]) -> Iterable[tuple[list[Node], list[Node]]]:
        """The free calls of both sides that share an op and a key."""
        groups: dict[Hashable, tuple[list[Node], list[Node]]] = defaultdict(lambda: ([], []))
        for number, side in enumerate(self.sides):
            for call in side.steps:
                if call not in self.partners:
                    groups[_kind(call), key(call)][number].append(call)
        return [group for group in groups.values() if all(group)]

    def _sample(self, side: Side, stored: Stored) -> Array:
        """Elements at fixed places: as the tensor lies, and with its last axis as channels."""
        if stored not in self._samples:
            array = np.atleast_1d(side.load(stored))
            moved = array.transpose(channels_moved(array.ndim)[0]) if array.ndim > 2 else array
            places = np.random.default_rng(0).integers(max(array.size, 1), size=_SAMPLES)
            picked = [view.flat[places] if array.size else places * 0 for view in (array, moved)]
            self._samples[stored] = np.nan_to_num(np.array(picked, float)).clip(-1e30, 1e30)
        return self._samples[stored]


def _distances(first: Array, second: Array) -> Array:
    """Between each two samples, in whichever layouts agree best. NaN where both are all zeros."""
    found = []
    for i, j in ((0, 0), (0, 1), (1, 0)):
        x, y = first[:, i], second[:, j]
        total = np.square(x).sum(1)[:, None] + np.square(y).sum(1)
        with np.errstate(all="ignore"):
            found.append(np.sqrt(np.maximum(2 - 4 * (x @ y.T) / total, 0)))
    return np.asarray(np.fmin.reduce(found))


def _unlikeness(first: Node, second: Node) -> tuple[int, ...]:
    weights = [weight_of(call) for call in (first, second)]
    return (
        weights[0] != weights[1],
        sorted(first.outputs["y"].shape) != sorted(second.outputs["y"].shape),
        first.layer != second.layer,
        sum(value != second.attrs[key] for key, value in first.attrs.items()),
    )
