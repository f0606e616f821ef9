"""Run a command in the test's process. Its workers are real, and share one fork server."""

import json
import os
from dataclasses import dataclass
from unittest import mock

from typer.testing import CliRunner

from opspec_conformance.cli import build_app
from support.commands import backend_file

APP = build_app()


@dataclass
class Ran:
    code: int
    text: str  # what was printed, or the error
    report: dict | None

    def cases(self, *statuses):
        """The labels of the cases that ended so."""
        found = self.report["results"]
        return sorted(r["case"].split("/")[-1] for r in found if r["status"] in statuses)


def invoke(*arguments, report=None):
    with mock.patch.dict(os.environ):
        words = [*arguments, *(("--json", report) if report else ())]
        result = CliRunner().invoke(APP, list(map(str, words)))
    if not isinstance(result.exception, (SystemExit, type(None))):
        return Ran(2, f"{type(result.exception).__name__}: {result.exception}", None)
    stored = json.loads(report.read_text()) if report and report.exists() else None
    return Ran(result.exit_code, result.output, stored)


def check(folder, body, *arguments, strata=("attrs",)):
    """`check` of a backend with this body, on few cases. Each call has a folder of its own."""
    place = folder / f"run{len(list(folder.glob('run*')))}"
    place.mkdir()
    filters = ["--op", "hswish", *(word for name in strata for word in ("--stratum", name))]
    command = "check", backend_file(place, body), *filters, "--jobs", 1, *arguments
    return invoke(*command, report=place / "report.json")


def hswish(*lines):
    """A method with these lines, which is right unless they return."""
    return "\n        ".join(["    def hswish(self, x):", *lines, "return right(x)"])
