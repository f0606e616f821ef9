"""Whether a failure comes of a call's circumstances, found by running it again without them."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from opspec.spec.call import Call
from opspec.spec.chain import Chain
from opspec.spec.dtypes import round_to
from opspec_conformance.causes.cause import (
    CHAINED,
    FUSED,
    INTERMITTENT,
    RECYCLED,
    RESHAPED,
    STALE,
    SUBSET,
    Cause,
)
from opspec_conformance.engine.outcome import Outcome, Status
from opspec_conformance.engine.propagation import reference

_CONFIRMATIONS = 3

Attempt = Callable[[Call], Outcome]


def _plainer(call: Call) -> tuple[Cause, Call] | None:
    """The call without one circumstance, and the cause if that is what it takes to pass."""
    if call.previous:
        return RECYCLED if call.recycled else STALE, replace(call, previous={}, recycled=False)
    if call.mode and any(earlier.program == call.program for earlier in call.before):
        return RESHAPED, replace(call, before=())
    every = tuple(name for name in call.op.differentiable if name in call.named)
    if call.wanted is not None and call.wanted != every:
        return SUBSET, replace(call, wanted=every)
    return None


def has_circumstances(call: Call) -> bool:
    return isinstance(call.op, Chain) or _plainer(call) is not None


def attribute(call: Call, failure: Outcome, attempt: Attempt, bare: Attempt) -> Outcome:
    """The failure with its cause, or that of a plainer call which fails too.

    `attempt` assesses another call in full, and `bare` only tells whether it fails.
    """
    if found := _plainer(call):
        cause, controls = found[0], [found[1]]
    else:
        assert isinstance(call.op, Chain)
        cause, controls = FUSED, list(stages_alone(call, call.op))
    # Several times, or a fault that comes and goes would be laid on the circumstance.
    for control in controls * _CONFIRMATIONS:
        outcome = attempt(control)
        if outcome.is_bad and not found:
            alone = f"{control.op.name} is wrong alone, outside the chain, in {control}"
            message = f"{outcome.message}\n{alone}"
            return replace(outcome, message=message, culprit=control.op.name)
        if outcome.is_bad:
            return outcome
        moved = {finding.tensor for finding in outcome.findings if finding.accepted}
        if not found and moved - set(control.op.state):  # which the chain's bound cannot follow
            return Outcome(Status.VACUOUS)
        if outcome.status is Status.UNSUPPORTED:
            return failure
    if cause is not RECYCLED and not all(bare(call).is_bad for _ in range(_CONFIRMATIONS)):
        return intermittent(failure, "It passed when it was run again.")
    if cause is FUSED and (not call.mode or bare(replace(call, mode=None)).is_bad):
        cause = CHAINED
    if failure.cause:  # a broken contract, which says more
        return failure
    return replace(failure, cause=cause, symptom=cause.id)


def intermittent(failure: Outcome, evidence: str) -> Outcome:
    message = f"{failure.message}\n{evidence}"
    return replace(failure, cause=INTERMITTENT, symptom=INTERMITTENT.id, message=message)


def stages_alone(call: Call, chain: Chain) -> Iterator[Call]:
    """Each stage as a call of its own, on what the reference would hand it."""
    values, _, gradients = reference(call, chain)
    arrays = {name: round_to(value, call.dtype) for name, value in values.items()} | call.named
    for stage in chain.stages:
        grad = round_to(gradients[stage.name], call.dtype) if gradients else None
        yield Call(stage.op, tuple(stage.given(arrays)), stage.attrs, grad, mode=call.mode)
