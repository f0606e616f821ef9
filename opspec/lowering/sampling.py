"""Reading between pixels, in the ways that the op `resize` does not have.

Coordinates are computed in the graph, so that a propagated bound allows for their rounding.
"""

import itertools
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from opspec.graph.spelling import NotSpelled, cast, sliced, swapped, viewed
from opspec.graph.symbols import Symbol, apply, constant
from opspec.lowering.given import Given, Rule
from opspec.spec.dtypes import summing_dtype

# From the distance to a pixel, to that pixel's weight.
Filter = Callable[[Symbol], Symbol]


def triangle(distance: Symbol) -> Symbol:
    return apply("relu", apply("sub", 1.0, distance))


def cubic(slope: float, distance: Symbol) -> Symbol:
    """Keys' filter, which has this slope at the distance 1."""

    def polynomial(*coefficients: float) -> Symbol:
        y = apply("mul", near, coefficients[0])
        for coefficient in coefficients[1:-1]:
            y = apply("mul", apply("broadcast_add", y, coefficient), near)
        return apply("broadcast_add", y, coefficients[-1])

    near = apply("clip", distance, None, 2.0)
    outer = polynomial(slope, -5 * slope, 8 * slope, -4 * slope)
    y = apply("where", apply("less", near, 1.0), polynomial(slope + 2, -slope - 3, 0, 1), outer)
    return apply("where", apply("less", distance, 2.0), y, 0.0)


def resampled(
    x: Symbol,
    axis: int,
    size: int,
    weigh: Filter,
    *,
    coordinates: str,
    scale: float | None = None,
    antialias: bool = False,
) -> Symbol:
    """Along one axis. The edge pixels repeat, but with `antialias` the others make up for them."""
    old, dtype = x.shape[axis], x.dtype
    step = 1 / scale if scale else old / size
    step = (old - 1) / max(size - 1, 1) if coordinates == "align_corners" else step
    shift = 0.5 * (coordinates == "half_pixel")
    places = constant(np.arange(size) + shift, summing_dtype(dtype))
    centres = apply("sub", apply("mul", places, step), shift)
    pixels = np.arange(old) if antialias else np.arange(-2, old + 2)
    distances = apply("abs", apply("sub", constant(pixels[:, None], places.dtype), centres))
    weights = weigh(apply("div", distances, max(step, 1.0)) if antialias else distances)
    if antialias:
        weights = apply("div", weights, apply("sum", weights, axes=[0]))
    rows = apply("take", swapped(x, axis, -1), constant(pixels.clip(0, old - 1)), axis=-1)
    return swapped(apply("matmul", rows, cast(weights, dtype)), axis, -1)


def sampled(x: Symbol, grid: Symbol, *, aligned: bool, repeats_edge: bool) -> Symbol:
    """Bilinear samples of planes, at a grid of (column, row) pairs from -1 to 1."""
    batch, channels, height, width = x.shape
    sides = []
    for number, size in ((1, height), (0, width)):
        place = viewed(sliced(grid, {3: slice(number, number + 1)}), (batch, 1, -1))
        place = apply("mul", apply("broadcast_add", place, 1.0), (size - aligned) / 2)
        place = place if aligned else apply("sub", place, 0.5)
        place = apply("clip", place, 0.0, size - 1.0) if repeats_edge else place
        low = apply("floor", place)
        beyond = apply("sub", place, low)
        high = apply("broadcast_add", low, 1.0)
        sides.append([_tap(low, apply("sub", 1.0, beyond), size), _tap(high, beyond, size)])
    planes, terms = viewed(x, (batch, channels, -1)), []
    for (row, down), (column, across) in itertools.product(*sides):
        index = apply("broadcast_add", apply("mul", row, width), column)
        index = apply("broadcast", index, shape=(batch, channels, index.shape[2]))
        weight = apply("mul", down, across)
        terms.append(apply("mul", apply("gather", planes, index, axis=2), weight))
    return viewed(reduce(partial(apply, "add"), terms), (batch, channels, *grid.shape[1:3]))


def _tap(pixel: Symbol, weight: Symbol, size: int) -> tuple[Symbol, Symbol]:
    """A pixel outside has no weight."""
    inside = apply("clip", pixel, 0.0, size - 1.0)
    return cast(inside, "int64"), apply("where", apply("equal", inside, pixel), weight, 0.0)


def _antialiased(weigh: Filter, a: Given) -> Symbol:
    if a.align_corners:
        raise NotSpelled
    y: Symbol = a.x
    for axis, scale in ((3, a.scales_w), (2, a.scales_h)):
        if (size := a.y.shape[axis]) != y.shape[axis]:
            y = resampled(
                y, axis, size, weigh, coordinates="half_pixel", scale=scale, antialias=True
            )
    return y


RULES: dict[str, Rule] = {
    "antialiased_linear": partial(_antialiased, triangle),
    "antialiased_cubic": partial(_antialiased, partial(cubic, -0.5)),
}
