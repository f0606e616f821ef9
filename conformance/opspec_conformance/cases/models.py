"""The `models` stratum: layers of real networks, whose sizes reach a library's fast paths."""

from collections.abc import Iterator
from dataclasses import replace

from opspec_conformance.cases.family import Family
from opspec_conformance.cases.sketch import Sketch

# A sum of products has a bound that costs several references, so only such layers get fractions.
_ROUNDED_ELEMENTS = 450_000


def models(family: Family) -> Iterator[Sketch]:
    """Each layer in each layout and every dtype."""
    sides = list(family.layouts.items())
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
        yield from cases
        # Small integers survive a fast path that narrows its operands, and fractions do not.
        twin = cases[number % len(cases)]
        if family.multiplies and twin.elements <= _ROUNDED_ELEMENTS:
            yield replace(twin, label=f"{twin.label}-rounded", fills={})
