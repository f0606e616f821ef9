"""Which cases a run holds."""

import functools
import itertools
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from opspec.errors import unknown_name
from opspec.files import InputError
from opspec.spec.dtypes import FLOATS
from opspec_conformance.cases.families import FAMILIES
from opspec_conformance.cases.sketch import Sketch
from opspec_conformance.cases.strata import STRATA, drawn

SHAPE_SAMPLE = 8
_FEW_SHAPES = ("memory", "values", "graph", "updates", "chains")
_DRAWN_PER_OPTION = 3
_MAIN_DTYPES = ("float32", "float64", "float16", "bfloat16")


@dataclass(frozen=True)
class Selection:
    """The user's filters. An empty one lets everything through."""

    ops: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    strata: Sequence[str] = ()
    cases: Sequence[str] = ()  # ids or glob patterns
    seed: int = 0
    shard: tuple[int, int] = (1, 1)

    def __post_init__(self) -> None:
        filters = {"op": self.ops, "dtype": self.dtypes, "stratum": self.strata}
        known = {"op": list(FAMILIES), "dtype": list(FLOATS), "stratum": [*STRATA, "random"]}
        for kind, names in filters.items():
            for name in names:
                if name not in known[kind]:
                    raise InputError(unknown_name(kind, name, known[kind]))

    @property
    def op_names(self) -> list[str]:
        exact = [case.partition("/")[0] for case in self.cases]
        named = self.ops or (exact if set(exact) <= set(FAMILIES) else ())
        return [op for op in FAMILIES if not named or op in named]

    @functools.cached_property
    def ids(self) -> frozenset[str]:
        """The cases that are no patterns. `--failed` may give thousands."""
        return frozenset(case for case in self.cases if not re.search(r"[*?\[]", case))

    @functools.cached_property
    def _patterns(self) -> frozenset[str]:
        return frozenset(self.cases) - self.ids

    def allows(self, case: str) -> bool:
        """Whether the filters let this id through."""
        parts = zip(case.split("/"), (self.ops, self.dtypes, self.strata), strict=False)
        matched = (fnmatchcase(case, pattern) for pattern in self._patterns)
        index, count = self.shard
        return (
            all(part in names for part, names in parts if names)
            and (not self.cases or case in self.ids or any(matched))
            and zlib.crc32(case.encode()) % count == index - 1
        )

    def wants(self, sketch: Sketch) -> bool:
        return self.allows(sketch.id)


@functools.cache
def _fixed(op: str) -> tuple[Sketch, ...]:
    sketches = (sketch for stratum in STRATA.values() for sketch in stratum(FAMILIES[op]))
    return tuple({sketch.id: sketch for sketch in sketches if sketch.tensors()}.values())


def _default_draws(op: str) -> int:
    return _DRAWN_PER_OPTION * (len(FAMILIES[op].options) + 1)


def plan(
    selection: Selection, declared: Sequence[str], graphs: bool = True, sampled: bool = False
) -> list[Sketch]:
    """The cases for a backend that declares these dtypes.

    The main dtype gets every case. Each other one gets the core of every stratum and its share of
    the rest, since a fault that is tied to a shape is rarely tied to a dtype too.
    """
    dtypes = [name for name in _MAIN_DTYPES if name in declared]
    dtypes = [name for name in dtypes if name in selection.dtypes or not selection.dtypes]
    found = []
    for op, dtype in itertools.product(selection.op_names, dtypes):
        replayed = re.findall(rf"^{op}/{dtype}/random/(\d+)$", "\n".join(selection.cases), re.M)
        numbers = sorted({*range(_default_draws(op)), *map(int, replayed)})
        for sketch in (*_fixed(op), *(drawn(FAMILIES[op], n, selection.seed) for n in numbers)):
            # A graph case costs a compilation, so only the core ones run in further dtypes.
            turn = _MAIN_DTYPES[1 + zlib.crc32(sketch.label.encode()) % 3]
            due = sketch.core or dtype == dtypes[0] or (dtype == turn and not sketch.graph)
            sketch = replace(sketch, dtype=dtype, seed=selection.seed)
            if (due or sketch.id in selection.ids) and (graphs or not sketch.graph):
                found.append(sketch)
    if sampled and found and not selection.cases:
        found = list(_sample_of_shapes(found, dtypes[0], selection.seed))
    return [sketch for sketch in found if selection.wants(sketch)]


def _sample_of_shapes(sketches: Sequence[Sketch], main: str, seed: int) -> Iterator[Sketch]:
    """Some of each stratum's shapes, and every case that needs no other shape.

    In the main dtype, successive seeds cover the whole. The others draw on core cases alone.
    """
    shapes: set[object] = set()
    for key, group in itertools.groupby(sketches, lambda s: (s.op, s.dtype, s.stratum)):
        # By hash, as a fixed step could fall in line with the order in which variants take turns.
        cases = sorted(group, key=lambda sketch: zlib.crc32(sketch.id.encode()))
        cases = [case for case in cases if case.core or key[1] == main] or cases
        step = min(SHAPE_SAMPLE, len(cases)) if key[2] not in _FEW_SHAPES else 1
        shapes.update(case.shape_key for case in cases[seed % step :: step])
    return (sketch for sketch in sketches if sketch.shape_key in shapes)


def further(
    selection: Selection, declared: Sequence[str], ops: Sequence[str]
) -> Iterator[list[Sketch]]:
    """Endless batches of random cases beyond the plan."""
    for round_number in itertools.count():
        sketches = (
            replace(
                drawn(FAMILIES[op], _default_draws(op) + round_number, selection.seed),
                dtype=dtype,
                seed=selection.seed,
            )
            for op, dtype in itertools.product(ops, declared)
        )
        yield [sketch for sketch in sketches if selection.wants(sketch)]
