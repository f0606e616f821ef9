"""A replay in which every step errs at random, in proportion to its bound."""

import functools
import math
import random
from typing import Any

import numpy as np

from opspec.errors import SpecError
from opspec.graph import behaviour
from opspec.graph.carry import Radii, carried, carried_back, hair
from opspec.graph.replay import Graph, Operands, Replay, backward, forward
from opspec.graph.rounding import amplitude
from opspec.graph.survey import Findings, Place
from opspec.graph.symbols import Symbol
from opspec.spec.dtypes import FLOATS, HALVES, Array
from opspec.spec.steps import DEVIATIONS

_CLASS_BITS = 12
# Drops a float32's sign and exponent, and mixes its other bits into the highest.
_HASH = np.uint32((2654435761 << 9) % 2**32)
_SMALL_POOL = 1 << 16
_PIECE = 1 << 15


class Noise:
    """Gaussian shares of a bound, with the variance of an error that is uniform within it.

    Equal values get the same share, as they round alike. Two more of half that size stand for
    equal values that take different paths, and for a bias that the whole tensor has. A half type
    has no such bias, as its errors are roundings to the nearest value and no approximations.
    """

    def __init__(self, pool: Array, seed: int) -> None:
        self._pool, self.random = pool, random.Random(seed)

    def draw(self, shape: tuple[int, ...]) -> Array:
        size = math.prod(shape)
        start = self.random.randrange(len(self._pool) - size + 1)
        return self._pool[start : start + size].reshape(shape)

    def moved(self, value: Array, amplitude: Array, biased: bool = True) -> Array:
        table = 2 * self.draw((1 << _CLASS_BITS,)) + self.draw(()) * biased
        own = self.draw(amplitude.shape)
        if amplitude.size <= _PIECE or value.shape != amplitude.shape:
            return np.asarray(value + _errors(table, own, amplitude))
        # A piece at a time, as whole temporaries of a large tensor leave the cache.
        flat, moved = [np.ravel(x) for x in (value, own, amplitude)], np.empty(value.size)
        for start in range(0, value.size, _PIECE):
            x, *rest = (array[start : start + _PIECE] for array in flat)
            np.add(x, _errors(table, *rest), out=moved[start : start + _PIECE])
        return moved.reshape(value.shape)


def _errors(table: Array, own: Array, amplitude: Array) -> Array:
    """Equal values have equal amplitudes, and so the same entry of the table."""
    if amplitude.itemsize == 8:
        bits = (amplitude.view(np.int64) >> 29).astype(np.uint32)
    else:
        bits = amplitude.view(np.uint32)
    return np.asarray((table.take(bits * _HASH >> 32 - _CLASS_BITS) + own) * amplitude)


