"""What `check` and `replay` do inside a worker."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from opspec.spec.call import Call
from opspec_conformance.cases.sketch import Sketch
from opspec_conformance.engine.assess import Assessor
from opspec_conformance.engine.outcome import Outcome, Status
from opspec_conformance.workers.host import Host

# Naming a cause tries dozens of conventions, so a run does it only where it is cheap and useful.
_DIAGNOSED_SIZE = 5000
_DIAGNOSED_MISSES = 6


def run_case(
    case: Sketch | Call, thorough: bool, passes: Sequence[Outcome] | None, host: Host
) -> Outcome:
    if isinstance(case, Call):
        return Assessor(case).attempt(host.backend)
    misses: Counter[tuple[str, str]] = host.kept.setdefault("misses", Counter())
    call, key = case.build(host.profile.graph_modes), (case.op, case.stratum)
    small = max(array.size for array in call.tensors.values()) <= _DIAGNOSED_SIZE
    diagnose = thorough or (small and misses[key] < _DIAGNOSED_MISSES)
    outcome = Assessor(call, passes).attempt(host.backend, diagnose)
    if outcome.status is Status.FAIL and diagnose:
        misses[key] = 0 if outcome.cause else misses[key] + 1
    return outcome if thorough else replace(outcome, error_map=None)
