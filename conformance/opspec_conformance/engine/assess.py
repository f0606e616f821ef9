"""Judge a call's results, name the cause of a fault, and set the status."""

import hashlib
import re
import textwrap
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

import numpy as np

from opspec import Backend, Unsupported
from opspec.expected import Expected, is_gradient
from opspec.spec.call import Call
from opspec.spec.dtypes import Array, name_of
from opspec_conformance.causes.cause import BROKEN_CONTRACT, Cause, undecided_between
from opspec_conformance.causes.precision import FAST_MATH_HINT
from opspec_conformance.engine import controls
from opspec_conformance.engine.causes import Trial
from opspec_conformance.engine.execute import (
    Arrays,
    EarlierCallFailed,
    Misbehaviour,
    execute,
    repeater,
)
from opspec_conformance.engine.judge import Results, expected_for, judge
from opspec_conformance.engine.outcome import ErrorMap, Finding, Outcome, Status
from opspec_conformance.engine.reuse import Inapplicable
from opspec_conformance.engine.turns import backends_turn

_MESSAGE_LIMIT = 1500
_STACK_FRAMES = 20
# A slow backend is not asked again after this long, as `--timeout` covers all runs of a case.
_REPEAT_SECONDS = 2
_RUNS_OF_A_FAILURE = 4
_MAP_SIZE = (32, 96)
# Sizes and values, which differ between like errors. The 2 of conv2d stays.
_NUMBERS = re.compile(r"[\d\s,()\[\].-]*\d(?!d)[\d\s,()\[\].-]*")


class Assessor:
    """Assesses any number of results of one call. The reference runs once for each accuracy.

    `passes` are other backends' outcomes on the call: the same bits get the same verdict again.
    `accept` has the ids of causes that are no fault.
    """

    def __init__(
        self, call: Call, passes: Sequence[Outcome] | None = None, accept: Sequence[str] = ()
    ) -> None:
        self.call, self._passes, self._accept = call, passes, accept
        self._expected: dict[tuple[bool, tuple[str, ...]], dict[str, Expected]] = {}

    def expected(self, results: Results, accuracy: Sequence[str]) -> dict[str, Expected]:
        key = any(map(is_gradient, results)), tuple(accuracy)
        if key not in self._expected:
            self._expected[key] = expected_for(self.call, results, accuracy)
        return self._expected[key]

    def attempt(
        self, backend: Backend, diagnose: bool = True, results: dict[str, Any] | None = None
    ) -> Outcome:
        """Run the call in this process, and assess it. `results` is filled with its tensors."""
        call, results = self.call, {} if results is None else results
        special = controls.has_circumstances(call)
        first = self._run(
            backend, partial(execute, backend, call), results, diagnose and not special
        )
        if first.is_bad and special:
            alike = partial(Assessor, accept=self._accept)
            return controls.attribute(
                call,
                first,
                lambda other: alike(other).attempt(backend, diagnose),
                lambda other: alike(other)._run(backend, partial(execute, backend, other), {}),
            )
        if call.runs == 1 or first.status is Status.UNSUPPORTED:
            return first
        return self._repeated(backend, results, first)

    def _repeated(self, backend: Backend, results: Results, first: Outcome) -> Outcome:
        """`first`, unless another run gets another verdict. Other bits alone are no fault."""
        call, deadline = self.call, time.monotonic() + _REPEAT_SECONDS
        # Only a full run can show a broken contract again.
        again = partial(execute, backend, call) if first.is_bad else repeater(backend, call)
        for number in range(
            2, min(call.runs, _RUNS_OF_A_FAILURE if first.is_bad else call.runs) + 1
        ):
            if time.monotonic() > deadline:
                break
            later = self._run(backend, again, {}, known=(results, first))
            if later.is_bad != first.is_bad and later.status is not Status.UNSUPPORTED:
                failure, failed, passed = (later, number, 1) if later.is_bad else (first, 1, number)
                evidence = f"Run {failed} of this call failed, and run {passed} passed."
                return controls.intermittent(failure, evidence)
        return first

    def _run(
        self,
        backend: Backend,
        run: Callable[[Arrays], object],
        results: Arrays,
        diagnose: bool = False,
        known: tuple[Results, Outcome] | None = None,
    ) -> Outcome:
        """One run. `known` is an earlier one, whose verdict holds for the same bits."""
        try:
            with backends_turn():
                run(results)
        except Unsupported as refusal:
            if not results or self.call.wanted is not None:
                inapplicable = isinstance(refusal, Inapplicable) or len(self.call.ops) > 1
                return Outcome(Status.UNSUPPORTED, str(refusal)[:300], inapplicable=inapplicable)
        except EarlierCallFailed as failure:
            if isinstance(failure.error, Misbehaviour):
                return _misbehaved(failure.error, failure.in_backward)
            return _raised(failure.error, failure.in_backward, " of an earlier call")
        except Misbehaviour as fault:
            return _misbehaved(fault, bool(results))
        except (Exception, SystemExit) as error:
            forward = self.assess(results, backend.accuracy, diagnose) if results else None
            raised = _raised(error, bool(results))
            if forward is None or not forward.is_bad:
                return raised
            # A wrong forward result comes first, as it may be why the backward pass raises.
            message = f"{forward.message}\nthe backward pass then raised {raised.symptom}"
            return replace(forward, message=message, raised=raised.raised, stack=raised.stack)
        if known and known[1].findings and _same_bits(results, known[0]):
            return known[1]
        if self._passes is None:
            return self.assess(results, backend.accuracy, diagnose)
        digest = _digest(results, backend.accuracy)
        if earlier := next((one for one in self._passes if one.digest == digest), None):
            return earlier
        outcome = self.assess(results, backend.accuracy, diagnose)
        return outcome if outcome.is_bad else replace(outcome, digest=digest)

    def assess(
        self, results: Results, accuracy: Sequence[str] = (), diagnose: bool = True
    ) -> Outcome:
        """`diagnose` asks for the cause of a fault, which costs several runs of the reference."""
        expected = self.expected(results, accuracy)
        findings = judge(expected, results)
        faults = [finding for finding in findings if not finding.ok]
        accepted: list[Cause] = []
        if faults and self._accept:
            trial = Trial(self.call, results, faults, accuracy, expected, both_passes=True)
            accepted, excused = trial.accepted(self._accept)
            findings = tuple(excused.get(finding.tensor, finding) for finding in findings)
            faults = [finding for finding in findings if not finding.ok]
        if accepted and not faults:
            text = "; ".join(map(str, accepted))
            return Outcome(Status.ACCEPTED, text, findings=findings, accepted=tuple(accepted))
        if not faults:
            informative = any(finding.informative for finding in findings)
            return Outcome(Status.PASS if informative else Status.VACUOUS, findings=findings)
        first, lines = faults[0], [fault.describe() for fault in faults]
        causes: list[Cause] = []
        if diagnose:
            trial = Trial(self.call, results, faults, accuracy, expected)
            causes = trial.causes()
            lines += [undecided_between(causes)] * (len(causes) > 1)
            lines += [FAST_MATH_HINT] * (not causes and trial.is_within_fast_math)
        return Outcome(
            Status.FAIL,
            "\n".join(lines),
            f"wrong {first.tensor}" + ("" if first.has_values else f" ({first.kind})"),
            causes[0] if len(causes) == 1 else None,
            findings,
            rivals=tuple(causes) if len(causes) > 1 else (),
            accepted=tuple(accepted),
            gap=max(_gap(fault, expected, results) for fault in faults),
            error_map=_error_map(first.tensor, expected[first.tensor], results[first.tensor])
            if first.has_values
            else None,
        )


