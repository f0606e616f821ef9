"""Spread one backend's cases over workers, and pin each lost worker on the case that lost it."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from opspec_conformance.cases.sketch import Sketch
from opspec_conformance.causes.cause import Cause
from opspec_conformance.check.worker import CaseWorker
from opspec_conformance.engine.outcome import Outcome, Status
from opspec_conformance.workers.worker import Stopped

_LOST = (Status.CRASH, Status.TIMEOUT)
# Once an op has cost this long in lost workers, a stratum that keeps losing them is left.
_PATIENCE_SECONDS = 90
_PATIENCE_LOSSES = 3
_BISECTION_SECONDS = 60

# By case id, the distinct passes of a run's backends so far. They spare the next the reference.
Passes = dict[str, list[Outcome]]


def batches(sketches: Iterable[Sketch]) -> Iterator[list[Sketch]]:
    """Cases of one shape stay together, as they reuse a framework's compiled kernels."""
    by_shape = defaultdict(list)
    for sketch in sketches:
        by_shape[sketch.shape_key].append(sketch)
    return iter(by_shape.values())


class Runner:
    """Collects an outcome for each case, by id. A case that was not run has none."""

    def __init__(
        self, workers: Sequence[CaseWorker], advance: Callable[[], None], passes: Passes | None
    ) -> None:
        self.workers, self.advance, self.passes = workers, advance, passes
        self.outcomes: dict[str, tuple[Sketch, Outcome]] = {}
        self._lock = threading.Lock()
        self._lost_seconds: dict[str, float] = {}
        self._losses: Counter[tuple[str, str]] = Counter()

    def run(self, work: Iterator[list[Sketch]], deadline: float = float("inf")) -> None:
        with ThreadPoolExecutor(len(self.workers)) as pool:
            futures = [pool.submit(self._drive, worker, work, deadline) for worker in self.workers]
            for future in futures:
                future.result()

    def _drive(self, worker: CaseWorker, work: Iterator[list[Sketch]], deadline: float) -> None:
        try:
            while time.monotonic() < deadline and not worker.limits.stop.is_set():
                with self._lock:
                    batch = next(work, None)
                if batch is None:
                    return
                for sketch in batch:
                    if time.monotonic() < deadline and not self._given_up(sketch):
                        self._run_case(worker, sketch)
                    self.advance()
        except Stopped:
            return
        except BaseException:
            worker.limits.stop.set()
            raise

    def _given_up(self, sketch: Sketch) -> bool:
        lost = self._lost_seconds.get(sketch.op, 0.0)
        repeats = self._losses[sketch.op, sketch.stratum] >= _PATIENCE_LOSSES
        return lost > (_PATIENCE_SECONDS if repeats else 10 * _PATIENCE_SECONDS)

    def _run_case(self, worker: CaseWorker, sketch: Sketch) -> None:
        started = time.monotonic()
        passes = None if self.passes is None else self.passes.setdefault(sketch.id, [])
        outcome = worker.run(sketch, passes=passes)
        if passes is not None and outcome.digest and outcome not in passes:
            passes.append(outcome)
        if outcome.status in _LOST:
            history = worker.history
            if len(history) > 1:
                first, outcome = outcome, worker.run(sketch)
                if outcome.status not in _LOST:
                    self._blame(worker, history, first)
            self._losses[sketch.op, sketch.stratum] += 1
            lost = self._lost_seconds.get(sketch.op, 0.0)
            self._lost_seconds[sketch.op] = lost + time.monotonic() - started
        self.outcomes[sketch.id] = sketch, outcome

    def _blame(self, worker: CaseWorker, history: list[Sketch], outcome: Outcome) -> None:
        """The last case passes alone, so look for the earlier one that damaged the process."""
        *suspects, victim = history
        deadline = time.monotonic() + _BISECTION_SECONDS

        def loses_worker(earlier: Sequence[Sketch]) -> bool:
            worker.close()
            return any(
                time.monotonic() < deadline and worker.run(case).status in _LOST
                for case in (*earlier, victim)
            )

        while len(suspects) > 1:
            middle = len(suspects) // 2
            half = next(filter(loses_worker, (suspects[middle:], suspects[:middle])), None)
            if half is None:
                break
            suspects = half
        confirmed = len(suspects) == 1 and loses_worker(suspects)
        worker.close()
        if confirmed:
            blamed, why = suspects[0], f"this case damages the process: {victim.id} then ended so"
        elif outcome.status is Status.TIMEOUT:
            return  # slow once and never again: a busy machine, not a fault
        else:
            blamed = replace(victim, label=f"{victim.label}+earlier-cases")
            why = (
                f"it passes alone, so one of the {len(history) - 1} cases before it did the damage"
            )
        cause = Cause("process-damaged", "a case damages the process, and a later one dies of it")
        self.outcomes[blamed.id] = (
            blamed,
            replace(outcome, message=f"{why}\n{outcome.message}", cause=cause),
        )
