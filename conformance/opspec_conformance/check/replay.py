"""The command that runs a failure again. `--failed` reads a run's options back from it."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from opspec_conformance.cases.plan import Selection
from opspec_conformance.check.losses import EARLIER


@dataclass(frozen=True)
class Replay:
    arguments: Sequence[str]  # the backend, and the options that decide a case's result
    selection: Selection
    sampling: Sequence[str] = ()  # the options that choose among the selected cases

    def of(self, case: str, victim: str | None = None) -> str:
        words = ["opspec", "check", *self.arguments, "--case", case]
        words += ["--case", victim] if victim else []
        words += self._filters() if case.endswith(EARLIER) else []
        words += ["--seed", str(self.selection.seed)] if self.selection.seed else []
        return shlex.join(words)

    def _filters(self) -> list[str]:
        """These decide which cases came earlier."""
        selection, (index, count) = self.selection, self.selection.shard
        named = selection.cases and not any(case.endswith(EARLIER) for case in selection.cases)
        filters = {
            "--op": selection.op_names if named else selection.ops,
            "--dtype": selection.dtypes,
            "--stratum": selection.strata,
            "--shard": [f"{index}/{count}"] * (count > 1),
        }
        pairs = ((flag, name) for flag, names in filters.items() for name in names)
        return [*(word for pair in pairs for word in pair), *self.sampling]
