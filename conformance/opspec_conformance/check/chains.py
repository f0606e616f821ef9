"""A chain that fails for one of its other ops is no finding against the op that owns the case."""

from collections.abc import Iterable, Sequence

from opspec_conformance.cases.sketch import Sketch
from opspec_conformance.engine.outcome import Outcome, Status

Case = tuple[Sketch, Outcome]


def blamed_on(op: str) -> Outcome:
    why = f"not judged, as {op} is wrong alone: see --op {op}"
    return Outcome(Status.UNSUPPORTED, why, inapplicable=True)


def without_bystanders(
    cases: Iterable[Case], selected: Sequence[str], listed: Iterable[str] = ()
) -> list[Case]:
    """Such a chain is left unjudged if the wrong op fails cases of its own, or was not asked about.

    Otherwise it is the only evidence against that op, and stays a failure under that op's name.
    `listed` are ops with known failures, whose own cases a narrowed run may have left out.
    """
    cases = list(cases)
    failing = {s.op for s, outcome in cases if outcome.is_bad and outcome.culprit in (None, s.op)}
    failing.update(listed)
    settled = []
    for sketch, outcome in cases:
        culprit = outcome.culprit or sketch.op
        if culprit != sketch.op and (culprit in failing or (selected and culprit not in selected)):
            outcome = blamed_on(culprit)
        settled.append((sketch, outcome))
    return settled
