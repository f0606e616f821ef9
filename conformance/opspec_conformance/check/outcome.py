"""Run one problem in this process and say what came of it."""

import hashlib
import re
import textwrap
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import numpy as np

from opspec import Backend, Unsupported
from opspec.dtypes import Array, name_of
from opspec.expected import Expected
from opspec_conformance.causes import name_cause
from opspec_conformance.execute import Misbehaviour, execute
from opspec_conformance.judge import compare, expected_for
from opspec_conformance.problem import Problem

BAD = ("fail", "error", "crash", "timeout")
STATUSES = ("pass", *BAD, "known", "unsupported")

_MESSAGE_LIMIT = 1500
_MAP_SIZE = (32, 96)
# Sizes and values, which differ between like errors. The 2 of conv2d stays.
_NUMBERS = re.compile(r"[\d\s,()\[\].-]*\d(?!d)[\d\s,()\[\].-]*")


@dataclass(frozen=True)
class Outcome:
    status: str  # one of STATUSES, or "vacuous" for a pass that proves nothing
    message: str = ""
    symptom: str = ""  # what went wrong, without the particulars: equal for like failures
    cause: str | None = None
    share: float = 0.0  # the largest share of a bound that was used
    gradients: bool = False  # whether they were judged too
    error_map: dict[str, Any] | None = None
    digest: bytes = b""  # of a pass's results, where another backend may give the same

    @property
    def is_bad(self) -> bool:
        return self.status in BAD


def attempt(
    backend: Backend,
    problem: Problem,
    diagnose: bool = True,
    passes: Sequence[Outcome] | None = None,
) -> Outcome:
    """`passes` are other backends' on this problem. The same bits get the same verdict again."""
    results: dict[str, Any] = {}
    try:
        execute(backend, problem, results)
    except Unsupported as refusal:
        if not results:
            return Outcome("unsupported", str(refusal)[:300])
    except Misbehaviour as fault:
        return Outcome("fail", str(fault), fault.subject, str(fault))
    except (Exception, SystemExit) as error:
        forward = assess(problem, results, backend.accuracy, diagnose) if results else None
        # A wrong forward result is the cause of whatever the backward pass then raises.
        return forward if forward and forward.is_bad else _raised(error, bool(results))
    if passes is None:
        return assess(problem, results, backend.accuracy, diagnose)
    digest = digest_of(results, backend.accuracy)
    if earlier := next((outcome for outcome in passes if outcome.digest == digest), None):
        return earlier
    outcome = assess(problem, results, backend.accuracy, diagnose)
    return outcome if outcome.is_bad else replace(outcome, digest=digest)


def digest_of(results: Mapping[str, Array | None], accuracy: Sequence[str]) -> bytes:
    """Of everything besides the problem that a verdict depends on."""
    hashed = hashlib.blake2b(repr(tuple(accuracy)).encode(), digest_size=16)
    for name, array in results.items():
        form = None if array is None else (name_of(array.dtype), array.dtype.str, array.shape)
        hashed.update(repr((name, form)).encode())
        hashed.update(b"" if array is None else array.tobytes())
    return hashed.digest()


def assess(
    problem: Problem, results: Mapping[str, Any], accuracy: Sequence[str], diagnose: bool = True
) -> Outcome:
    expected = expected_for(problem, results, accuracy)
    verdict = compare(expected, results)
    gradients = any(name.startswith("grad_") for name in results)
    if verdict.ok:
        status = "vacuous" if verdict.vacuous else "pass"
        return Outcome(status, share=verdict.worst_share, gradients=gradients)
    first = verdict.faults[0]
    has_values = first.kind in ("value", "nan")
    return Outcome(
        "fail",
        "\n".join(fault.describe() for fault in verdict.faults),
        f"wrong {first.tensor}" if has_values else f"wrong {first.tensor} ({first.kind})",
        name_cause(problem, results, accuracy) if diagnose else None,
        verdict.worst_share,
        gradients,
        _error_map(first.tensor, expected[first.tensor], results[first.tensor])
        if has_values
        else None,
    )


def _raised(error: BaseException, in_backward: bool) -> Outcome:
    text = f"{type(error).__name__}: {str(error).strip()}"
    where = f"{'backward' if in_backward else 'forward'} pass"
    # The suite's own lines, as when it calls a method with the wrong signature, help nobody.
    if frames := [item for item in traceback.walk_tb(error.__traceback__) if not _is_ours(item[0])]:
        where += f", {frames[-1][0].f_code.co_filename}:{frames[-1][1]}"
    if len(text) > _MESSAGE_LIMIT:
        text = f"{text[: _MESSAGE_LIMIT // 2]} [...] {text[-_MESSAGE_LIMIT // 2 :]}"
    symptom = textwrap.shorten(_NUMBERS.sub(" N ", text.splitlines()[0]), 100, placeholder="...")
    return Outcome("error", f"{text}\nraised in the {where}", symptom)


def _is_ours(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package in ("opspec", "opspec_conformance")


def _error_map(name: str, expected: Expected, actual: Array) -> dict[str, Any]:
    """Where the errors lie, with the last axis across and the others down.

    Each cell is the worst of its block: 0 within the bound, then 1 to 3 as it gets worse.
    """
    shares = np.atleast_2d(expected.share_of_bound(np.asarray(actual)))
    levels = np.digitize(shares.reshape(-1, shares.shape[-1]), [1, 10, 1000], right=True)
    for axis, limit in enumerate(_MAP_SIZE):
        step = -(-levels.shape[axis] // limit)
        levels = np.maximum.reduceat(levels, np.arange(0, levels.shape[axis], step), axis)
    rows = ["".join(map(str, row)) for row in levels]
    return {"tensor": name, "shape": list(expected.value.shape), "rows": rows}
