"""`--write-known`: a known-failures file that lists a run's failures, and no others."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from opspec_conformance.causes.cause import NOT_REPEATED
from opspec_conformance.check.known import FORMAT, Failure, kind_of, raised_afterwards
from opspec_conformance.check.losses import EARLIER
from opspec_conformance.check.report import CheckReport
from opspec_conformance.engine.outcome import Outcome, Status
from opspec_conformance.reporting.text import plain

# Another processor may round differently.
_HEADROOM = 4
_LEAST_GAP = 1e-6
_LARGEST_GAP = 1  # beyond it a result is garbage, which need not be the same again
_MAX_WORDS = 8
# A message is quoted up to its first number, value or path, as those differ between cases.
_FIXED_WORD = re.compile(r"(?!(N|nan|inf|true|false)\W*$)[a-z_]+[:,;]?", re.IGNORECASE)


@dataclass(frozen=True)
class Checked:
    """One backend's outcomes by case, before any was excused."""

    backend: str
    outcomes: Mapping[str, Outcome]
    reasons: Mapping[str, str]  # by case, from the known failures that were given
    whole: bool = (
        True  # false if only some cases of a stratum ran, so that a `*` would say too much
    )


def known_text(checked: Sequence[Checked], report: CheckReport) -> str:
    lines = [f"format {FORMAT}", f"seed {report.seed}"]
    for one in checked:
        named = (group for group in report.groups if group.backend == one.backend and group.cause)
        causes = {case: str(group.cause) for group in named for case in group.cases}
        lines += _lines(replace(one, reasons={**causes, **one.reasons}))
    return "\n".join([*lines, ""])


def _lines(checked: Checked) -> Iterator[str]:
    groups: dict[tuple[str, Failure, str], list[str]] = defaultdict(list)
    for case, outcome in sorted(checked.outcomes.items()):
        if outcome.is_bad:
            title = outcome.cause.text if outcome.cause else outcome.symptom
            reason = " ".join(plain(checked.reasons.get(case, title)).split())
            groups[case.partition("/")[0], _failure(outcome), reason].append(case)
    everywhere = Counter(p for case in checked.outcomes if checked.whole for p in _prefixes(case))
    backend = _literal(checked.backend).replace("/", "?")
    for (op, failure, reason), cases in groups.items():
        yield ""
        by_chance = failure.cause == NOT_REPEATED.id
        patterns = {f"{op}/*{EARLIER}": cases} if by_chance else _patterns(cases, everywhere)
        for pattern, members in patterns.items():
            gap = _HEADROOM * max(checked.outcomes[case].gap for case in members) or _LEAST_GAP
            capped = failure.tensors and not failure.kind and gap < _LARGEST_GAP
            detailed = replace(failure, within=float(f"{gap:.1g}") if capped else math.inf)
            yield f"{backend}:{pattern}  {detailed}  # {reason}"


def _failure(outcome: Outcome) -> Failure:
    says = ""
    if outcome.status is Status.ERROR:
        name, *words = outcome.symptom.split()
        fixed = next((i for i, word in enumerate(words) if not _FIXED_WORD.fullmatch(word)), None)
        says = " ".join([name, *words[:fixed][:_MAX_WORDS]])
    elif outcome.status is Status.FAIL and not outcome.faults:
        says = outcome.symptom
    tensors = tuple(fault.tensor for fault in outcome.faults)
    cause = outcome.cause.id if outcome.cause else None
    return Failure(
        outcome.status, cause, tensors, kind_of(outcome), says=says, then=raised_afterwards(outcome)
    )


def _prefixes(case: str) -> list[str]:
    """From the id's stratum on, each beginning that ends with a separator."""
    return [case[: found.end()] for found in re.finditer("[/-]", case)][2:]


def _patterns(cases: Sequence[str], everywhere: Counter[str]) -> dict[str, list[str]]:
    """Few patterns that match these cases, and no other that was run."""
    here, patterns = Counter(p for case in cases for p in _prefixes(case)), defaultdict(list)
    for case in cases:
        prefix = next((p for p in _prefixes(case) if here[p] == everywhere[p] > 1), None)
        patterns[f"{_literal(prefix)}*" if prefix else _literal(case)].append(case)
    return patterns


def _literal(text: str) -> str:
    return re.sub(r"[\s#*\[]", "?", text)
