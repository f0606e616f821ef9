"""`--failed`: what failed in a report, and the commands that ran it."""

import shlex
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from opspec.files import InputError
from opspec_conformance.check.losses import EARLIER
from opspec_conformance.check.report import CheckReport
from opspec_conformance.engine.outcome import BAD, Outcome, Status

_COMMAND = "opspec check "


@dataclass(frozen=True)
class Failed:
    report: CheckReport
    cases: dict[str, list[str]]  # by backend, in the order to run them
    commands: list[list[str]]  # the arguments of each group's replay

    @staticmethod
    def of(report: CheckReport) -> "Failed":
        cases: dict[str, list[str]] = defaultdict(list)
        commands = []
        for result in report.results:
            if result.status in BAD:
                cases[result.backend] += filter(None, (result.case, result.victim))
        for group in report.groups:
            if group.status in BAD and group.replay.startswith(_COMMAND):
                try:
                    commands.append(words := shlex.split(group.replay.removeprefix(_COMMAND)))
                except ValueError as error:
                    raise InputError(f"a replay in the report is no command: {error}") from error
                asked = (case for flag, case in pairwise(words) if flag == "--case")
                cases[group.backend] += (case for case in asked if case.endswith(EARLIER))
        return Failed(report, dict(cases), commands)

    @property
    def needs_one_process(self) -> bool:
        return any(result.victim for result in self.report.results if result.status in BAD)

    def unjudged(self, backend: str, outcomes: Mapping[str, Outcome]) -> int:
        """How many failed cases were now declined, or lack the gradients that they had."""
        bad = [result for result in self.report.results if result.status in BAD]
        own = [result for result in bad if result.backend == backend] or bad
        had_gradients = {result.case.removesuffix(EARLIER): result.gradients for result in own}
        return sum(
            outcome.status is Status.UNSUPPORTED
            or (had_gradients[case] and bool(outcome.findings) and not outcome.gradients)
            for case, outcome in outcomes.items()
            if case in had_gradients and not outcome.is_bad
        )

    def of_backend(self, *names: str, alone: bool) -> list[str]:
        """A backend that runs `alone` stands in for the report's, whatever its name."""
        for name in names:
            if name in self.cases:
                return self.cases[name]
        if alone and not any(subject.name in names for subject in self.report.backends):
            return [case for cases in self.cases.values() for case in cases]
        return []
