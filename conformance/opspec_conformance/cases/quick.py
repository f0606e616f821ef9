"""`--quick`: a cheap set of cases in which every trait of the whole plan still occurs.

It is a greedy weighted set cover. What it gives up is traits in combination.
"""

import functools
import heapq
import itertools
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence

from opspec.spec.dtypes import HALVES
from opspec_conformance.cases.family import Family
from opspec_conformance.cases.sketch import Sketch

# Costs are counted in small cases. One of those takes as long as judging so many elements.
_ELEMENTS = 25_000
_NEW_SHAPE = 1.0
# On a backend that compiles each shape: what a shape costs, and how many an op may have,
# beside one for each option, before only the first case of a kind may add one.
_COMPILED_SHAPE = 30.0
_COMPILED_SHAPES = 2
_LENGTHS = (1, 2, 16, 64, 256, 1024, 65536)
_LAYERS = 2
# In a run of more ops than this, the model ops and borrowed ones get a brief sample.
MOST_OPS = 20
MODEL_OPS = (
    *("attention", "concat", "conv_transpose2d", "embedding", "gelu", "group_norm", "hardsigmoid"),
    *("layer_norm", "log_softmax", "matmul", "resize", "rms_norm", "silu", "tanh"),
)
_BRIEF_SHAPES = 2  # on a backend that compiles each


def covering(
    sketches: Sequence[Sketch], main: str, compiles: bool, brief: Collection[str] = ()
) -> Iterator[Sketch]:
    """For each op, the cases with most new traits for their cost, in the order given."""
    for op, group in itertools.groupby(sketches, lambda sketch: sketch.op):
        cases = list(group)
        sample = [cases[index] for index in sorted(_cover(cases, main, compiles))]
        yield from _briefly(sample, main, compiles) if op in brief else sample


def _briefly(sample: Sequence[Sketch], main: str, compiles: bool) -> Iterator[Sketch]:
    """The first small case with each attribute value, kind of view and kind of values."""
    small = [x for x in sample if not x.graph and x.stratum not in ("large", "models")]
    if compiles:
        small = [case for case in small if case.wanted is None]  # each compiles several kernels
        uses = Counter(case.shape_key for case in small)
        shapes = dict(uses.most_common(_BRIEF_SHAPES))
        small = [case for case in small if case.shape_key in shapes]
    seen: set[Hashable] = set()
    for case in small:
        if new := set(_brief_traits(case, case.dtype == main)) - seen:
            seen |= new
            yield case


def _brief_traits(case: Sketch, is_main: bool) -> Iterator[Hashable]:
    if not is_main:
        if case.stratum == ("rounding" if case.dtype in HALVES else "attrs"):
            yield case.dtype
        return
    yield case.stratum
    yield from (("view", kind) for kind in case.views.values())
    yield from (("fill", kind) for kind in case.fills.values())
    yield from (("holds", plant[0]) for plant in case.plants.values())
    if case.stratum == "attrs":
        yield from ((name, repr(case.all_settings[name])) for name in case.family.options)


def _cover(cases: Sequence[Sketch], main: str, compiles: bool) -> Iterator[int]:
    traits = [set(_traits(case, case.dtype == main)) for case in cases]
    costs = [_cost(case) if found else 0.0 for case, found in zip(cases, traits, strict=True)]
    free_shapes = _COMPILED_SHAPES + len(cases[0].family.options)
    seen: set[Hashable] = set()
    shapes: set[object] = set()
    kinds: set[str | None] = {None}
    # A case's worth starts at its highest, as if its shape were paid for, and is revised on top.
    queue = [(-len(found) / costs[i], i) for i, found in enumerate(traits) if found]
    waiting: dict[object, list[int]] = {}
    heapq.heapify(queue)
    while queue:
        claimed, index = heapq.heappop(queue)
        if not (new := traits[index] - seen):
            continue
        shape = cases[index].shape_key
        price = 0.0 if shape in shapes else _COMPILED_SHAPE if compiles else _NEW_SHAPE
        worth = -len(new) / (costs[index] + price)
        if worth > claimed:
            heapq.heappush(queue, (worth, index))
            waiting.setdefault(shape, []).append(index)
            continue
        spent = compiles and price and len(shapes) >= free_shapes
        if not spent or _kind(cases[index]) not in kinds:
            if shape not in shapes:  # the others of this shape have just become cheaper
                for other in waiting.pop(shape, ()):
                    heapq.heappush(queue, (-len(traits[other]) / costs[other], other))
            seen |= new
            shapes.add(shape)
            kinds.add(_kind(cases[index]))
            yield index