def _gap(fault: Finding, expected: dict[str, Expected], results: Results) -> float:
    """Unlike a share of the bound, it tells a slip from a gross error where the bound is 0."""
    if not fault.has_values:
        return 0.0
    item, actual = expected[fault.tensor], np.asarray(results[fault.tensor])
    right, got = np.asarray(item.value, np.float64), actual.astype(np.float64)
    finite = np.isfinite(right)
    wrong = finite & (item.share_of_bound(actual) > 1)
    if not wrong.any():
        return 0.0
    with np.errstate(all="ignore"):
        gap = float(np.abs(got[wrong] - right[wrong]).max() / np.abs(right[finite]).max())
    return float("inf") if np.isnan(gap) else gap


def _digest(results: Results, accuracy: Sequence[str]) -> bytes:
    """Of everything besides the call that a verdict depends on."""
    hashed = hashlib.blake2b(repr(tuple(accuracy)).encode(), digest_size=16)
    for name, array in results.items():
        form = None if array is None else (name_of(array.dtype), array.dtype.str, array.shape)
        hashed.update(repr((name, form)).encode())
        hashed.update(b"" if array is None else array.tobytes())
    return hashed.digest()


def _same_bits(first: Results, second: Results) -> bool:
    def bits(array: Array | None) -> object:
        return None if array is None else (array.dtype, array.shape, array.tobytes())

    return first.keys() == second.keys() and all(bits(first[k]) == bits(second[k]) for k in first)


def _misbehaved(fault: Misbehaviour, in_backward: bool) -> Outcome:
    cause = replace(BROKEN_CONTRACT, text=str(fault))
    return Outcome(Status.FAIL, str(fault), fault.subject, cause, stopped_in_backward=in_backward)


def _raised(error: BaseException, in_backward: bool, of: str = "") -> Outcome:
    text = f"{type(error).__name__}: {str(error).strip()}"
    where = f"{'backward' if in_backward else 'forward'} pass{of}"
    # The suite's own lines, as when it calls a method with the wrong signature, help nobody.
    if frames := [item for item in traceback.walk_tb(error.__traceback__) if not _is_ours(item[0])]:
        where += f", {frames[-1][0].f_code.co_filename}:{frames[-1][1]}"
    if len(text) > _MESSAGE_LIMIT:
        text = f"{text[: _MESSAGE_LIMIT // 2]} [...] {text[-_MESSAGE_LIMIT // 2 :]}"
    symptom = textwrap.shorten(_NUMBERS.sub(" N ", text.splitlines()[0]), 100, placeholder="...")
    message = f"{text}\nraised in the {where}"
    return Outcome(
        Status.ERROR,
        message,
        symptom,
        stopped_in_backward=in_backward,
        raised=type(error).__name__,
        stack="".join(traceback.StackSummary.extract(frames[-_STACK_FRAMES:]).format()),
    )


def _is_ours(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in ("opspec", "opspec_conformance")


def _error_map(name: str, expected: Expected, actual: Array | None) -> ErrorMap:
    """Where the errors lie, with the last axis across and the others down.

    Each cell is the worst of its block: 0 within the bound, then 1 to 3 as it gets worse.
    """
    shares = np.atleast_2d(expected.share_of_bound(np.asarray(actual)))
    levels = np.digitize(shares.reshape(-1, shares.shape[-1]), [1, 10, 1000], right=True)
    for axis, limit in enumerate(_MAP_SIZE):
        step = -(-levels.shape[axis] // limit)
        levels = np.maximum.reduceat(levels, np.arange(0, levels.shape[axis], step), axis)
    rows = ["".join(map(str, row)) for row in levels]
    return ErrorMap(name, list(expected.value.shape), rows)
