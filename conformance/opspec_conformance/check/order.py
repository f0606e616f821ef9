"""The order in which a backend gets its cases."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from opspec_conformance.cases.plan import Selection
from opspec_conformance.cases.sketch import Sketch
from opspec_conformance.check.losses import EARLIER


def batches(sketches: Iterable[Sketch]) -> Iterator[list[Sketch]]:
    """Cases of one shape stay together, as they reuse a framework's compiled kernels."""
    by_shape = defaultdict(list)
    for sketch in sketches:
        by_shape[sketch.shape_key].append(sketch)
    return iter(by_shape.values())


def in_order(selection: Selection, plan: Callable[[Selection], list[Sketch]]) -> list[list[Sketch]]:
    """Batches, each for one worker. Cases that are all named by id run in the order given."""
    asked = [case.removesuffix(EARLIER) for case in selection.cases]
    sketches = plan(replace(selection, cases=asked))
    by_id = {sketch.id: sketch for sketch in sketches}
    if last := {case.removesuffix(EARLIER) for case in selection.cases if case.endswith(EARLIER)}:
        usual = [
            sketch for batch in batches(plan(replace(selection, cases=()))) for sketch in batch
        ]
        places = {sketch.id: place for place, sketch in enumerate(usual, 1)}
        earlier = usual[
            : max((places.get(case, len(usual)) for case in last & by_id.keys()), default=0)
        ]
        return [list(({sketch.id: sketch for sketch in earlier} | by_id).values())]
    if asked and by_id.keys() <= set(asked):
        return [[by_id[case]] for case in dict.fromkeys(asked) if case in by_id]
    return list(batches(sketches))
