"""What `check` and `replay` do inside a worker."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

from opspec.spec.call import Call
from opspec.spec.dtypes import Array
from opspec_conformance.cases.sketch import Sketch
from opspec_conformance.check.evidence import SMALL
from opspec_conformance.engine.assess import Assessor
from opspec_conformance.engine.controls import has_circumstances
from opspec_conformance.engine.outcome import Outcome
from opspec_conformance.engine.turns import telling
from opspec_conformance.workers.host import Host

# Below this the suite's own work on a case is quicker than telling the parent about it.
_QUICK_ELEMENTS = 20_000


def run_case(
    case: Sketch | Call, thorough: bool, passes: Sequence[Outcome] | None, tensors: bool, host: Host
) -> Outcome:
    quick = isinstance(case, Sketch) and case.runs == 1 and case.elements < _QUICK_ELEMENTS
    with (
        nullcontext() if quick and not (thorough or host.target.accept) else telling(host.progress)
    ):
        return _run_case(case, thorough, passes, tensors, host)


def _run_case(
    case: Sketch | Call, thorough: bool, passes: Sequence[Outcome] | None, tensors: bool, host: Host
) -> Outcome:
    accept = host.target.accept
    if isinstance(case, Call):
        return Assessor(case, accept=accept).attempt(host.backend)
    call, results = case.build(host.profile.graph_modes), dict[str, Array | None]()
    # As a rule the parent names the causes, as it hears every case.
    outcome = Assessor(call, passes, accept).attempt(host.backend, thorough, results)
    wanted = tensors or max(array.size for array in call.tensors.values()) <= SMALL
    if outcome.faults and wanted and not has_circumstances(call):  # else they may be a control's
        outcome = replace(outcome, results=results)
    return outcome if thorough or tensors else replace(outcome, error_map=None)
