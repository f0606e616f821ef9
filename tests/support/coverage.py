"""How many combinations of three conditions the cases reach: `python -m support.coverage`.

The conditions are not those from which the `crossed` stratum is built. They are the dtype, the
class of each axis's length, and each option. docs/shapes.md holds the table that this prints.
"""

import itertools
import math
from operator import itemgetter

from opspec.spec.dtypes import FLOATS
from opspec_conformance.cases.families import FAMILIES
from opspec_conformance.cases.plan import Selection, plan

SHAPE_STRATA = ("crossed", "axes", "models")
LONG = ("long, aligned", "long, ragged")
LENGTHS = ("1", "aligned", "ragged", *LONG)


def length_class(size):
    return "1" if size == 1 else "long, " * (size >= 256) + ("ragged" if size % 8 else "aligned")


def conditions(family):
    """By setting: its levels, and the function that gives a value's level."""
    found = {"dtype": (FLOATS, str)}
    for name in family.sizes:
        kernel = ((1, 2, 3, 4), lambda size: min(size, 4))
        found[name] = (LENGTHS, length_class) if name in family.long_axes else kernel
    for name, values in family.options.items():
        if len(values) <= 4 and all(isinstance(value, str) for value in values):
            found[name] = values, str
        else:
            found[name] = (True, False), lambda value, plain=values[0]: value == plain
    return found


def shares(op):
    """Of all triples, of those without the dtype, and the same without the shape strata."""
    known, rows, older = conditions(FAMILIES[op]), set(), set()
    for sketch in plan(Selection([op]), FLOATS, graphs=False):
        settings = sketch.all_settings | {"dtype": sketch.dtype}
        if all(settings[name] for name in sketch.family.sizes):
            rows.add(row := tuple(level(settings[name]) for name, (_, level) in known.items()))
            older.update([row] * (sketch.stratum not in SHAPE_STRATA))
    levels = [levels for levels, _ in known.values()]
    return [_share(some, levels, first) for some in (rows, older) for first in (1, 0)]


def _share(rows, levels, first):
    reached = total = 0
    for three in itertools.combinations(range(first, len(levels)), 3):
        # Three long axes at once would be 2^24 elements.
        triples = itertools.product(*(levels[column] for column in three))
        wanted = {triple for triple in triples if not set(triple) <= set(LONG)}
        reached += len(wanted.intersection(map(itemgetter(*three), rows)))
        total += len(wanted)
    return f"{math.floor(100 * reached / total)}%"


def table_row(op):
    return f"| {op} | {' | '.join(shares(op))} |"


if __name__ == "__main__":
    print(*map(table_row, FAMILIES), sep="\n")
