"""Judge each call of a trace against the reference, on that call's own inputs."""

import textwrap
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from opspec.expected import is_gradient
from opspec.ops import OPS
from opspec.spec.rounding import judged_how
from opspec.trace.calls import OUTPUT, Node
from opspec_conformance.causes.narrow_sums import NARROW
from opspec_conformance.compare.replaying import NOT_RUN, Replayer
from opspec_conformance.compare.results import CompareReport, Difference, Row
from opspec_conformance.compare.screening import screened
from opspec_conformance.compare.side import Side
from opspec_conformance.engine.assess import Assessor
from opspec_conformance.engine.outcome import Outcome, Status
from opspec_conformance.reporting.text import counted

# Naming a cause takes several runs of the reference, and an op's later faults repeat its first.
_CAUSES_NAMED = 2
# A bias has too few elements to prove this, and its user must still learn what to accept.
_MAYBE_NARROW = replace(NARROW, text="it fits sums that are held in the half type, without proof")

Tick = Callable[[], None]


@dataclass
class Auditor:
    """With a backend, it judges what that computes from the recorded inputs."""

    backend: Replayer | None = None
    accuracy: Sequence[str] = ()
    # Starts a stage of so many steps, and returns what to call after each.
    begin: Callable[[str, int], Tick] = lambda stage, steps: lambda: None
    accept: Sequence[str] = ()
    _faults: Counter[tuple[str, str]] = field(default_factory=Counter)

    def accuracy_of(self, side: Side) -> tuple[str, ...]:
        declared = self.backend.accuracy if self.backend else side.trace.summary.accuracy
        return tuple(dict.fromkeys([*self.accuracy, *declared]))

    def audit(self, side: Side) -> dict[Node, Outcome]:
        accuracy, outcomes = self.accuracy_of(side), {}
        tick = self.begin(f"judging the calls of {side.label}", len(side.judged))
        for call in side.judged:
            outcomes[call] = self._judge(side, call, accuracy)
            tick()
        return outcomes

    def diagnosed(self, side: Side, node: Node) -> Outcome:
        del self._faults[side.label, node.title]
        return self._judge(side, node, self.accuracy_of(side))

    def _judge(self, side: Side, node: Node, accuracy: tuple[str, ...]) -> Outcome:
        assessor = Assessor(side.call(node), accept=self.accept)
        diagnose = self._faults[side.label, node.title] < _CAUSES_NAMED
        if self.backend is None:
            names = [name for name in node.outputs if node.grad or not is_gradient(name)]
            actual = {name: side.load(node.outputs[name]) for name in names}
            outcome = screened(assessor.call, actual, accuracy) or assessor.assess(
                actual, accuracy, diagnose
            )
            if diagnose and outcome.faults and not outcome.diagnosis:
                lenient = Assessor(assessor.call, accept=[NARROW.id])
                fits = not lenient.assess(actual, accuracy, diagnose=False).is_bad
                outcome = replace(outcome, cause=_MAYBE_NARROW) if fits else outcome
        elif node.arguments or node.op not in OPS:
            outcome = Outcome(Status.UNSUPPORTED, "a backend has only the ops")
        else:
            outcome = self.backend.attempt(assessor, diagnose)
        self._faults[side.label, node.title] += bool(outcome.faults)
        return outcome


def share_of(outcome: Outcome | None) -> float | None:
    """The largest share of a bound that a call used, or None if that proves nothing."""
    proves = outcome and outcome.findings and outcome.status is not Status.VACUOUS
    return outcome.share if outcome and proves else None


def kernel_fault(side: Side, call: Node, outcome: Outcome, row: int, where: str) -> Difference:
    if outcome.faults:
        cause = f"; {outcome.diagnosis}" if outcome.diagnosis else ""
        what = f"is outside its bound: {outcome.faults[0].describe()}{cause}"
    else:
        what = f"{'raised' if outcome.status is Status.ERROR else 'failed:'} {brief(outcome)}"
    return Difference(
        "kernel",
        side.name(call),
        f"{call.title} {where} {what}",
        sources=[call.source],
        side=side.label,
        row=row,
        backward=outcome.fails_only_backward,
    )


def accepted_calls(side: Side, outcomes: dict[Node, Outcome]) -> list[tuple[str, str]]:
    """Each accepted cause's id, with a layer that needed it."""
    return [(cause.id, side.name(call)) for call, one in outcomes.items() for cause in one.accepted]


def brief(outcome: Outcome) -> str:
    return textwrap.shorten(outcome.message.replace("\n", "; "), 400, placeholder="...")


def coverage(
    side: Side, outcomes: dict[Node, Outcome], backend: Replayer | None = None
) -> tuple[str, list[str]]:
    """What was judged on one side, and what was not."""
    judged, skipped = [], Counter[str]()
    for outcome in outcomes.values():
        if outcome.status is Status.VACUOUS:
            skipped["whose bound is too wide to prove anything"] += 1
        elif outcome is NOT_RUN:
            skipped["of an op that had crashed or hung"] += 1
        elif outcome.status is Status.UNSUPPORTED and backend:
            skipped[f"unsupported by {backend.name} ({outcome.message})"] += 1
        else:
            judged.append(outcome)
    gradients = sum(outcome.gradients for outcome in judged)
    checked = f"{len(judged):,} of {counted(len(outcomes), 'call')} judged against the reference"
    unchecked = [f"{counted(count, 'call')} {why}" for why, count in skipped.items()]
    if gradients:
        checked += f", {gradients:,} with gradients"
    if gradients < len(judged):
        some = f"the gradients of {counted(len(judged) - gradients, 'call')}"
        unchecked.append(some if gradients else "gradients, as there are none")
    summary = side.trace.summary
    if summary.traced:
        unchecked.append(f"{counted(summary.traced, 'call')} inside a compiled graph")
    if summary.outside is None:
        unchecked.append("any code between the ops, which opspec.record cannot see")
    elif summary.outside:
        counts = Counter(summary.outside)
        listed = [f"{name} x{count}" for name, count in counts.most_common(8)]
        listed += ["..."] * (len(counts) > 8)
        unchecked.append(f"{counted(counts.total(), 'call')} outside the spec: {', '.join(listed)}")
    if summary.outside is not None and not any(step.op == OUTPUT for step in side.steps):
        unchecked.append("the model's output, which was not recorded")
    return checked, unchecked


def audit_report(side: Side, auditor: Auditor) -> CompareReport:
    outcomes = auditor.audit(side)
    where = f"on {auditor.backend.name if auditor.backend else side.trace.summary.producer}"
    checked, unchecked = coverage(side, outcomes, auditor.backend)
    return CompareReport(
        [f"{side}, replayed {where}" if auditor.backend else str(side)],
        [
            Row(call.title, [side.name(call)], [share_of(outcome)])
            for call, outcome in outcomes.items()
        ],
        [
            kernel_fault(side, call, outcome, row, where)
            for row, (call, outcome) in enumerate(outcomes.items())
            if outcome.is_bad
        ],
        [checked],
        unchecked,
        accuracy_notes(side, auditor),
    ).accepting(auditor.accept, accepted_calls(side, outcomes))


def accuracy_notes(side: Side, auditor: Auditor) -> list[str]:
    ways = judged_how(auditor.accuracy_of(side))
    return [f"{side.trace.path} was judged {how}" for how in ways]