def _kind(case: Sketch) -> str | None:
    """What is worth a compilation of its own. A half type shows its faults in `rounding`."""
    if case.stratum == "rounding":
        return case.dtype if case.dtype in HALVES else None
    # A layer stands in for the long axes.
    return None if case.stratum in ("random", "state", "large") else case.stratum


def _cost(case: Sketch) -> float:
    sized = case.stratum in ("large", "models", "rounding", "updates")
    return 1 + (case.elements / _ELEMENTS if sized else 0)


def _traits(case: Sketch, is_main: bool) -> Iterator[Hashable]:
    if case.graph:
        # A graph costs a compilation, which in the second mode may mean running a C++ compiler.
        if is_main and case.graph == 1:
            yield case.stratum, bool(case.chain), "graph"
            yield from (("link", link) for link in case.chain)
        return
    if case.stratum == "values" and (is_main or case.dtype in HALVES):
        # Each is there for a fault that its fills alone do not show.
        yield from [(case.dtype, case.label)] * (case.label in _aimed(case.family))
    if is_main:
        yield from _circumstances(case)
        yield from _values(case)
        yield from _sizes(case)
    elif case.core and case.stratum != "models":
        yield case.dtype, case.stratum
        if case.dtype in HALVES:
            yield from ((case.dtype, fill) for fill in case.fills.values() if fill != "spiked")
            yield from [(case.dtype, case.label)] * (case.stratum in ("rounding", "sizes"))


@functools.cache
def _aimed(family: Family) -> frozenset[str]:
    return frozenset(label for label, _, _ in family.aimed())


def _circumstances(case: Sketch) -> Iterator[Hashable]:
    family = case.family
    yield case.stratum, case.fills.get("*")
    yield from (("view", *pair) for pair in case.views.items())
    yield from (("updated", name, case.reuse) for name in case.updated)
    yield "wanted", case.wanted
    if case.before:
        differences = (k for k, v in case.settings.items() if v != case.before.settings.get(k))
        yield "after", tuple(differences)
    if case.stratum == "attrs":
        settings = case.all_settings
        yield from ((name, repr(settings[name])) for name in family.options if name != "groups")
    if (corner := case.label.removesuffix("-exact")) in family.corners:
        yield "corner", corner
    if case.stratum in ("memory", "values", "sizes"):
        variant = next((name for name in family.variants if case.label.startswith(name)), None)
        yield case.stratum, variant
        # Each code path reads its inputs in its own way.
        yield from ((variant, *pair) for pair in case.views.items())


def _values(case: Sketch) -> Iterator[Hashable]:
    if case.stratum in ("values", "rounding"):
        wide = "ragged" in case.label
        yield "fills", wide, *case.fills.items()
        yield from (("holds", wide, name, *plant) for name, plant in case.plants.items())


def _sizes(case: Sketch) -> Iterator[Hashable]:
    family = case.family
    if case.stratum == "models":
        named = (n for n, name in enumerate(family.layers) if case.label.startswith(name))
        if (layer := next(named, None)) is None:
            return
        # Exact layers are cheap to judge, and have the most fast paths.
        yield "layer", layer if family.multiplies else layer % _LAYERS
        yield "layer", layer % _LAYERS, case.settings.get("layout") if family.multiplies else None
    elif case.stratum in ("sizes", "large"):
        for name in family.sizes.keys() & case.settings.keys():
            size = case.settings[name]
            # Past 2^16 a case is dear, so only the two axes that launch grids get there.
            lengths = _LENGTHS if name in list(family.sizes)[:2] else _LENGTHS[:-1]
            band = sum(size >= length for length in lengths)
            yield name, band, 16 <= size < 256 and size % 16 == 0