def pool_for(graph: Graph) -> Array:
    """The numbers that all of a graph's replays draw on."""
    return _small_pool() if 2 * graph.largest <= _SMALL_POOL else _pool(graph.largest * 5 // 4)


def _pool(size: int) -> Array:
    numbers = np.random.default_rng(0).standard_normal(max(size, _SMALL_POOL), np.float32)
    return numbers * np.float32(0.5 / math.sqrt(3))


@functools.cache
def _small_pool() -> Array:
    return _pool(_SMALL_POOL)


class NoisyReplay(Replay):
    """Where a step may jump, it goes by its operands' noise times `DEVIATIONS`.

    So a jump that rounding rarely makes is made in most replays. Every second one makes all such
    jumps, and the others a random half, in case two of them cancel.
    """

    def __init__(self, graph: Graph, found: Findings, pool: Array, number: int) -> None:
        super().__init__(graph)
        self._found, self._noise, self._number = found, Noise(pool, number), number

    def leaf(self, symbol: Symbol, array: Array) -> Array:
        return self._moved(symbol, array)

    def seed(self, symbol: Symbol, grad: Array) -> Array:
        return self._moved((symbol, "seed"), grad)

    def gradient(self, symbol: Symbol, total: Array) -> Array:
        return self._moved((symbol, "sum"), np.asarray(total))

    def forward(self, node: Symbol, operands: Operands) -> Array:
        try:
            y = self._jumped(node, operands) if node in self._found.guarded else None
            y = forward(node, operands) if y is None else y
        except SpecError:  # an index in doubt has left its range
            y = self._noise.draw(node.shape) > 0
            return np.full(node.shape, np.nan) if node.dtype in FLOATS else y.astype(node.dtype)
        if node.dtype in FLOATS:
            return self._moved(node, y)
        free = self._found.noise.get(node)
        return y if free is None else np.where(self._some(np.isnan(free)), y ^ True, y)

    def backward(self, node: Symbol, grad: Array, operands: Operands) -> Operands:
        jumps: Radii = [None] * len(operands)
        if node in self._found.guarded and behaviour.jumps(node):
            exact, reach = self._found.guarded[node][0], self._reach(node, operands)
            jumps = carried_back(node, grad, None, exact, reach)
            operands = self._within_reach(node, operands)
        if node in self._found.poles:
            operands = self._without_poles(node, operands)
        try:
            terms = list(backward(node, grad, operands))
        except SpecError:
            terms = [x and np.full(x.shape, np.nan) for x in node.inputs]
        for i, x in enumerate(self.graph.routes[node]):
            if x is not None:
                term = np.asarray(terms[i])
                if jumps[i] is not None and jumps[i].any():
                    like = grad if grad.shape == term.shape else term
                    term = self._noise.moved(term, amplitude(jumps[i], like))
                terms[i] = self._moved((node, i), term)
        return terms

    def _moved(self, place: Place, value: Array) -> Array:
        if (noise := self._found.noise.get(place)) is not None:
            symbol = place if isinstance(place, Symbol) else place[0]
            value = self._noise.moved(value, noise, symbol.dtype not in HALVES)
            if (rows := self._found.rows.get(place)) is not None:
                value = value + noise * (self._noise.draw(rows) / 2)
        if place in self._found.ceilings:
            exact, ceiling = self._found.ceilings[place]
            overflows = np.abs(exact) + DEVIATIONS * np.abs(value - exact) > ceiling
            # Not in all replays, as what follows from the finite value is right too.
            if self._number % 4:
                value = np.where(self._some(overflows), np.copysign(np.inf, exact), value)
        return value

    def _some(self, doubtful: Array) -> Array:
        return doubtful if self._number % 2 else doubtful & (self._noise.draw(doubtful.shape) > 0)

    def _reach(self, node: Symbol, operands: Operands) -> Radii:
        """How far each operand may be from the exact one, by this replay and at worst."""
        found: list[Array | None] = []
        for x, exact, radius in zip(operands, *self._found.guarded[node], strict=True):
            if radius is None or x.dtype.kind != "f":
                found.append(None)
                continue
            reach = np.where(_same(x, exact), 0.0, DEVIATIONS * np.abs(x - exact))
            found.append(np.asarray(np.fmin(reach, radius)))
        return found

    def _within_reach(self, node: Symbol, operands: Operands) -> Operands:
        """No further off than they can be: a comparison reads an input as it is."""
        found = []
        for x, exact, radius in zip(operands, *self._found.guarded[node], strict=True):
            if radius is not None and x.dtype.kind == "f":
                x = np.where(np.abs(x - exact) > radius, exact + np.copysign(radius, x - exact), x)
            found.append(exact if radius is None else x)
        return found

    def _without_poles(self, node: Symbol, operands: Operands) -> Operands:
        """With NaN for each element that may reach the call's pole."""
        side, distance = self._found.poles[node]
        reach = self._reach(node, operands)[side]
        near = ~(reach < distance) & (reach != 0)
        return [np.where(near, np.nan, x) if i == side else x for i, x in enumerate(operands)]

    def _jumped(self, node: Symbol, operands: Operands) -> Array | None:
        exact = self._found.guarded[node][0]
        if node in self._found.poles:
            operands = self._without_poles(node, operands)
            if not behaviour.is_stepped(node):
                return forward(node, operands)
        if behaviour.name_of(node) in behaviour.POSITIONS:
            return self._other_positions(node, operands)
        if behaviour.name_of(node) in behaviour.SELECTIONS and self._found.compares:
            return self._selected(node, operands)
        if not behaviour.is_stepped(node):
            return None
        y, right = forward(node, self._within_reach(node, operands)), forward(node, exact)
        reach = self._reach(node, operands)
        if (jump := carried(node, right, exact, reach)) is None:
            return y
        if node.dtype in FLOATS:
            return self._noise.moved(y, amplitude(jump, y))
        if node.dtype == "bool":
            y = np.where(self._some(jump != 0), ~right, y)
            # A value is in no doubt against itself, as against its row's maximum.
            if behaviour.name_of(node) in behaviour.COMPARISONS and self._found.compares:
                y = np.where((operands[0] == operands[1]) & (exact[0] == exact[1]), right, y)
            return y
        ends = [forward(node, [exact[0] + side * reach[0]]) for side in (-1, 1)]
        return self._another(right, ends, y)

    def _selected(self, node: Symbol, operands: Operands) -> Array | None:
        """Off by a hair where a rival is within reach, and so no longer the winner itself."""
        if node.dtype not in FLOATS:
            return None
        exact = self._found.guarded[node][0]
        pairs = list(zip(operands, exact, strict=True))

        def stretched(by: float) -> Array:
            moved = [
                c if c is None else np.where(_same(x, c), c, c + by * (x - c)) for x, c in pairs
            ]
            return forward(node, moved)

        # While one element wins, the result is linear in the noise.
        y, bend = forward(node, operands), stretched(DEVIATIONS) + stretched(-DEVIATIONS)
        is_contested = np.abs(bend - 2 * forward(node, exact)) > 16 * hair(y)
        return np.where(is_contested, y + hair(y), y)

    def _other_positions(self, node: Symbol, operands: Operands) -> Array:
        (x,), ((exact,), (radius,)) = operands, self._found.guarded[node]
        x, centre = 1.0 * (exact if radius is None else x), 1.0 * exact
        step = np.where(_same(x, centre) | (radius == 0), 0.0, DEVIATIONS * (x - centre))
        if behaviour.name_of(node) == "top_indices":
            step = step + 16 * hair(centre) * self._noise.draw(centre.shape)
        ends = [forward(node, [centre + side * step]) for side in (-1, 1)]
        return self._another(forward(node, [exact]), ends, forward(node, [x]))

    def _another(self, right: Array, ends: list[Array], y: Array) -> Array:
        other = np.where(ends[0] != right, *ends)
        return np.where(self._some(other != right), other, y)


def _same(first: Array, second: Array) -> Any:
    return (first == second) | (np.isnan(first) & np.isnan(second))
