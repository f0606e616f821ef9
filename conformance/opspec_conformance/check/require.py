"""`--require`: what a backend declined to compute counts against it."""

from dataclasses import replace

from opspec_conformance.causes.cause import UNSUPPORTED
from opspec_conformance.engine.outcome import Outcome, Status


def required(outcome: Outcome, needs_gradients: bool) -> Outcome:
    """`needs_gradients` is false for a case without any, and for a backend without any."""
    if outcome.status is Status.UNSUPPORTED and not outcome.inapplicable:
        return Outcome(Status.FAIL, outcome.message, "unsupported", UNSUPPORTED)
    if needs_gradients and outcome.findings and not outcome.is_bad and not outcome.gradients:
        message = "the forward pass is right, but no gradients were given"
        failure = Outcome(Status.FAIL, message, "no gradients", UNSUPPORTED)
        return replace(failure, stopped_in_backward=True, accepted=outcome.accepted)
    return outcome
