"""Cases as the grouping hears them: those that a worker ran, and those read from files."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from opspec.spec.call import Call
from opspec.spec.dtypes import FORMATS, name_of, widen
from opspec_conformance.cases.sketch import Sketch
from opspec_conformance.check.evidence import SMALL, Witness
from opspec_conformance.engine.causes import Trial
from opspec_conformance.engine.judge import Results
from opspec_conformance.engine.outcome import Outcome
from opspec_conformance.workers.target import Profile

_EXTREME_FILLS = {
    *("tiny", "subnormal", "large", "huge", "lowest", "saturating"),
    *("offset", "remote", "constant", "wide"),
}
_EVERYDAY = (1e-3, 100.0)  # for a tensor's largest magnitude


def of_sketch(
    sketch: Sketch, outcome: Outcome, profile: Profile, again: Callable[[Sketch], Outcome | None]
) -> Witness:
    """`again` runs a case once more, for the results of one that was too large to keep them."""
    size = max((math.prod(info.shape) for info in (sketch.tensors() or {}).values()), default=0)

    def results() -> Results | None:
        if size <= SMALL:
            return outcome.results
        second = again(sketch)
        return second.results if second and repr(second.faults) == repr(outcome.faults) else None

    about_values = {f"{name} holds" for name in sketch.plants}
    about_values |= {f"{name} values are" for name in sketch.fills}
    return Witness(
        sketch.id,
        outcome,
        lambda: sketch.build(profile.graph_modes),
        results,
        {key: repr(value) for key, value in sketch.traits().items() if key not in about_values},
        repr((sketch.fills, sketch.plants)),
        not sketch.plants and _EXTREME_FILLS.isdisjoint(sketch.fills.values()),
        size,
        profile.accuracy,
    )


def with_own_cause(sketch: Sketch, outcome: Outcome, profile: Profile) -> Outcome:
    """With the cause that this case proves alone, which is what a known failure is matched by."""
    if outcome.results is None or outcome.cause is not None:
        return outcome
    call = sketch.build(profile.graph_modes)
    causes = Trial(call, outcome.results, outcome.faults, profile.accuracy).causes()
    return replace(outcome, cause=causes[0]) if len(causes) == 1 else outcome


def of_file(
    case: str,
    call: Call,
    outcome: Outcome,
    read_call: Callable[[], Call],
    read_results: Callable[[], Results],
    accuracy: Sequence[str],
) -> Witness:
    form = {"dtype": call.dtype} | {key: repr(value) for key, value in call.public_attrs.items()}
    form |= {f"{name} is": view for name, view in call.views.items()}
    for name, array in call.named.items():
        form |= {f"{name} axis {axis}": str(size) for axis, size in enumerate(array.shape)}
    floats = [widen(x) for x in call.tensors.values() if name_of(x.dtype) in FORMATS]
    peaks = [np.abs(x).max(initial=0) for x in floats]
    ordinary = all(peak == 0 or _EVERYDAY[0] < peak < _EVERYDAY[1] for peak in peaks)
    size = max(array.size for array in call.tensors.values())
    return Witness(
        case, outcome, read_call, read_results, form, str(ordinary), ordinary, size, accuracy
    )
