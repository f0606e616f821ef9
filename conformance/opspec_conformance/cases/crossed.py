"""The `crossed` stratum: the conditions by which a kernel picks its path, in combination."""

import itertools
from collections.abc import Iterator

from opspec_conformance.cases.family import Family, Settings
from opspec_conformance.cases.sketch import Sketch

# The level of each condition that has one so far.
Row = dict[str, str]
Triple = tuple[tuple[str, str], ...]


def crossed(family: Family) -> Iterator[Sketch]:
    """The whole product of the family's `crossed` conditions, and every three of the others."""
    conditions = family.conditions
    levels = [[(name, level) for level in conditions[name]] for name in sorted(conditions)]
    missing: set[Triple] = {
        triple
        for three in itertools.combinations(levels, 3)
        for triple in itertools.product(*three)
    }
    product = itertools.product(*([(n, level) for level in conditions[n]] for n in family.crossed))
    starts = [*(product if family.crossed else ()), *sorted(missing)]
    count = 0
    for start in starts:
        if start not in missing and len(start) == 3 and dict(start).keys() != set(family.crossed):
            continue
        for row in _completions(family, dict(start), missing):
            label = "-".join(row[name] for name in conditions)
            settings = _settings(family, row)
            # One in seven has fractions, for a path that is right only on small integers.
            fills = family.sharpest_fills if count % 7 != 6 else {}
            sketch = Sketch(family.op, "crossed", label, settings, fills, core=count % 17 == 0)
            if sketch.tensors():
                missing.difference_update(itertools.combinations(sorted(row.items()), 3))
                count += 1
                yield sketch
                break


def _completions(family: Family, start: Row, missing: set[Triple]) -> Iterator[Row]:
    """`start` with the levels that cover most that is missing, then with the plainest ones."""
    row = dict(start)
    for name, levels in family.conditions.items():
        if name not in row:
            pairs = list(itertools.combinations(row.items(), 2))
            # Ties go round, so that the levels stay mixed once little is missing.
            turn = sum(map(ord, "".join(row.values()))) % len(levels)
            order = [*levels][turn:] + [*levels][:turn]
            gains = [
                sum(tuple(sorted((*pair, (name, level)))) in missing for pair in pairs)
                for level in order
            ]
            row[name] = order[gains.index(max(gains))]
    yield row
    yield {name: next(iter(levels)) for name, levels in family.conditions.items()} | start


def _settings(family: Family, row: Row) -> Settings:
    settings: Settings = {}
    for name, levels in family.conditions.items():
        level = levels[row[name]]
        settings |= level(family.defaults | settings) if callable(level) else level
    return settings
