"""The known-failures file: on each line a pattern of cases, how they fail, and `# the reason`."""

import math
import re
import shlex
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from opspec.errors import unknown_name
from opspec.files import InputError
from opspec_conformance.causes.cause import UNSUPPORTED
from opspec_conformance.engine.outcome import BAD, Kind, Outcome, Status
from opspec_conformance.formats.documents import read_text

FORMAT = 2
_MAX_BYTES = 16 << 20
# What editors leave behind, and the quotes that they make of plain ones.
_TYPED = dict.fromkeys(map(ord, "\ufeff\u200b\x1a")) | dict.fromkeys(map(ord, "\u201c\u201d"), '"')
_DETAILS = ("cause", "tensors", "kind", "within", "says", "then")
_KINDS = [kind.value for kind in (Kind.SHAPE, Kind.DTYPE, Kind.MISSING, Kind.EXTRA)]


@dataclass(frozen=True)
class Failure:
    """How a case fails. A detail that is left out may be anything, except `then`."""

    status: Status = Status.FAIL
    cause: str | None = None
    tensors: tuple[str, ...] = ()  # no other may be wrong
    kind: str | None = None  # what is wrong with them, if it is not their values
    within: float = math.inf  # of the tensor's largest value
    says: str = ""  # how the symptom begins
    then: str = ""  # the exception that the backward pass may raise after a wrong result

    def covers(self, outcome: Outcome) -> bool:
        cause = outcome.cause and outcome.cause.id
        if self.tensors or self.kind:
            wrong = {fault.tensor for fault in outcome.faults}
            if not wrong or kind_of(outcome) != self.kind or wrong - set(self.tensors or wrong):
                return False
        return (
            outcome.status is self.status
            and (cause == self.cause if self.cause else cause != UNSUPPORTED.id)
            and raised_afterwards(outcome) in ("", self.then)
            and outcome.gap <= self.within
            and " ".join(outcome.symptom.split()).startswith(self.says)
        )

    def __str__(self) -> str:
        details = {
            "cause": self.cause,
            "tensors": ",".join(self.tensors),
            "kind": self.kind,
            "within": self.within < math.inf and f"{self.within:g}",
            "says": self.says and f'"{self.says}"',
            "then": self.then,
        }
        return " ".join([self.status, *(f"{key}={text}" for key, text in details.items() if text)])


def raised_afterwards(outcome: Outcome) -> str:
    return outcome.raised if outcome.status is Status.FAIL else ""


def kind_of(outcome: Outcome) -> str | None:
    return next((fault.kind.value for fault in outcome.faults if fault.kind in _KINDS), None)


@dataclass(frozen=True)
class Entry:
    pattern: str
    reason: str
    where: str
    failure: Failure | None = None  # format 1 does not say, and so means any
    seed: int | None = None  # at which the cases were found, if they are all that failed there

    def matches(self, backend: str, case: str) -> bool:
        return fnmatchcase(case, self.pattern) or fnmatchcase(f"{backend}:{case}", self.pattern)

    def may_match(self, backend: str, op: str) -> bool:
        """Whether the pattern allows this op, whatever it asks of the rest of an id."""
        pattern = self.pattern.removeprefix(f"{backend}:")  # the name may hold a slash
        head = pattern.partition("/")[0]
        if "*" in head and (head.endswith("*") or "/" not in pattern):
            head = head.partition("*")[0] + "*"  # a star also matches slashes
        return fnmatchcase(op, head) or fnmatchcase(f"{backend}:{op}", head)

    def covers(self, outcome: Outcome) -> bool:
        failure = self.failure or Failure(outcome.status, then=outcome.raised)
        return failure.covers(outcome)


def read_known(path: Path | None) -> list[Entry]:
    if path is None:
        return []
    entries, version, seed = [], 1, None
    for number, line in enumerate(read_text(path, _MAX_BYTES).splitlines(), 1):
        text, _, reason = (part.strip() for part in line.translate(_TYPED).partition("#"))
        where = f"{path}, line {number}"
        if stated := re.fullmatch(r"format\s+(\d{1,9})", text, re.IGNORECASE):
            version, seed = int(stated[1]), None
            if not 1 <= version <= FORMAT:
                raise InputError(
                    f"{where}: this opspec reads up to format {FORMAT}; upgrade opspec"
                )
        elif version > 1 and (stated := re.fullmatch(r"seed\s+(-?\d{1,99})", text, re.IGNORECASE)):
            seed = int(stated[1])
        elif text:
            pattern, *rest = text.split(maxsplit=1)
            if not reason or (rest and version == 1):
                hint = ", or 'format 2' above it to say how a case fails" * bool(reason)
                raise InputError(
                    f"{where}: write one pattern and its reason, as in 'pad/*  # why'{hint}"
                )
            try:
                failure = _failure(*rest) if version > 1 else None
            except ValueError as error:
                raise InputError(f"{where}: {error}") from error
            entries.append(Entry(pattern, " ".join(reason.split()), where, failure, seed))
    return entries


def _failure(text: str = "") -> Failure:
    words, failure = shlex.split(" ".join(text.split())), Failure()
    if words and "=" not in words[0]:
        if (status := words.pop(0).lower()) not in BAD:
            raise ValueError(unknown_name("status", status, [bad.value for bad in BAD]))
        failure = Failure(Status(status))
    details: dict[str, Any] = {}
    for word in words:
        key, _, value = word.partition("=")
        if not value:
            raise ValueError(f"write a detail as KEY=VALUE, with no spaces around it; got {word!r}")
        if (key := key.lower()) not in _DETAILS:
            raise ValueError(unknown_name("detail", key, _DETAILS))
        if key in details:
            raise ValueError(f"{key} is given twice; write a line for each")
        details[key] = _value(key, value)
    return replace(failure, **details)


def _value(key: str, text: str) -> Any:
    if key == "within":
        if not re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", text):
            raise ValueError(f"within takes a number such as 0.01 or 1e-5; got {text!r}")
        return float(text)
    if key == "kind" and text not in _KINDS:
        raise ValueError(unknown_name("kind", text, _KINDS))
    return tuple(text.split(",")) if key == "tensors" else text
