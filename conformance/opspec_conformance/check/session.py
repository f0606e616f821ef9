"""One `opspec check` from start to finish."""

import contextlib
import functools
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
from opspec_conformance.cases.quick import MODEL_OPS, MOST_OPS
from opspec_conformance.cases.sketch import Sketch
from opspec_conformance.check.chains import without_bystanders
from opspec_conformance.check.debug import DebugWorker
from opspec_conformance.check.excuse import Excuses
from opspec_conformance.check.explain import Case, explain
from opspec_conformance.check.failed import Failed
from opspec_conformance.check.known import Entry
from opspec_conformance.check.losses import EARLIER
from opspec_conformance.check.order import in_order
from opspec_conformance.check.replay import Replay
from opspec_conformance.check.report import CheckReport, Options, Subject
from opspec_conformance.check.require import required
from opspec_conformance.check.runner import Passes, Runner
from opspec_conformance.check.script import save_reproducers
from opspec_conformance.check.stale import stale
from opspec_conformance.check.witnesses import with_own_cause
from opspec_conformance.check.worker import CaseWorker
from opspec_conformance.check.write_known import Checked
from opspec_conformance.engine.outcome import Outcome, Status
from opspec_conformance.workers.launch import tune_for_judging
from opspec_conformance.workers.target import Profile, Target
from opspec_conformance.workers.worker import Limits, Stopped

_BRIEF = (
    "the ops of transformers and U-Nets, and any marked *, got a brief sample; "
    "name them with --op for more"
)


