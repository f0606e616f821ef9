"""Whether the ends of a stretch differ only because one side stores something rounded.

A folded weight, a table or a number is rounded where it is stored, so no replay undoes that.
Tensors get random noise of that size. Numbers are fitted, as noise in one would hide another
formula: the constants of a tanh GELU in bfloat16 move it as far as the exact GELU is away.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from opspec.graph.behaviour import rounds
from opspec.graph.symbols import Symbol
from opspec.spec.dtypes import FORMATS, Array
from opspec_conformance.compare.replayed.closeness import EXACT, is_uniform, largest, rms, typical
from opspec_conformance.compare.replayed.model import is_floating, is_view
from opspec_conformance.compare.replayed.numbers import fit, set_all, unshared_numbers
from opspec_conformance.compare.replayed.stretch import Edit, Part, Stretch

_REPLAYS = 3
# How many times the noise a difference may be, as a whole and in its largest element.
_WHOLE, _LARGEST = 4.0, 8.0
# The noise of a few elements is a poor estimate, so they get more replays.
_FEW, _REPLAYS_OF_FEW = 64, 12
_MOST_NUMBERS, _HOPELESS = 16, 32
_OF_A_NORM = ("batch_norm", "inplace_abn", "sqrt", "rsqrt")
_MOST_NOISE, _LOST = 0.01, 1e-13
_SINGLE = FORMATS["float32"].u


class Slack:
    def __init__(self) -> None:
        # The same layer recurs, with the same numbers.
        self._fitted: dict[tuple[Any, ...], list[float]] = {}

    def explains(self, stretch: Stretch, edits: Sequence[Edit] = ()) -> bool:
        lost = list(_lost_in_a_fold(stretch, edits))
        return self._explains(stretch, edits) or bool(
            lost and self._explains(stretch, [*edits, *lost])
        )

    def _explains(self, stretch: Stretch, edits: Sequence[Edit]) -> bool:
        gap = stretch.gaps(edits)
        if not EXACT < largest(gap) < np.inf:
            return largest(gap) <= EXACT
        edited = {(edit.symbol, name) for edit in edits for name in edit.attrs or [None]}
        numbers = [x for x in unshared_numbers(stretch) if x.places.isdisjoint(edited)]
        numbers = sorted(numbers, key=lambda x: -x.slack / abs(x.value))[:_MOST_NUMBERS]
        noise = _noise(stretch, edits, gap)
        if _is_within(gap, noise) or not numbers:
            return _is_within(gap, noise)
        key = tuple((x.value, x.attribute, x.symbol.dtype) for x in numbers)

        def agrees(values: list[float]) -> bool:
            return _is_within(stretch.gaps([*edits, *set_all(numbers, values)]), noise)

        if key in self._fitted and agrees(self._fitted[key]):
            return True
        if not agrees(values := fit(stretch, numbers, edits)):
            return False
        self._fitted[key] = values
        return True


def _lost_in_a_fold(stretch: Stretch, edits: Sequence[Edit]) -> Iterator[Edit]:
    """A norm whose scale is so near 1 that folding it leaves the weights' bits as they were."""
    for part in stretch.parts:
        other = stretch.other(part)
        if not is_floating(other.end) or any(
            other.model.kind(x) in _OF_A_NORM for x in other.nodes
        ):
            continue
        for node in part.calls:
            if (
                part.model.kind(node) != "batch_norm"
                or node.attrs["training"]
                or any(x.symbol is node for x in edits)
            ):
                continue
            weight, variance = (x and part.value(x) for x in node.inputs[1::3])
            scale = (1 if weight is None else weight) / np.sqrt(variance + node.attrs["eps"])
            if largest(scale - 1) <= FORMATS[other.end.dtype].u:
                yield Edit(
                    node, {"eps": 0.0}, lambda xs: [xs[0], None, *xs[2:4], np.ones_like(xs[4])]
                )


