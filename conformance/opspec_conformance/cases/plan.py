"""Which cases a run holds."""

import functools
import itertools
import re
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from opspec.errors import unknown_name
from opspec.files import InputError
from opspec.primitives import PRIMITIVES
from opspec.spec.dtypes import FLOATS, HALVES
from opspec_conformance.cases import traced
from opspec_conformance.cases.families import FAMILIES
from opspec_conformance.cases.quick import covering
from opspec_conformance.cases.sketch import Sketch
from opspec_conformance.cases.strata import STRATA, drawn

SHAPE_SAMPLE = 8
_FEW_SHAPES = ("memory", "values", "graph", "updates", "chains")
# One shape in so many, for the strata in which nearly every case has a shape of its own.
SPARSE_SAMPLES = {"crossed": 48, "axes": 48}
_HEAVY_ELEMENTS = 100_000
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
    quick: bool = False
    traced: Sequence[Sketch] = ()  # the calls of the user's traces
    brief: Collection[str] = ()  # the ops of which a quick sample has fewer cases

    def __post_init__(self) -> None:
        filters = {"op": self.ops, "dtype": self.dtypes, "stratum": self.strata}
        known = {"op": list(FAMILIES), "dtype": list(FLOATS), "stratum": [*STRATA, "random"]}
        if self.traced:
            known["stratum"].append(traced.STRATUM)
        elif traced.STRATUM in self.strata:
            raise InputError(f"the stratum {traced.STRATUM} needs calls from --shapes FILE")
        for kind, names in filters.items():
            for name in names:
                if kind == "op" and name in PRIMITIVES and name not in FAMILIES:
                    raise InputError(
                        f"{name} is a primitive, which has no cases and no backend. To judge a "
                        f"result of your own, use `opspec compare --op {name} ... --actual FILE`"
                    )
                if name not in known[kind]:
                    raise InputError(unknown_name(kind, name, known[kind]))

    @property
    def op_names(self) -> list[str]:
        exact = [case.partition("/")[0] for case in self.cases]
        named = self.ops or (exact if set(exact) <= set(FAMILIES) else ())
        return [op for op in FAMILIES if not named or op in named]

    @property
    def is_whole(self) -> bool:
        """Whether it has every case of the strata that it touches."""
        return not (self.cases or self.quick or self.shard[1] > 1)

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

    @property
    def stratum_names(self) -> list[str]:
        """Those that are worth listing, which takes a while for some."""
        exact = [[*case.split("/"), "", ""][2] for case in self.cases]
        literal = all(re.fullmatch(r"(\w+/){3}.*", case) for case in self.cases)
        named = self.strata or (exact if literal else ())
        return [stratum for stratum in STRATA if not named or stratum in named]

    def wants(self, sketch: Sketch) -> bool:
        return self.allows(sketch.id)


@functools.cache
def _fixed(op: str, stratum: str) -> tuple[Sketch, ...]:
    sketches = STRATA[stratum](FAMILIES[op])
    return tuple({sketch.id: sketch for sketch in sketches if sketch.tensors()}.values())


def _is_shared(sketch: Sketch) -> bool:
    """Whether a case outside the core may run in a second dtype. Dear ones do not."""
    if sketch.stratum not in SPARSE_SAMPLES:
        return sketch.stratum != "models"
    return zlib.crc32(sketch.label.encode()) % 4 == 0 and sketch.elements <= _HEAVY_ELEMENTS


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
    # A sample is drawn before the filters apply, so that they only ever narrow it.
    sampled, quick = (asked and not selection.cases for asked in (sampled, selection.quick))
    strata = list(STRATA) if sampled or quick else selection.stratum_names
    if quick:  # these are all about combinations, and slow to list
        strata = [stratum for stratum in strata if stratum not in SPARSE_SAMPLES]
    found = []
    for op, dtype in itertools.product(selection.op_names, dtypes):
        replayed = re.findall(rf"^{op}/{dtype}/random/(\d+)$", "\n".join(selection.cases), re.M)
        numbers = sorted({*range(_default_draws(op)), *map(int, replayed)})
        fixed = (sketch for stratum in strata for sketch in _fixed(op, stratum))
        for sketch in (*fixed, *(drawn(FAMILIES[op], n, selection.seed) for n in numbers)):
            # A graph case costs a compilation, so only the core ones run in further dtypes.
            turn = _MAIN_DTYPES[1 + zlib.crc32(sketch.label.encode()) % 3]
            shared = dtype == turn and not sketch.graph and _is_shared(sketch)
            due = sketch.core or dtype == dtypes[0] or shared
            named = f"{op}/{dtype}/{sketch.stratum}/{sketch.label}" in selection.ids
            if (due or named) and (graphs or not sketch.graph):
                runs = sketch.runs
                if sketch.stratum == "models" and dtype != dtypes[0]:
                    # Repeats are dear, so here only a layer that asks for them gets any.
                    runs = (dtype in HALVES and runs) or 1
                found.append(replace(sketch, dtype=dtype, seed=selection.seed, runs=runs))
    if quick and found:
        found = list(covering(found, dtypes[0], sampled, selection.brief))
    elif sampled and found:
        found = list(_sample_of_shapes(found, dtypes[0], selection.seed))
    each = bool(selection.dtypes or selection.ids)
    found += [
        replace(sketch, seed=selection.seed)
        for sketch in traced.in_dtypes(selection.traced, dtypes, each)
    ]
    return [sketch for sketch in found if selection.wants(sketch)]


def _sample_of_shapes(sketches: Sequence[Sketch], main: str, seed: int) -> Iterator[Sketch]:
    """Some of each stratum's shapes, and every case that needs no other shape.

    In the main dtype, successive seeds cover the whole. The others draw on core cases alone,
    and leave out the sparse strata.
    """
    shapes: set[object] = set()
    for key, group in itertools.groupby(sketches, lambda s: (s.op, s.dtype, s.stratum)):
        # By hash, as a fixed step could fall in line with the order in which variants take turns.
        cases = sorted(group, key=lambda sketch: zlib.crc32(sketch.id.encode()))
        if key[2] in SPARSE_SAMPLES and key[1] != main:
            continue
        cases = [case for case in cases if case.core or key[1] == main] or cases
        share = 1 if key[2] in _FEW_SHAPES else SPARSE_SAMPLES.get(key[2], SHAPE_SAMPLE)
        step = min(share, len(cases))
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
