"""Where resize's outputs lie in its input, and the linear maps that follow, along one axis."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from opspec.spec.dtypes import FORMATS, Array
from opspec.spec.layout import spatial_axes
from opspec.spec.op import Shape
from opspec.spec.rounding import FAST_MATH, Precision

# For each output, an input's index and its weight. The indices never decrease.
Tap = tuple[Array, Array]

ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda c: np.ceil(c - 0.5),
    "round_prefer_ceil": lambda c: np.floor(c + 0.5),
}
COORDINATES = (
    "half_pixel",
    "pytorch_half_pixel",
    "half_pixel_symmetric",
    "align_corners",
    "asymmetric",
)
# The scale, its reciprocal, a product, a quotient, the half pixel and the half that rounds.
_COORDINATE_ROUNDINGS = 6
# Below this length float32 holds every multiple of a power of two that a coordinate can be.
_LONGEST_EXACT = 1 << 22


@dataclass(frozen=True)
class Line:
    """One axis of a call."""

    axis: int
    length: int
    size: int
    scale: float | None
    mode: str
    coordinates: str
    rounding: str

    @property
    def step(self) -> tuple[float, float]:
        """The distance between outputs, as a numerator and a denominator."""
        if self.coordinates == "align_corners":
            return (self.length - 1, self.size - 1) if self.size > 1 else (0, 1)
        if self.coordinates == "pytorch_half_pixel" and self.size == 1:
            return 0, 1
        return (self.length, self.size) if self.scale is None else (1, self.scale)

    @property
    def _is_centred(self) -> bool:
        return "half_pixel" in self.coordinates and self.step[0] != 0

    @property
    def _is_shifted(self) -> bool:
        return self.coordinates == "half_pixel_symmetric" and self.scale is not None

    def places(self) -> Array:
        """With one division, so that a place that lies on a boundary is exactly on it."""
        (numerator, denominator), half = self.step, 0.5 * self._is_centred
        outputs = np.arange(self.size, dtype=np.float64)
        if self._is_shifted:
            return (outputs + (1 - self.size) / 2) / denominator + (self.length - 1) / 2
        return (outputs + half) * numerator / denominator - half

    def taps(self) -> list[Tap]:
        """One for nearest, and two for bilinear."""
        if self.mode == "nearest":
            return [(self._nearest(self.places()), np.ones(self.size))]
        places = np.clip(self.places(), 0, self.length - 1)
        lower = np.floor(places)
        return [
            (lower.astype(np.int64), 1 - (places - lower)),
            (np.ceil(places).astype(np.int64), places - lower),
        ]

    def _nearest(self, places: Array) -> Array:
        return np.clip(ROUNDINGS[self.rounding](places), 0, self.length - 1).astype(np.int64)

    def drift(self, p: Precision) -> Array:
        """How far each place may be off, when it is computed in float32.

        A step that is a power of two is exact both as a factor and as a divisor. Nearest must then
        pick the right element, and bilinear must be as accurate as its sums.
        """
        places, step = np.abs(self.places()), self.step[0] / self.step[1]
        exact = math.frexp(step)[0] in (0, 0.5) and max(self.length, self.size) < _LONGEST_EXACT
        u = FORMATS["float32"].u
        if exact and not self._is_shifted:
            u = 0.0 if self.mode == "nearest" else p.sum_u
        largest = places + self._is_centred + self.length * self._is_shifted
        return np.asarray(_COORDINATE_ROUNDINGS * u * largest)

    def reach(self, p: Precision) -> tuple[Array, Array]:
        """The first and the last input that each output may read, even with a weight of 0."""
        places, drift, last = self.places(), self.drift(p), self.length - 1
        if self.mode == "nearest":
            if FAST_MATH not in p.accuracy:  # which may round a quotient either way
                drift = drift * ~self._survives_a_whole_factor()
            return self._nearest(places - drift), self._nearest(places + drift)
        places = np.clip(places, 0, last)
        lower, upper = np.floor(places - drift), np.floor(places + drift) + 1
        return np.maximum(lower, 0).astype(np.int64), np.minimum(upper, last).astype(np.int64)

    def _survives_a_whole_factor(self) -> Array:
        """Under a factor such as 3, the outputs that each way to apply it puts in the right place.

        Those are nearly all, though 41 times the float32 nearest to 1 / 41 is less than 1.
        """
        whole = self.size % self.length == 0 or self.length % self.size == 0
        if self.coordinates != "asymmetric" or self.scale is not None or not whole:
            return np.zeros(self.size, bool)
        found = []
        for kind in (np.float32, np.float64):
            i: Array = np.arange(self.size).astype(kind)
            n, size = kind(self.length), kind(self.size)
            found += [i * (n / size), i / (size / n), i * (1 / (size / n)), i * n / size]
        return np.asarray((self._nearest(np.array(found)) == self._nearest(self.places())).all(0))

    def within_reach(self, p: Precision) -> Iterator[tuple[Array, Array]]:
        """Indices that between them cover the reach, and where each has not come before."""
        lower, upper = self.reach(p)
        for offset in range(int((upper - lower).max()) + 1):
            yield np.minimum(lower + offset, upper), lower + offset <= upper

    def along(self, values: Array) -> Array:
        """One value for each output, shaped to broadcast against the result."""
        return values.reshape(-1, *[1] * (3 - self.axis))

    def gather(self, x: Array, taps: list[Tap]) -> Array:
        first, *others = (self._weighted(x.take(index, self.axis), w) for index, w in taps)
        return sum(others, first)

    def scatter(self, grad: Array, taps: list[Tap]) -> Array:
        """The transpose of `gather`."""
        total = np.zeros((*grad.shape[: self.axis], self.length, *grad.shape[self.axis + 1 :]))
        for index, weights in taps:
            starts = np.flatnonzero(np.diff(index, prepend=-1))
            sums = np.add.reduceat(self._weighted(grad, weights), starts, self.axis)
            np.moveaxis(total, self.axis, 0)[index[starts]] += np.moveaxis(sums, self.axis, 0)
        return total

    def _weighted(self, values: Array, weights: Array) -> Array:
        """A weight of 0 leaves a value out, even a non-finite one."""
        if (weights == 1).all():
            return values
        terms = values * self.along(weights)
        terms[(*[slice(None)] * self.axis, weights == 0)] = 0
        return terms


def lines(
    shape: Shape, *, size: tuple[int, int], scale: Any, layout: str, **how: Any
) -> tuple[Line, Line]:
    """The rows and the columns, for an input of `shape` and resize's attributes."""
    down, across = spatial_axes(layout)
    scales = scale or (None, None)
    return (
        Line(down, shape[down], size[0], _unless_implied(scales[0], shape[down], size[0]), **how),
        Line(
            across,
            shape[across],
            size[1],
            _unless_implied(scales[1], shape[across], size[1]),
            **how,
        ),
    )


def _unless_implied(scale: float | None, length: int, size: int) -> float | None:
    return None if scale == size / length else scale
