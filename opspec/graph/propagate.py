"""How far a correct implementation of a graph may be from its float64 replay.

Two bounds hold, and each element gets the smaller. The worst case adds up every step's error, so
it is sharp on short graphs. The spread of noisy replays sees errors cancel, so it is sharp on deep
graphs and long sums. docs/judging.md has the derivation.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opspec.expected import Expected, with_last_rounding
from opspec.graph.carry import gap
from opspec.graph.noisy import NoisyReplay, pool_for
from opspec.graph.recomputing import is_recurrence, of_scans, of_tails
from opspec.graph.replay import Graph, Replayed, replay
from opspec.graph.survey import Survey
from opspec.graph.symbols import Symbol
from opspec.graph.together import LARGE, together
from opspec.spec.dtypes import FLOATS, Array
from opspec.spec.rounding import UNSPECIFIED, Precision

REPLAYS = 16
# The chance that the spread of a tensor's replays is so small that a correct result fails.
FALSE_ALARM = 1e-6
# The mean magnitude of a Gaussian, halved: replays are run if they would halve a bound.
_WORTH_REPLAYING = math.sqrt(2 / math.pi) / 2


class Propagated(NamedTuple):
    results: list[Expected]
    gradients: dict[Symbol, Expected]


def propagate(
    results: Sequence[Symbol],
    arrays: Mapping[Symbol, Array],
    grads: Sequence[Array | None] = (),
    accuracy: Sequence[str] = (),
    *,
    wanted: Collection[Symbol] | None = None,
    replays: int = REPLAYS,
) -> Propagated:
    """A value and a bound for each element of each result and, given `grads`, of each gradient.

    `Graph` describes the arguments. More `replays` give a somewhat smaller bound.
    """
    values, errors = propagated_errors(Graph(results, arrays, grads, wanted), accuracy, replays)

    def expected(symbol: Symbol, value: Array, error: Array) -> Expected:
        precision = Precision(symbol.dtype, tuple(accuracy))
        with np.errstate(all="ignore"):
            return with_last_rounding(value, error, symbol.dtype, True, precision)

    return Propagated(
        list(map(expected, results, values.results, errors.results)),
        {x: expected(x, value, errors.gradients[x]) for x, value in values.gradients.items()},
    )


def propagated_errors(
    graph: Graph, accuracy: Sequence[str], replays: int = REPLAYS
) -> tuple[Replayed, Replayed]:
    """The exact tensors, and how far each may be off before its last rounding."""
    propagation = Propagation(graph, accuracy, replays)
    while propagation.done < replays and any(x.is_open for x in propagation.tensors):
        propagation.replay()
    errors, count = propagation.errors(), len(graph.results)
    gradients = dict(zip(graph.wanted, errors[count:], strict=True))
    return propagation.exact, Replayed(errors[:count], gradients)


class Propagation:
    """The worst case at once, and the noisy replays one at a time.

    `tensors` are the results and then the gradients.
    """

    def __init__(self, graph: Graph, accuracy: Sequence[str], replays: int = REPLAYS) -> None:
        self.graph, self.replays, self.done = graph, replays, 0
        survey = Survey(graph, accuracy)
        self.exact = survey.run()
        radii = [survey.radii[x] for x in graph.results]
        radii += [survey.gradient_radii.get(x) for x in graph.wanted]
        each = zip((*graph.results, *graph.wanted), _flat(self.exact), radii, strict=True)
        self.tensors = [
            Spread(value, radius, of_tails(graph.calls, value, x.dtype))
            for x, value, radius in each
        ]
        if graph.wanted and is_recurrence(graph.calls):
            for x, tensor in zip(graph.wanted, self.tensors[len(graph.results) :], strict=True):
                tensor.floor = of_scans(tensor.value, x.dtype)
        self.found, self._pool = survey.found, pool_for(graph)
        self._next: Replayed | None = None

    def replay(self) -> list[Array]:
        first, second = (
            NoisyReplay(self.graph, self.found, self._pool, self.done + n).run for n in (1, 2)
        )
        replayed, self._next = self._next, None
        if replayed is None and self.graph.largest >= LARGE:
            replayed, self._next = together(first, second, self.graph.largest)
        arrays = _flat(replayed or first())
        with np.errstate(all="ignore"):
            for tensor, array in zip(self.tensors, arrays, strict=True):
                if tensor.is_open:
                    tensor.observe(array, self.replays)
        self.done += 1
        return arrays

    def errors(self, replays: int | None = None) -> list[Array]:
        """By the replays so far. Given more `replays`, an estimate of what those would give."""
        with np.errstate(all="ignore"):
            errors = [x.error(self.done, replays or self.done) for x in self.tensors]
        count = len(self.graph.results)
        # Formulas for one gradient differ in where they meet `0 * inf`.
        gradients = [
            np.where(np.isfinite(tensor.value), error, UNSPECIFIED)
            for tensor, error in zip(self.tensors[count:], errors[count:], strict=True)
        ]
        return _free_of_new_nan(self.graph, self.exact.results, errors[:count]) + gradients


def multiple_of_spread(replays: int, elements: int) -> float:
    """How many times the replays' root mean square a correct tensor stays within.

    An error that is sub-Gaussian with the replays' variance passes `t` times their root mean
    square with a chance of at most `2 (1 + t^2 / replays) ^ (-replays / 2)`.
    """
    return math.sqrt(replays * ((2 * max(elements, 1) / FALSE_ALARM) ** (2 / replays) - 1))


class Spread:
    """A result or a gradient, and what the replays have shown of it."""

    def __init__(self, value: Array, radius: Any, least: float) -> None:
        """An element that is not exact gets at `least` so much, and every one gets `floor`."""
        self.value, self.least, self.floor = value, least, 0.0
        self.radius = np.broadcast_to(0.0 if radius is None else radius, value.shape)
        self.is_open = bool(self.radius.any())
        self._unit: Any = None
        self._squares: Any = 0.0

    def observe(self, noisy: Array, replays: int) -> None:
        distance = gap(noisy, self.value)
        if self._unit is None:
            self.is_open = self._may_gain(distance * multiple_of_spread(replays, distance.size))
            # Squares in this unit stay within float64's range.
            self._unit = np.fmax(np.fmin(np.abs(self.value * 1.0) + distance, 1e300), 1e-150)
        if self.is_open:
            self._squares = self._squares + np.square(distance / self._unit)

    def _may_gain(self, spread: Array) -> bool:
        judged = (self.radius != 0) & ~np.isnan(self.value)
        if not np.isfinite(self.radius[judged]).all():
            return True
        shares = np.fmin(spread / self.radius, 1)[judged]
        return bool(shares.size and shares.mean() < _WORTH_REPLAYING)

    def error(self, done: int, replays: int) -> Array:
        """The mean square is taken over `done` replays, and its multiple is that of `replays`."""
        error = self.radius
        if self.is_open and self.value.dtype.kind != "f":
            error = np.where(self._squares == 0, 0.0, error)
        elif self.is_open:
            spread = np.sqrt(self._squares / done) * self._unit
            error = np.fmin(error, multiple_of_spread(replays, self.value.size) * spread)
        if self.least:
            error = np.maximum(error, self.least * (self.radius != 0))
        if self.floor:
            error = np.maximum(error, self.floor)
        return np.where(np.isnan(error), UNSPECIFIED, error)


def _flat(replayed: Replayed) -> list[Array]:
    return [*replayed.results, *replayed.gradients.values()]


def _free_of_new_nan(graph: Graph, values: list[Array], errors: list[Array]) -> list[Array]:
    """A NaN in an input must come through. One that the graph makes is unspecified."""
    if not any(np.isnan(value).any() for value in values):
        return errors
    without = {
        x: np.where(np.isnan(array), 1.0, array) if x.dtype in FLOATS else array
        for x, array in graph.leaves.items()
    }
    others = replay(graph.results, without).results
    return [
        np.where(np.isnan(value), np.where(np.isfinite(other), 0.0, UNSPECIFIED), error)
        for value, other, error in zip(values, others, errors, strict=True)
    ]
