"""The one exact replay of a graph, which finds each call's own error and the worst case of all."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opspec.graph import behaviour, recomputing
from opspec.graph.carry import UNKNOWN, Radii, Radius, carried, carried_back
from opspec.graph.replay import Graph, Operands, Replay, backward, by_input, op_of
from opspec.graph.rounding import Rounding, amplitude, number_error, plus, share_of_terms
from opspec.graph.symbols import Symbol
from opspec.graph.together import together
from opspec.spec.dtypes import FLOATS, FORMATS, HALVES, Array, summing_dtype
from opspec.spec.rounding import ROUNDS_ONCE, Precision, magnitude
from opspec.spec.sharing import once

# A value, the sum of its gradient's terms, or one term: that from a call to one of its inputs.
Place = Symbol | tuple[Symbol, int | str]
_OFF_INTEGERS = 2.0**-30


@dataclass
class Findings:
    """What the noisy replays need."""

    noise: dict[Place, Array] = field(default_factory=dict)
    # Where each row has an error in common, the shape with one element for each.
    rows: dict[Place, tuple[int, ...]] = field(default_factory=dict)
    # The exact operands and their radii, for calls that may jump.
    guarded: dict[Symbol, tuple[Operands, Radii]] = field(default_factory=dict)
    # For a call that may be near a pole: which input, and how far from it.
    poles: dict[Symbol, tuple[int, Array]] = field(default_factory=dict)
    # The exact values that may overflow, and the largest that their type holds.
    ceilings: dict[Place, tuple[Array, float]] = field(default_factory=dict)
    # Whether some call compares a value that may be off with more than a plain number.
    compares: bool = False


@dataclass
class _Sum:
    """The terms of one gradient so far."""

    radius: Radius = None
    mass: Any = 0.0
    count: Any = 0
    whole: bool = True


class Survey(Replay):
    """After `run`, `radii` holds the results' worst cases and `gradient_radii` the gradients'.

    Those leave out the last rounding, where it is one call's.
    """

    def __init__(self, graph: Graph, accuracy: Sequence[str]) -> None:
        super().__init__(graph)
        self.accuracy, self.found = tuple(accuracy), Findings()
        self.radii: dict[Symbol, Radius] = {}
        self.gradient_radii: dict[Symbol, Radius] = {}
        self._sums: dict[Symbol, _Sum] = {}
        self._results, self._wanted = set(graph.results), set(graph.wanted)
        self._verbatim: set[Symbol] = set()  # values that are still an input's elements

    def leaf(self, symbol: Symbol, array: Array) -> Array:
        self.radii[symbol] = None
        if symbol.dtype not in FLOATS:
            return array
        readers = [self._precision(node).dtype for node in self.graph.consumers[symbol]]
        is_number = symbol.dtype == "float64" and not symbol.ndim
        dtypes = {x for x in readers if x in FLOATS} if is_number else {symbol.dtype}
        error = noise = None
        for dtype in sorted(dtypes):
            error = plus(error, number_error(array, dtype, is_number))
            if is_number and FORMATS[dtype].max < abs(array) < np.inf:
                self.found.ceilings[symbol] = array, FORMATS[dtype].max
        error = plus(error, self._unseen_rounding(symbol, array))
        self.radii[symbol] = UNKNOWN if symbol in self.found.ceilings else error
        if symbol in self.graph.given and not is_number:
            self._verbatim.add(symbol)
            noise = _input_move(symbol, array)
        self._note(symbol, plus(noise, error), array)
        return array

    def forward(self, node: Symbol, operands: Operands) -> Array:
        op, p = op_of(node), self._precision(node)
        radii = self._radii_of(node, operands)
        y = op.name_outputs(once(op.forward, *operands, **node.attrs))["y"]
        y = np.asarray(y, np.float64 if node.dtype in FLOATS else node.dtype)
        own, moved = together(
            lambda: op.forward_error(p, y, *map(_as_met, operands, radii), **node.attrs),
            lambda: carried(node, y, operands, radii),
            y.size,
        )
        own = op.name_outputs(own)["y"]
        if op.name == "softmax" and radii[0] is not None:
            own = own + recomputing.of_probabilities(p, y, operands[0], node.attrs["axis"])
        self._guard(node, operands, radii)
        if node.dtype not in FLOATS:
            if np.isinf(own).any():
                self.found.noise[node] = np.where(np.isinf(own), np.nan, np.zeros(y.shape))
            self.radii[node] = plus(moved, self.found.noise.get(node))
            return y
        rounds = behaviour.rounds(node)
        if not rounds and any(x in self._verbatim for x in node.inputs):
            self._verbatim.add(node)
        if rounds and not np.isfinite(y).all():
            own = np.where(_is_doubtful_infinity(node, y, operands), np.inf, own)
        is_last = node in self._results and not self.graph.consumers[node]
        held = self._held(node, node.dtype) if rounds and not is_last else None
        typical = self._typical(node, node, node)
        scales, counts = self._addition(node, operands), _counts_roundings(node, held)
        step = Rounding(y, own, moved, held, *scales, typical=typical, counts=counts)
        self.radii[node] = self._settle(node, step)
        return y

    def seed(self, symbol: Symbol, grad: Array) -> Array:
        error = plus(number_error(grad, symbol.dtype, False), self._unseen_rounding(symbol, grad))
        self._note((symbol, "seed"), error, grad)
        self._add(symbol, grad, error)
        return grad

    def backward(self, node: Symbol, grad: Array, operands: Operands) -> Operands:
        op, p, incoming = op_of(node), self._precision(node), self.gradient_radii[node]
        radii = self._radii_of(node, operands)
        terms = backward(node, grad, operands)
        met = map(_as_met, (grad, *operands), (incoming, *radii))
        own, moved = together(
            lambda: by_input(node, op.backward_error(p, *met, **node.attrs)),
            lambda: carried_back(node, grad, incoming, operands, radii),
            grad.size,
        )
        if op.name == "softmax" and radii[0] is not None:
            y, axis = once(op.forward, *operands, **node.attrs), node.attrs["axis"]
            own = [own[0] + recomputing.of_score_gradients(p, grad, y, operands[0], axis)]
        if op.name in ("exp", "exp2"):
            own = [own[0] + recomputing.of_exponential(p, grad, self.graph.consumers[node])]
        for i, x in enumerate(self.graph.routes[node]):
            if x is None:
                continue
            is_last = x in self._wanted and x not in self.graph.routes and self.graph.terms[x] == 1
            held = None if is_last else self._held(node, x.dtype)
            if behaviour.is_float_cast(node):
                multiplies = not behaviour.holds(x.dtype, node.dtype)
            else:
                multiplies = behaviour.rounds(node) and op.name not in _PASSING
            term, typical = np.asarray(terms[i]), self._typical(node, (node, i), x)
            if op.name in ("mul", "div") and p.u > p.sum_u and term.size < grad.size:
                other = 1 / operands[1] if (op.name, i) == ("div", 0) else operands[1 - i]
                typical = share_of_terms(grad * other, x.shape)
            step = Rounding(
                term,
                own[i],
                moved[i],
                held,
                passes=not multiplies,
                typical=typical,
                counts=_counts_roundings(node, held),
            )
            self._add(x, terms[i], self._settle((node, i), step))
        return terms

    def gradient(self, symbol: Symbol, total: Array) -> Array:
        terms, total = self._sums.pop(symbol), np.asarray(total)
        radius = terms.radius
        if self.graph.terms[symbol] > 1:
            # In any order, each addition's result is at most the terms' total magnitude.
            held = self._held(symbol, symbol.dtype)
            exact = terms.whole and radius is None and np.all(terms.mass * FORMATS[held].u <= 1)
            additions = 0 if exact else np.maximum(terms.count - 1, 0)
            step = Rounding(total, 0.0, radius, held, terms.mass, passes=True, times=additions)
            radius = self._settle((symbol, "sum"), step)
        self.gradient_radii[symbol] = radius
        return total

    def forget(self, symbol: Symbol) -> None:
        if symbol not in self._results:
            self.radii.pop(symbol, None)
        if symbol not in self._wanted:
            self.gradient_radii.pop(symbol, None)

    def _unseen_rounding(self, symbol: Symbol, array: Array) -> Radius:
        if symbol not in self.graph.inexact:
            return None
        return np.asarray(FORMATS[symbol.dtype].u * magnitude(array))

    def _typical(self, node: Symbol, place: Place, value: Symbol) -> Any:
        """The share of a call's bound that its noise takes. Such a call rounds each row's sums."""
        p, name = self._precision(node), behaviour.name_of(node)
        if name in behaviour.MATRIX_PRODUCTS and p.dtype in FLOATS:
            is_plain = p.u == p.sum_u and set(self.accuracy) <= {ROUNDS_ONCE}
            side = None if isinstance(place, Symbol) else int(place[1])
            return behaviour.share_of_sums(node, side) if is_plain else 1.0
        if name not in behaviour.MANY_STEPS or p.u == p.sum_u:
            return 1.0
        if value.ndim == node.ndim > 0:
            axis = node.attrs.get("axis", -1) % node.ndim
            self.found.rows[place] = (*value.shape[:axis], 1, *value.shape[axis + 1 :])
        return behaviour.MANY_STEPS[name]

    def _precision(self, node: Symbol) -> Precision:
        infos = [x.info if x else None for x in node.inputs]
        return Precision(op_of(node).working_dtype(infos), self.accuracy)

    def _held(self, node: Symbol, dtype: str) -> str:
        """The type in which a kernel may hold a value of `dtype` that `node` makes."""
        is_cast = node.op is not None and node.op.name == "cast"
        return summing_dtype(dtype) if ROUNDS_ONCE in self.accuracy and not is_cast else dtype

    def _radii_of(self, node: Symbol, operands: Operands) -> Radii:
        """Arithmetic may be rearranged, which amounts to moving the inputs that it reads."""
        radii = [x and self.radii[x] for x in node.inputs]
        is_arithmetic = behaviour.rounds(node) and behaviour.name_of(node) not in behaviour.TO_WHOLE
        if not is_arithmetic or not behaviour.is_followed(node):
            return radii
        return [
            plus(radius, _input_move(x, array)) if x and x in self._verbatim else radius
            for x, array, radius in zip(node.inputs, operands, radii, strict=True)
        ]

    def _addition(self, node: Symbol, operands: Operands) -> tuple[Any, Any]:
        """What a sum of two's rounding is relative to, and the most that it can cost."""
        if behaviour.name_of(node) not in behaviour.ADDITIONS:
            return None, None
        first, second = map(magnitude, operands)
        after = map(behaviour.name_of, self.graph.consumers[node])
        if behaviour.ADDITIONS.isdisjoint(after):
            return None, np.minimum(first, second)
        # Three terms may be added in any order, and a large one absorbs the others whole.
        return first + second, None

    def _guard(self, node: Symbol, operands: Operands, radii: Radii) -> None:
        pole = behaviour.pole_of(node, operands) if node.dtype in FLOATS else None
        if pole and (radius := radii[pole[0]]) is not None and not np.all(radius < pole[1]):
            self.found.poles[node] = pole
        if node in self.found.poles or behaviour.jumps(node):
            self.found.guarded[node] = operands, radii
        if behaviour.name_of(node) in behaviour.COMPARISONS and any(r is not None for r in radii):
            self.found.compares |= all(x and (x.op or x.ndim) for x in node.inputs)

    def _settle(self, place: Place, step: Rounding) -> Radius:
        self._note(place, step.noise, step.value)
        if step.ceiling is not None:
            self.found.ceilings[place] = step.value, step.ceiling
        return step.radius

    def _note(self, place: Place, error: Any, value: Array) -> None:
        if error is not None:
            self.found.noise[place] = amplitude(error, value)

    def _add(self, symbol: Symbol, term: Array, radius: Radius) -> None:
        terms = self._sums.setdefault(symbol, _Sum())
        terms.radius = plus(terms.radius, radius)
        if self.graph.terms[symbol] > 1:
            terms.mass = terms.mass + magnitude(term)
            terms.count = terms.count + (term != 0).astype(np.float32)
            terms.whole = terms.whole and radius is None and bool(np.all(np.rint(term) == term))


