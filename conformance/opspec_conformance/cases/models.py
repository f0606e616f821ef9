"""The `models` stratum: layers of real networks, whose sizes reach a library's fast paths."""

import math
from collections.abc import Iterator
from dataclasses import replace

from opspec_conformance.cases.family import Family
from opspec_conformance.cases.sketch import Sketch

# A sum of products has a bound that costs several references, so only such layers get fractions.
_ROUNDED_ELEMENTS = 450_000
_RACE_RUNS = 8


def _first_size(family: Family, layer: str) -> int:
    shapes, _ = family.arrange(family.defaults | family.layers[layer])
    return math.prod(next(iter(shapes.values())))


def models(family: Family) -> Iterator[Sketch]:
    """Each layer in each layout. All but the `other_layers` run in every dtype."""
    sides = list(family.layouts.items())
    largest = max(family.layers, key=lambda name: _first_size(family, name), default=None)
    for number, (name, settings) in enumerate(family.layers.items()):
        cases = [
            Sketch(
                family.op,
                "models",
                f"{name}-{layout}" if layout else name,
                settings | side,
                family.sharpest_fills,
                core=True,
            )
            for layout, side in sides
        ]
        # A half type has kernels of its own, and so races of its own.
        yield replace(cases[0], runs=_RACE_RUNS) if name == largest else cases[0]
        yield from cases[1:]
        # Small integers survive a fast path that narrows its operands, and fractions do not.
        twin = cases[number % len(cases)]
        if family.multiplies and twin.elements <= _ROUNDED_ELEMENTS:
            yield replace(twin, label=f"{twin.label}-rounded", fills={})
    for name, settings in family.other_layers.items():
        for layout, side in sides:
            label = f"{name}-{layout}" if layout else name
            yield Sketch(family.op, "models", label, settings | side, family.sharpest_fills, runs=1)
