"""The known-failures file: one `PATTERN  # reason` a line."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from opspec.files import InputError
from opspec_conformance.check.report import Result
from opspec_conformance.engine.outcome import BAD, Status
from opspec_conformance.formats.documents import read_text

FORMAT = 1
_MAX_BYTES = 1 << 20
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a"))


@dataclass(frozen=True)
class Entry:
    pattern: str
    reason: str
    where: str

    def matches(self, backend: str, case: str) -> bool:
        return fnmatchcase(case, self.pattern) or fnmatchcase(f"{backend}:{case}", self.pattern)


def read_known(path: Path | None) -> list[Entry]:
    if path is None:
        return []
    entries = []
    for number, line in enumerate(read_text(path, _MAX_BYTES).splitlines(), 1):
        pattern, _, reason = (part.strip() for part in line.translate(_INVISIBLE).partition("#"))
        where = f"{path}, line {number}"
        if version := re.fullmatch(r"format\s+(\d+)", pattern, re.IGNORECASE):
            if int(version[1]) != FORMAT:
                raise InputError(f"{where}: this opspec reads format {FORMAT}; upgrade opspec")
        elif pattern and (not reason or len(pattern.split()) > 1):
            raise InputError(f"{where}: write one pattern and its reason, as in 'pad/*  # why'")
        elif pattern:
            entries.append(Entry(pattern, " ".join(reason.split()), where))
    return entries


def find(entries: Sequence[Entry], backend: str, case: str) -> Entry | None:
    return next((entry for entry in entries if entry.matches(backend, case)), None)


def stale(entries: Sequence[Entry], results: Sequence[Result]) -> list[str]:
    """A line for each entry that excuses nothing."""
    lines = []
    for entry in entries:
        statuses = {r.status for r in results if entry.matches(r.backend, r.case)}
        if not statuses & {Status.KNOWN, *BAD}:
            what = "now passes" if Status.PASS in statuses else "matches nothing that ran"
            lines.append(f"known failure {entry.pattern} {what} ({entry.where})")
    return lines
