"""A case that fails after others and passes alone: find the earlier case that is to blame."""

import time
from collections.abc import Callable, Sequence

from opspec_conformance.cases.sketch import Sketch
from opspec_conformance.engine.outcome import Outcome, Status

# Ends the id of a case that is run after all those before it, in one process.
EARLIER = "+earlier-cases"

LOST = (Status.CRASH, Status.TIMEOUT)
BROKEN = (Status.ERROR, *LOST)

_SEARCH_SECONDS = 60
_CONFIRMATIONS = 2

# Runs cases in a fresh process until a deadline, and tells whether the last one fails so.
EndsSo = Callable[[Sequence[Sketch], Outcome, float], bool]


def find_culprit(
    suspects: Sequence[Sketch], victim: Sketch, outcome: Outcome, ends_so: EndsSo
) -> Sketch | None:
    deadline = time.monotonic() + _SEARCH_SECONDS

    def harms(earlier: Sequence[Sketch]) -> bool:
        return ends_so([*earlier, victim], outcome, deadline)

    if harms(suspects[-1:]):  # as with a CUDA fault, which the next call reports
        suspects = suspects[-1:]
    elif len(suspects) == 1 or not harms(suspects):
        return None
    while len(suspects) > 1:
        middle = len(suspects) // 2
        half = next(filter(harms, (suspects[middle:], suspects[:middle])), None)
        if half is None:
            return None
        suspects = half
    # A backend that fails by chance can mislead the search, but hardly again and again.
    sure = all(not harms(()) and harms(suspects) for _ in range(_CONFIRMATIONS))
    return suspects[0] if sure else None
