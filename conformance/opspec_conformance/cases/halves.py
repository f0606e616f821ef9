"""The stratum that gives the tests of a whole tensor many independent roundings."""

from collections.abc import Iterator

from opspec_conformance.cases.family import Family
from opspec_conformance.cases.sketch import Sketch


def rounding(family: Family) -> Iterator[Sketch]:
    """Thousands of ordinary values, in many short rows or channels, for each variant."""
    if not family.plentiful:
        return
    for variant, settings in family.variants.items():
        yield Sketch(family.op, "rounding", variant, settings | family.plentiful, core=True)
    for label, settings, fills in family.aimed_at_rounding():
        yield Sketch(family.op, "rounding", label, family.plentiful | settings, fills, core=True)