# Their gradients only hand on, or add up, the incoming one.
_PASSING = behaviour.ADDITIONS | {"sum"}


def _counts_roundings(node: Symbol, held: str | None) -> bool:
    """In a wider type, a bound also allows for functions that are not rounded correctly."""
    return held in HALVES and behaviour.name_of(node) in behaviour.COUNTED


def _input_move(symbol: Symbol, x: Array) -> Array | None:
    """One rounding to the type that sums are held in. Whole numbers survive any arrangement."""
    if not (inexact := np.abs(np.rint(x) - x) > 0).any():
        return None
    return np.asarray(FORMATS[summing_dtype(symbol.dtype)].u * magnitude(x) * inexact)


def _as_met(x: Any, radius: Radius) -> Any:
    """An op's bound is 0 on whole numbers, which these are not once they are off."""
    if radius is None or x.dtype.kind != "f" or (np.abs(x.flat[:8] % 1) > 0).any():
        return x
    return np.asarray(x * (1 - _OFF_INTEGERS * (radius != 0)))


def _is_doubtful_infinity(node: Symbol, y: Array, operands: Operands) -> Any:
    """A sum may give NaN for an infinity, and another order of steps may not overflow at all."""
    op = op_of(node)
    if op.name in ("exp", "exp2", "log", "log2", "log10", "log_softmax", "cast"):
        return False
    if op.name in behaviour.ADDITIONS or op.name in ("mul", "div"):
        return np.isinf(y) & np.isfinite(operands[0]) & np.isfinite(operands[1])
    return np.isinf(y)