@dataclass
class Session:
    selection: Selection
    limits: Limits = field(default_factory=Limits)
    jobs: int = 1
    budget: float = 0.0  # seconds, shared between the backends
    known: Sequence[Entry] = ()
    save: Path | None = None
    every_shape: bool = False
    require: bool = False
    debug: bool = False
    failed: Failed | None = None
    shapes: Sequence[str] = ()  # the files that `selection.traced` came from
    checked: list[Checked] = field(default_factory=list)  # filled by `run`
    to_be_listed: bool = field(default=False, kw_only=True)  # in a known-failures file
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
            require=self.require,
            failed=self.failed is not None,
            quick=self.selection.quick and not self.selection.cases,
            shapes=self.shapes,
        )

    def run(self, targets: Sequence[Target], optional: bool = False) -> CheckReport:
        """Check each backend. With `optional`, one that does not load is only noted."""
        options = replace(self.options, accept=targets[0].accept)
        report = CheckReport(self.selection.seed, [self.selection.shard], options=options)
        # Each worker has a core to itself, and idle threads would spin on the others.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        tune_for_judging()
        with contextlib.ExitStack() as stack:
            kind = DebugWorker if self.debug else CaseWorker
            workers = [stack.enter_context(kind(target, self.limits)) for target in targets]
            with contextlib.suppress(Stopped):
                loaded = self._load(workers, optional, report)
                passes: Passes | None = {} if len(loaded) > 1 else None
                for worker, profile in loaded:
                    if selection := self._selection(worker.target, profile, len(loaded) == 1):
                        budget = self.budget / len(loaded)
                        self._check(worker, profile, selection, report, budget, passes)
                    worker.close()
        report.interrupted = self.limits.stop.is_set()
        if self.failed:
            report.notes.append("only the cases that failed in the earlier report were run")
        report.notes += stale(self.known, report)
        return report

    def _load(
        self, workers: Sequence[CaseWorker], optional: bool, report: CheckReport
    ) -> list[tuple[CaseWorker, Profile]]:
        """Load every backend before any case runs, so that a bad name costs no time."""
        if self.debug:  # in this thread
            return [(worker, worker.start()) for worker in workers]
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

    def _selection(self, target: Target, profile: Profile, alone: bool) -> Selection | None:
        if self.failed is None:
            return self.selection
        cases = self.failed.of_backend(target.spec, profile.name, alone=alone)
        wanted = [case for case in cases if self.selection.allows(case.removesuffix(EARLIER))]
        return replace(self.selection, cases=wanted) if wanted else None

    def _plan(self, profile: Profile, selection: Selection, whole: bool = False) -> list[Sketch]:
        sampled = profile.compiles_shapes and not (self.every_shape or whole)
        selection = replace(selection, brief=_brief_ops(profile, selection))
        sketches = plan(selection, profile.dtypes, bool(profile.graph_modes), sampled=sampled)
        return [sketch for sketch in sketches if sketch.wanted is None or profile.has_vjp]

    def _check(
        self,
        first: CaseWorker,
        profile: Profile,
        selection: Selection,
        report: CheckReport,
        budget: float,
        passes: Passes | None,
    ) -> None:
        deadline = time.monotonic() + budget
        work = in_order(selection, functools.partial(self._plan, profile))
        sketches = list(itertools.chain(*work))
        work = [[sketch for sketch in batch if sketch.op in profile.ops] for batch in work]
        runnable = list(itertools.chain(*work))
        advance = self.start_task(profile.name, len(runnable))
        with contextlib.ExitStack() as stack:
            more = [
                stack.enter_context(CaseWorker(first.target, self.limits, first.fatal))
                for _ in range(min(self.jobs, len(work), 1 + len(runnable) // 50) - 1)
            ]
            runner = Runner([first, *more], advance, passes)
            runner.run(iter(work))
            ops = [op for op in selection.op_names if op in profile.ops]
            if budget and runnable:
                runner.run(further(selection, profile.dtypes, ops), deadline)
            runner.settle_stalls()

        subject = Subject(
            profile.name,
            profile.device,
            profile.accuracy,
            profile.borrowed,
            profile.graph_modes[:2],
            profile.environment,
            ops=profile.ops,
            dtypes=profile.dtypes,
        )
        subject.not_run = sum(sketch.id not in runner.outcomes for sketch in runnable)
        if self.failed:  # a case that cannot be run again is not mended
            asked = {case.removesuffix(EARLIER) for case in selection.cases}
            subject.not_run += len(asked - {sketch.id for sketch in sketches})
        elif profile.compiles_shapes and not (selection.cases or selection.quick):
            subject.left_out = len(self._plan(profile, selection, whole=True)) - len(sketches)
        report.backends.append(subject)
        report.notes += _hints(profile, selection)
        if _brief_ops(profile, selection) and _BRIEF not in report.notes:
            report.notes.append(_BRIEF)
        missing = Outcome(Status.UNSUPPORTED, "the backend has no such method")
        cases = [*runner.outcomes.values()]
        cases += [(sketch, missing) for sketch in sketches if sketch.op not in profile.ops]
        cases = without_bystanders(cases, selection.ops, self._listed(profile, selection))
        if self.require:
            cases = _required(cases, profile, selection)
        cases.sort(key=lambda case: case[0].id)

        excuses = Excuses(self.known, profile.name, selection.seed)
        if self.to_be_listed:
            cases = [(case[0], with_own_cause(*case, profile)) for case in cases]
        outcomes = {sketch.id: outcome for sketch, outcome in cases}
        whole = selection.is_whole and not subject.left_out
        self.checked.append(Checked(profile.name, outcomes, excuses.reasons, whole))
        subject.not_run += self.failed.unjudged(profile.name, outcomes) if self.failed else 0
        cases = self._excused(cases, excuses, first, profile, selection)
        subject.not_run += len(outcomes) - len(cases)
        if len(runner.stalls) == 1:
            ((sketch, outcome),) = runner.stalls
            subject.stalls = [sketch.id] * excuses.apply(sketch.id, outcome).is_bad
        report.notes += excuses.notes()
        for sketch, outcome in cases:
            report.add(
                subject, outcome.culprit or sketch.op, sketch.id, outcome, sketch.forward_only
            )
        explained = explain(first, profile, cases, self._replay(first.target, selection))
        errors = dict.fromkeys(worker.load_error for worker in runner.workers)
        report.notes += (f"{profile.name}: a later worker failed: {e}" for e in errors if e)
        report.groups += [one.group for one in explained]
        if self.save is not None:
            report.notes += save_reproducers(
                self.save, first.target, profile, explained, self._saved
            )

    def _listed(self, profile: Profile, selection: Selection) -> list[str]:
        narrowed = selection.strata or selection.cases or selection.shard[1] > 1
        entries = self.known if narrowed else ()
        return [op for op in profile.ops if any(e.may_match(profile.name, op) for e in entries)]

    def _excused(
        self,
        cases: Sequence[Case],
        excuses: Excuses,
        worker: CaseWorker,
        profile: Profile,
        selection: Selection,
    ) -> list[Case]:
        """Without the failures that could not be tried again, as the run was interrupted."""

        @functools.cache
        def planned(op: str, seed: int) -> dict[str, Sketch]:
            sketches = self._plan(profile, replace(selection, ops=[op], seed=seed))
            return {sketch.id: sketch for sketch in sketches}

        def again(sketch: Sketch, seed: int | None) -> Outcome | None:
            there = sketch if seed is None else planned(sketch.op, seed).get(sketch.id)
            return None if there is None else worker.run(there, thorough=True)

        found = []
        for sketch, outcome in cases:
            with contextlib.suppress(Stopped):
                outcome = excuses.apply(sketch.id, outcome, functools.partial(again, sketch))
                found.append((sketch, outcome))
        return found

    def _replay(self, target: Target, selection: Selection) -> Replay:
        arguments = [target.spec, *target.flags, *self.limits.flags, *["--require"] * self.require]
        arguments += [word for path in self.shapes for word in ("--shapes", path)]
        sampling = ["--every-shape"] * self.every_shape + ["--quick"] * selection.quick
        return Replay(arguments, selection, sampling)


def _required(cases: Sequence[Case], profile: Profile, selection: Selection) -> list[Case]:
    """With the cases of each dtype that the user asked for and the backend lacks."""
    lacking = [dtype for dtype in selection.dtypes if dtype not in profile.dtypes]
    undeclared = Outcome(Status.UNSUPPORTED, "the backend does not declare this dtype")
    cases = [*cases, *((sketch, undeclared) for sketch in plan(selection, lacking, graphs=False))]
    return [
        (sketch, required(outcome, profile.has_gradients and "grad" in (sketch.tensors() or {})))
        for sketch, outcome in cases
        if sketch.wanted is None or profile.has_vjp
    ]


def _brief_ops(profile: Profile, selection: Selection) -> set[str]:
    ops = set(selection.op_names) & set(profile.ops)
    is_brief = selection.quick and not selection.cases and len(ops) > MOST_OPS
    return ops & {*MODEL_OPS, *profile.borrowed} if is_brief else set()


def _hints(profile: Profile, selection: Selection) -> Iterator[str]:
    """Why less ran than the backend's author may think."""
    for name, meant in profile.lookalikes.items():
        why = f"did you mean {meant}?" if meant else "`opspec show` lists the ops"
        yield f"{profile.name}: the method {name} is never called; {why}"
    for op in profile.ops:
        if op not in FAMILIES and not (selection.ops or selection.cases):
            yield f"{profile.name}: {op} was not checked, as no package declares its cases"
    if absent := [dtype for dtype in selection.dtypes if dtype not in profile.dtypes]:
        yield f"{profile.name}: its dtypes do not include {' or '.join(absent)}"
