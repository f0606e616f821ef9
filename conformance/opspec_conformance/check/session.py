"""One `opspec check` from start to finish."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from opspec import BackendError
from opspec_conformance.cases.families import FAMILIES
from opspec_conformance.cases.plan import Selection, further, plan
from opspec_conformance.check.explain import explain
from opspec_conformance.check.known import Entry, find, stale
from opspec_conformance.check.report import CheckReport, Options, Subject
from opspec_conformance.check.runner import Passes, Runner, batches
from opspec_conformance.check.script import save_reproducers
from opspec_conformance.check.worker import CaseWorker
from opspec_conformance.engine.outcome import Outcome, Status
from opspec_conformance.workers.target import Profile, Target
from opspec_conformance.workers.worker import Limits, Stopped


@dataclass
class Session:
    selection: Selection
    limits: Limits = field(default_factory=Limits)
    jobs: int = 1
    budget: float = 0.0  # seconds, shared between the backends
    known: Sequence[Entry] = ()
    save: Path | None = None
    every_shape: bool = False
    # Given a backend's name and its number of cases, returns what to call after each case.
    start_task: Callable[[str, int], Callable[[], None]] = lambda name, total: lambda: None
    _saved: set[str] = field(default_factory=set, init=False)

    @property
    def options(self) -> Options:
        return Options(
            ops=self.selection.ops,
            dtypes=self.selection.dtypes,
            strata=self.selection.strata,
            cases=self.selection.cases,
            every_shape=self.every_shape,
            budget=self.budget,
            known=[entry.pattern for entry in self.known],
        )

    def run(self, targets: Sequence[Target], optional: bool = False) -> CheckReport:
        """Check each backend. With `optional`, one that does not load is only noted."""
        report = CheckReport(self.selection.seed, [self.selection.shard], options=self.options)
        # Each worker has a core to itself, and idle threads would spin on the others.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        with contextlib.ExitStack() as stack:
            workers = [stack.enter_context(CaseWorker(target, self.limits)) for target in targets]
            with contextlib.suppress(Stopped):
                loaded = self._load(workers, optional, report)
                passes: Passes | None = {} if len(loaded) > 1 else None
                for worker, profile in loaded:
                    self._check(worker, profile, report, self.budget / len(loaded), passes)
                    worker.close()
        report.interrupted = self.limits.stop.is_set()
        if self.selection.shard[1] == 1:  # a shard sees too few cases to call an entry stale
            report.notes += stale(self.known, report.results)
        return report

    def _load(
        self, workers: Sequence[CaseWorker], optional: bool, report: CheckReport
    ) -> list[tuple[CaseWorker, Profile]]:
        """Load every backend before any case runs, so that a bad name costs no time."""
        with ThreadPoolExecutor(self.jobs) as pool:
            futures = [pool.submit(worker.start) for worker in workers]
        loaded: list[tuple[CaseWorker, Profile]] = []
        for worker, future in zip(workers, futures, strict=True):
            try:
                profile = future.result()
            except BackendError as error:
                if not optional:
                    raise
                report.notes.append(f"not checked: {error}")
                continue
            if any(profile.name == other.name for _, other in loaded):
                profile = replace(profile, name=worker.target.spec)
            loaded.append((worker, profile))
        return loaded

    def _check(
        self,
        first: CaseWorker,
        profile: Profile,
        report: CheckReport,
        budget: float,
        passes: Passes | None,
    ) -> None:
        deadline = time.monotonic() + budget
        scope = self.selection, profile.dtypes, bool(profile.graph_modes)
        sketches = whole = plan(*scope)
        if profile.compiles_shapes and not self.every_shape:
            sketches = plan(*scope, sampled=True)
        runnable = [sketch for sketch in sketches if sketch.op in profile.ops]
        advance = self.start_task(profile.name, len(runnable))
        with contextlib.ExitStack() as stack:
            count = min(self.jobs, 1 + len(runnable) // 50)
            more = [
                stack.enter_context(CaseWorker(first.target, self.limits)) for _ in range(count - 1)
            ]
            runner = Runner([first, *more], advance, passes)
            runner.run(batches(runnable))
            ops = [op for op in self.selection.op_names if op in profile.ops]
            if budget and runnable:
                runner.run(further(self.selection, profile.dtypes, ops), deadline)

        subject = Subject(
            profile.name,
            profile.device,
            profile.accuracy,
            profile.borrowed,
            profile.graph_modes[:2],
        )
        subject.environment = profile.environment
        subject.not_run = sum(sketch.id not in runner.outcomes for sketch in runnable)
        subject.left_out = len(whole) - len(sketches)
        report.backends.append(subject)
        report.notes += _hints(profile, self.selection)
        missing = Outcome(Status.UNSUPPORTED, "the backend has no such method")
        absent = ((sketch, missing) for sketch in sketches if sketch.op not in profile.ops)
        cases = []
        for sketch, outcome in sorted(
            itertools.chain(runner.outcomes.values(), absent), key=lambda case: case[0].id
        ):
            if outcome.is_bad and (entry := find(self.known, profile.name, sketch.id)):
                outcome = replace(outcome, status=Status.KNOWN, message=entry.reason)
            report.add(subject, sketch.op, sketch.id, outcome)
            cases.append((sketch, outcome))
        explained = explain(first, profile, cases)
        report.groups += [one.group for one in explained]
        if self.save is not None:
            report.notes += save_reproducers(
                self.save, first.target, profile, explained, self._saved
            )


def _hints(profile: Profile, selection: Selection) -> Iterator[str]:
    """Why less ran than the backend's author may think."""
    for name, meant in profile.misspelt.items():
        yield f"{profile.name}: the method {name} is never called; did you mean {meant}?"
    for op in profile.ops:
        if op not in FAMILIES and not (selection.ops or selection.cases):
            yield f"{profile.name}: {op} was not checked, as no package declares its cases"
    if absent := [dtype for dtype in selection.dtypes if dtype not in profile.dtypes]:
        yield f"{profile.name}: its dtypes do not include {' or '.join(absent)}"