def rounded_tensors(stretch: Stretch) -> list[tuple[Part, Symbol]]:
    """The weights and tables that may be a rounding of what the other side computes."""
    return [
        (part, leaf)
        for part, leaf in stretch.unshared
        if is_floating(leaf) and _may_be_rounded(part.value(leaf), part.model.is_weight(leaf))
    ]


def is_lost_in_float64(stretch: Stretch) -> bool:
    """Whether both ends are 0 in theory, so that the replay's rounding is all there is of them."""
    values = [part.value(x) for part in stretch.parts for x in part.starts if is_floating(x)]
    least = min(filter(None, map(typical, values)), default=0.0)
    return all(largest(end) < _LOST * least for end in stretch.results())


def _may_be_rounded(array: Array, is_weight: bool) -> bool:
    return not (is_weight and is_uniform(array)) and bool(_fractions(array).any())


def _fractions(array: Array) -> Array:
    """A whole number, a 0 or a mask is what was meant."""
    return np.asarray(np.isfinite(array) & (array != np.rint(array)))


def _noise(stretch: Stretch, edits: Sequence[Edit], gap: Array) -> tuple[float, float]:
    """The root mean square and the largest element of what the stored roundings do to the gap."""
    tensors = rounded_tensors(stretch)
    if not tensors:
        return 0.0, 0.0
    generator = np.random.default_rng(0)
    shaken = [Edit(leaf, after=_of_leaf(generator, part, leaf)) for part, leaf in tensors]
    for part in {stretch.other(part): None for part, _ in tensors}:
        # The other side's table was computed in some such steps, and each was rounded.
        steps = [x for x in part.nodes if x not in part.model.varying and not is_view(x)]
        shaken += [Edit(x, after=_shaking(generator, _size(x.dtype))) for x in steps if rounds(x)]
    count = _REPLAYS_OF_FEW if gap.size < _FEW else _REPLAYS
    sizes = []
    for _ in range(count):
        moved = stretch.gaps([*edits, *shaken]) - gap
        sizes.append((rms(moved), largest(moved)))
        if gap.size >= _FEW // 8 and rms(gap) > _HOPELESS * sizes[0][0]:
            break
    # Noise that crosses a step, such as a floor, says nothing of rounding.
    smooth = np.array([size for size in sizes if size[0] < _MOST_NOISE]).reshape(-1, 2)
    return rms(smooth[:, 0]), largest(smooth[:, 1])


def _size(dtype: str) -> float:
    """Of the noise. A rounding has a deviation of 0.43 u, and a fold in float32 takes several."""
    u = FORMATS[dtype].u
    return u / 2 if u > _SINGLE else 2 * u


def _of_leaf(generator: np.random.Generator, part: Part, leaf: Symbol) -> Callable[[Array], Array]:
    dtype = part.model.precision(leaf)
    floor = FORMATS[dtype].tiny * _size(dtype)
    if not part.model.node(leaf).followed and _holds_sines(part.value(leaf)):
        floor = _SINGLE * max(leaf.shape) / 8  # an angle's rounding grows with the position
    return _shaking(generator, _size(dtype), floor, is_stored=True)


def _holds_sines(array: Array) -> bool:
    return array.ndim > 1 and 0.999 < largest(array) <= 1 and 0.5 < rms(array) < 0.95


def _shaking(
    generator: np.random.Generator, share: float, floor: float = 0.0, is_stored: bool = False
) -> Callable[[Array], Array]:
    def shake(array: Array) -> Array:
        kept = np.isfinite(array) & (array != 0) if is_stored else _fractions(array)
        amount = np.where(kept & (np.abs(array) < 1e30), np.abs(array) * share + floor, 0)
        return np.asarray(array + amount * generator.standard_normal(array.shape))

    return shake


def _is_within(gap: Array, noise: tuple[float, float]) -> bool:
    return rms(gap) <= _WHOLE * noise[0] + EXACT and largest(gap) <= _LARGEST * noise[1] + EXACT
