"""Spread one backend's cases over workers, and pin each failure on the case that caused it."""

import contextlib
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from opspec_conformance.cases.sketch import Sketch
from opspec_conformance.causes.cause import DAMAGED, NOT_REPEATED
from opspec_conformance.check.losses import BROKEN, EARLIER, LOST, find_culprit
from opspec_conformance.check.worker import CaseWorker
from opspec_conformance.engine.outcome import Outcome, Status
from opspec_conformance.reporting.text import counted
from opspec_conformance.workers.worker import Stopped

# Once an op has cost this long in fresh workers, a stratum that keeps needing them is left.
_PATIENCE_SECONDS = 90
_PATIENCE_LOSSES = 3
# After this many failures with no culprit, the backend fails by chance and searching is futile.
_FUTILE_SEARCHES = 2
_PROVOKING_ROUNDS = 3
_PROVOKING_SECONDS = 30
_CONFIRMED_ERRORS = 6  # of one op, in processes that still seem sound

# By case id, the distinct passes of a run's backends so far. They spare the next the reference.
Passes = dict[str, list[Outcome]]


class Runner:
    """Collects an outcome for each case, by id. A case that was not run has none."""

    def __init__(
        self, workers: Sequence[CaseWorker], advance: Callable[[], None], passes: Passes | None
    ) -> None:
        self.workers, self.advance, self.passes = workers, advance, passes
        self.outcomes: dict[str, tuple[Sketch, Outcome]] = {}
        self.stalls: list[tuple[Sketch, Outcome]] = []  # timeouts that did not repeat
        self._lock = threading.Lock()
        self._lost_seconds: dict[str, float] = defaultdict(float)
        self._losses: Counter[tuple[str, str]] = Counter()
        self._futile: Counter[Status] = Counter()
        self._errors: dict[str, Counter[str]] = defaultdict(Counter)  # symptoms, by op
        # By op, the quickest case that raised nothing. If it raises later, the process is damaged.
        self._probes: dict[str, tuple[float, Sketch]] = {}
        self._unprobed: list[Sketch] = []
        self._losing: set[str] = set()  # ops with a case that loses even a fresh worker

    def run(self, work: Iterator[list[Sketch]], deadline: float = float("inf")) -> None:
        if len(self.workers) == 1:  # in this thread, where a debugger can read the terminal
            self._drive(self.workers[0], work, deadline)
        else:
            with ThreadPoolExecutor(len(self.workers)) as pool:
                list(pool.map(lambda worker: self._drive(worker, work, deadline), self.workers))

    def settle_stalls(self) -> None:
        """One may be a busy machine, but two are a backend that hangs."""
        if len(self.stalls) == 1:
            with contextlib.suppress(Stopped):
                self._provoke(self.workers[0], self.stalls[0][0].op)
        if len(self.stalls) > 1:
            self.outcomes |= {sketch.id: (sketch, outcome) for sketch, outcome in self.stalls}

    def _drive(self, worker: CaseWorker, work: Iterator[list[Sketch]], deadline: float) -> None:
        try:
            worker.resume()  # one that cannot load leaves its share to the others
            while time.monotonic() < deadline and not worker.limits.stop.is_set():
                with self._lock:
                    batch = next(work, None)
                if batch is None:
                    break
                for sketch in batch:
                    if time.monotonic() < deadline and not self._given_up(sketch):
                        self._run_case(worker, sketch)
                    self.advance()
            self._revisit(worker)
        except Stopped:
            return
        except BaseException:
            worker.limits.stop.set()
            raise

    def _provoke(self, worker: CaseWorker, op: str) -> None:
        """Give a rare hang more chances to show itself again."""
        sound = [s for s, outcome in self.outcomes.values() if s.op == op and not outcome.is_bad]
        deadline = time.monotonic() + _PROVOKING_SECONDS
        for sketch in sound * _PROVOKING_ROUNDS:
            if time.monotonic() > deadline:
                return
            if (outcome := worker.run(sketch)).status in LOST:
                self._unrepeated(sketch, outcome, len(worker.history) - 1)
                return

    def _given_up(self, sketch: Sketch) -> bool:
        repeats = self._losses[sketch.op, sketch.stratum] >= _PATIENCE_LOSSES
        return self._lost_seconds[sketch.op] > _PATIENCE_SECONDS * (1 if repeats else 10)

    def _run_case(self, worker: CaseWorker, sketch: Sketch) -> None:
        started = time.monotonic()
        passes = None if self.passes is None else self.passes.setdefault(sketch.id, [])
        outcome = worker.run(sketch, passes=passes)
        if passes is not None and outcome.digest and outcome not in passes:
            passes.append(outcome)
        self._record(sketch, outcome)
        if outcome.status not in BROKEN:
            self._offer_probe(sketch, outcome, time.monotonic() - started)
        elif worker.is_isolated and self._investigate(worker, sketch, outcome):
            self._losses[sketch.op, sketch.stratum] += 1
            self._lost_seconds[sketch.op] += time.monotonic() - started

    def _record(self, sketch: Sketch, outcome: Outcome) -> None:
        earlier = self.outcomes.get(sketch.id)
        if earlier is None or earlier[1].victim is None:
            self.outcomes[sketch.id] = sketch, outcome

    def _offer_probe(self, sketch: Sketch, outcome: Outcome, seconds: float) -> None:
        quickest = self._probes.get(sketch.op, (float("inf"),))[0]
        # An empty tensor may never reach the device.
        if seconds < quickest and any(finding.size for finding in outcome.findings):
            self._probes[sketch.op] = seconds, sketch

    def _investigate(self, worker: CaseWorker, sketch: Sketch, outcome: Outcome) -> bool:
        """Tell the case's own fault from that of earlier ones. True if a process was ruined."""
        earlier = worker.history[:-1]
        ruined = True
        if outcome.status is Status.ERROR:
            due = self._is_due(sketch, outcome)
            ruined = self._is_ruined(worker, sketch, outcome)
            if not earlier or not (due or ruined):
                return ruined
        elif not earlier and (outcome.status is Status.CRASH or sketch.op in self._losing):
            return True
        worker.close()
        alone = worker.run(sketch)
        self._record(sketch, alone)
        if alone.status in LOST:
            self._losing.add(sketch.op)
            return True
        # Messages may differ by an address, so another one counts only in a ruined process.
        if _alike(alone, outcome) or (alone.status is outcome.status and not ruined):
            return self._is_ruined(worker, sketch, alone)
        self._offer_probe(sketch, alone, _PATIENCE_SECONDS)
        self._blame(worker, earlier, sketch, outcome)
        return True

    def _is_due(self, sketch: Sketch, outcome: Outcome) -> bool:
        """A backend may raise on thousands of cases, and a fresh worker takes seconds to load."""
        seen = self._errors[sketch.op]
        seen[outcome.symptom] += 1
        count = seen[outcome.symptom]
        if sketch.op in self._probes:
            return count == 1 and len(seen) <= _CONFIRMED_ERRORS
        return seen.total() in ((1, 2) if self._probes else (1, 2, 8, 64, 512))

    def _is_ruined(self, worker: CaseWorker, sketch: Sketch, outcome: Outcome) -> bool:
        """After an exception: whether a case that raised nothing before now raises too."""
        if not worker.is_running:
            return True
        probes = (
            [self._probes[sketch.op]] if sketch.op in self._probes else [*self._probes.values()]
        )
        if not probes:
            self._unprobed.append(sketch)
            return False
        probe, earlier = min(probes, key=lambda timed: timed[0])[1], list(worker.history)
        answer = worker.run(probe)
        if answer.status not in BROKEN:
            return False
        if answer.status in LOST:
            self._blame(worker, earlier, probe, answer)
        worker.fatal.add(outcome.symptom)
        worker.close()
        return True

    def _revisit(self, worker: CaseWorker) -> None:
        """Run again what raised before there was a probe."""
        with self._lock:
            doubtful, self._unprobed = (
                (self._unprobed, []) if self._probes else ([], self._unprobed)
            )
        for sketch in {sketch.id: sketch for sketch in doubtful}.values():
            if worker.fatal and not self._given_up(sketch):
                self._run_case(worker, sketch)

    def _blame(
        self, worker: CaseWorker, earlier: Sequence[Sketch], victim: Sketch, outcome: Outcome
    ) -> None:
        culprit = None
        if earlier and self._futile[outcome.status] < _FUTILE_SEARCHES:
            culprit = find_culprit(earlier, victim, outcome, partial(self._ends_so, worker))
            worker.close()
        if culprit is None:
            self._futile[outcome.status] += 1
            self._unrepeated(victim, outcome, len(earlier))
            return
        if outcome.status is Status.ERROR:
            worker.fatal.add(outcome.symptom)
        own = self.outcomes[culprit.id][1]
        if own.status not in BROKEN:
            why = f"this case damages the process: {victim.id} then ended so"
            message = "\n".join(filter(None, (why, outcome.message, own.message)))
            blamed = replace(outcome, message=message, cause=DAMAGED, victim=victim.id)
            self.outcomes[culprit.id] = culprit, blamed

    def _ends_so(
        self, worker: CaseWorker, cases: Sequence[Sketch], like: Outcome, deadline: float
    ) -> bool:
        worker.close()
        for count, case in enumerate(cases):
            if time.monotonic() > deadline:
                break
            outcome = worker.run(case, keeping=True)
            if count == len(cases) - 1 and _alike(outcome, like):
                return True
            if outcome.status in LOST:
                self._unrepeated(case, outcome, count)
                break
        return False

    def _unrepeated(self, sketch: Sketch, outcome: Outcome, earlier: int) -> None:
        why = f"it came after {counted(earlier, 'other case')} in its process"
        case = (
            replace(sketch, label=sketch.label + EARLIER),
            replace(outcome, message=f"{why}\n{outcome.message}", cause=NOT_REPEATED),
        )
        if outcome.status is Status.TIMEOUT:
            self.stalls.append(case)
        else:
            self._record(*case)


def _alike(one: Outcome, other: Outcome) -> bool:
    """Damage may kill by another signal each time, but it raises the same exception."""
    return one.status is other.status and (one.status in LOST or one.symptom == other.symptom)
