"""Results that are not finite, which a replay in float64 says nothing about."""

from collections.abc import Iterator

import numpy as np

from opspec.graph.symbols import Symbol, in_order
from opspec_conformance.compare.replayed.findings import UNDECIDED, Finding
from opspec_conformance.compare.replayed.goals import Goal
from opspec_conformance.compare.replayed.matching import Matcher
from opspec_conformance.compare.replayed.model import Model, is_floating


def non_finite(matcher: Matcher, goal: Goal) -> Iterator[Finding]:
    sides = (matcher.a, goal.a), (matcher.b, goal.b)
    arrays = [m.program.recorded(end.symbol) for m, end in sides]
    if arrays[0] is None or arrays[1] is None or not is_floating(goal.a.symbol):
        return
    counts = [np.count_nonzero(~np.isfinite(array)) for array in arrays if array is not None]
    if counts[0] != counts[1]:
        model, end = sides[int(counts[1] > counts[0])]
        call = _first_overflow(model, end.symbol)
        message = (
            f"its result is past the range of {call.dtype} in {model.label}, so {end.title} has "
            f"{counts[0]:,} non-finite elements in A against {counts[1]:,} in B"
        )
        match = matcher.matches.get(call)
        ends = (call, None) if model is matcher.a else (match.a if match else None, call)
        yield Finding("overflow", message, ends, model.label)
    elif arrays[0].size and np.isnan(arrays[0]).all():
        message = "it is all NaN on both sides, which hides any difference"
        yield Finding(UNDECIDED, message, (goal.a.symbol, goal.b.symbol), layer=goal.a.title)


def _first_overflow(model: Model, end: Symbol) -> Symbol:
    """Back from the end, for as long as an input has non-finite elements that the replay lacks."""
    links, found = model.program.links, end

    def is_odd(x: Symbol) -> bool:
        recorded = np.count_nonzero(~np.isfinite(model.stored(x))) if is_floating(x) else 0
        return bool(recorded and recorded > np.count_nonzero(~np.isfinite(model.value(x))))

    while True:
        inputs = [x for x in found.inputs if x is not None]
        before = in_order(inputs, lambda x: links[x].stored.id is not None)
        odd = [x for x in before if links[x].stored.id and x in model.varying and is_odd(x)]
        if not odd:
            return found
        found = odd[0]
