"""The single numbers in a stretch, and the values of them that would make its ends agree."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from opspec.graph.symbols import Symbol
from opspec.spec.dtypes import FORMATS, Array
from opspec_conformance.compare.replayed.closeness import is_uniform, largest, rms, sample
from opspec_conformance.compare.replayed.model import is_floating
from opspec_conformance.compare.replayed.stretch import Edit, Part, Stretch

# A number may be the result of a few roundings, such as `1 / sqrt(d)` in float32.
_SINGLE_ROUNDINGS, _HALF_ROUNDINGS = 4, 2
_STEPS, _STEPS_OF_A_SUSPECT = 6, 24
_FITTED = 1 << 14
# A finite difference needs a change well above float64's rounding, and small enough to be linear.
_VISIBLE = 1e-9


@dataclass(frozen=True, eq=False)
class Number:
    """An attribute of a call, or with no `attribute` a constant that has one value."""

    part: Part
    symbol: Symbol
    attribute: str | None
    value: float
    # Others with this value, which change with it.
    copies: tuple["Number", ...] = ()

    @cached_property
    def slack(self) -> float:
        """How far rounding may have moved it."""
        dtype = "float32" if self.attribute else self.part.model.precision(self.symbol)
        u = max(FORMATS[dtype].u, FORMATS["float32"].u)
        times = _HALF_ROUNDINGS if u > FORMATS["float32"].u else _SINGLE_ROUNDINGS
        return times * u * max(abs(self.value), FORMATS[dtype].tiny * bool(self.value))

    @property
    def places(self) -> set[tuple[Symbol, str | None]]:
        return {(x.symbol, x.attribute) for x in (self, *self.copies)}

    def set_to(self, value: float) -> list[Edit]:
        return [
            Edit(symbol, {name: float(value)})
            if name
            else Edit(symbol, after=lambda array: np.full(array.shape, value))
            for symbol, name in self.places
        ]


def set_all(numbers: Iterable[Number], values: Iterable[float]) -> list[Edit]:
    return [edit for x, value in zip(numbers, values, strict=True) for edit in x.set_to(value)]


def together(numbers: Iterable[Number]) -> list[Number]:
    """One for each side's equal numbers, as a query and a key are rotated by the same base."""
    groups: dict[object, list[Number]] = defaultdict(list)
    for x in numbers:
        groups[x.part, x.attribute, x.value, x.symbol.dtype].append(x)
    return [replace(first, copies=tuple(rest)) for first, *rest in groups.values()]


def numbers_in(part: Part) -> list[Number]:
    found = [
        Number(part, node, name, value)
        for node in part.nodes
        for name, value in node.attrs.items()
        if isinstance(value, float) and (name != "momentum" or part.model.is_statistic(node))
    ]
    for leaf in filter(is_floating, part.leaves):
        if part.model.is_weight(leaf) and (array := part.value(leaf)).size and is_uniform(array):
            found.append(Number(part, leaf, None, float(array.flat[0])))
    return [number for number in found if math.isfinite(number.value)]


def unshared_numbers(stretch: Stretch) -> list[Number]:
    """Those that rounding may have made differ: the other side lacks the same value."""
    a, b = map(numbers_in, stretch.parts)
    shared = {x.value for x in a} & {x.value for x in b}
    return together(x for x in a + b if x.value and x.value not in shared and not _is_exact(x))


def _is_exact(number: Number) -> bool:
    """A small whole number, or a half, is what was written. It is no other number's rounding."""
    return (2 * number.value).is_integer() and abs(number.value) <= 4


def fit(
    stretch: Stretch,
    numbers: Sequence[Number],
    edits: Sequence[Edit] = (),
    suspect: Number | None = None,
) -> list[float]:
    """Gauss-Newton. Each number stays within its slack, but for the `suspect`, which is first."""
    numbers = [suspect, *numbers] if suspect else numbers
    start = np.array([number.value for number in numbers])
    slack = np.array([number.slack for number in numbers])
    slack[: suspect is not None] = np.inf

    def residual(values: Array) -> Array:
        found = stretch.gaps([*edits, *set_all(numbers, values)])
        return sample(found, _FITTED)

    values, now, slopes = start, residual(start), None
    for _ in range(_STEPS_OF_A_SUSPECT if suspect else _STEPS):
        if not 1e-15 < rms(now) < np.inf:
            break
        if slopes is None or suspect:
            columns = []
            for index in range(len(numbers)):
                nudge = abs(values[index]) * 1e-6 or 1e-9
                for _ in range(6 if np.isinf(slack[index]) else 1):
                    moved = residual(values + nudge * (np.arange(len(numbers)) == index)) - now
                    column = moved / nudge if np.isfinite(moved).all() else np.zeros_like(now)
                    if largest(moved) > _VISIBLE:
                        break
                    nudge *= 100
                columns.append(column)
            slopes = np.stack(columns, 1)
        change = _solved(slopes, now, slack)
        for share in (1.0, 0.5, 0.1) if suspect else (1.0,):
            tried = np.clip(values + share * change, start - slack, start + slack)
            if rms(then := residual(tried)) < rms(now):
                break
        else:
            break
        is_stalled = rms(then) > 0.9 * rms(now)
        values, now = tried, then
        if is_stalled:
            break
    return list(map(float, values))


def _solved(slopes: Array, residual: Array, slack: Array) -> Array:
    """The least change, in units of slack. A free number takes all that it can."""
    change, free = np.zeros(len(slack)), np.isinf(slack)
    bounded, rest = slopes[:, ~free] * slack[~free], residual
    direction = slopes[:, free] / (np.linalg.norm(slopes[:, free]) or 1.0)
    bounded = bounded - direction @ (direction.T @ bounded)
    rest = rest - direction @ (direction.T @ rest)
    if bounded.any():
        # What the free number leaves of a column that is parallel to it is only noise.
        bounded[:, np.linalg.norm(bounded, axis=0) < 1e-4 * _norms(slopes, slack, free)] = 0
        change[~free] = np.linalg.lstsq(bounded, -rest, rcond=1e-5)[0] * slack[~free]
    if free.any():
        change[free] = np.linalg.lstsq(slopes[:, free], -residual - slopes @ change, rcond=None)[0]
    return change


def _norms(slopes: Array, slack: Array, free: Array) -> Array:
    return np.asarray(np.linalg.norm(slopes[:, ~free], axis=0) * slack[~free])
