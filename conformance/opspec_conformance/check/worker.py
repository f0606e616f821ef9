"""A worker that runs cases. Whatever the backend does, `run` returns an outcome."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from opspec import BackendError
from opspec.declaring.homes import import_homes
from opspec.spec.call import Call
from opspec_conformance.cases.sketch import Sketch
from opspec_conformance.check.jobs import run_case
from opspec_conformance.engine.outcome import Outcome, Status
from opspec_conformance.workers.target import Profile, Target
from opspec_conformance.workers.worker import Limits, Lost, Stopped, Worker

# Frameworks cache a kernel for each shape, so a worker is replaced before that adds up.
_RETIRE_BYTES = 1500 << 20
_LIBRARY_BYTES = 256 << 20


class CaseWorker(Worker):
    is_isolated = True  # whether `close` gives a fresh process

    def __init__(self, target: Target, limits: Limits, fatal: set[str] | None = None) -> None:
        super().__init__(target, limits)
        # The symptoms of exceptions that leave a process unusable, as a CUDA fault does.
        self.fatal = set() if fatal is None else fatal
        self.history: list[Sketch] = []  # what the current process has run
        self.load_error: str | None = None
        self._ops: set[str] = set()
        self._held = self._needed = 0  # in bytes: now, and what a replacement would take again

    def start(self) -> Profile:
        fresh, profile = not self.is_running, super().start()
        if fresh:
            import_homes(profile.homes)
            self.history, self._ops = [], set()
            self._held = self._needed = self.held_bytes()
        return profile

    def resume(self) -> Profile:
        """As `start`, in the midst of a run whose results must not be lost: it raises `Stopped`."""
        if self.load_error is None:
            try:
                return self.start()
            except BackendError as error:
                self.load_error = str(error)
        raise Stopped

    def run(
        self,
        case: Sketch | Call,
        thorough: bool = False,
        passes: Sequence[Outcome] | None = None,
        keeping: bool = False,
        tensors: bool = False,
    ) -> Outcome:
        """`thorough` seeks the cause by this case alone, and `tensors` brings a failure's back.

        `keeping` keeps a process that may be unusable.
        """
        if self._held > max(_RETIRE_BYTES, 1.5 * self._needed):
            self.close()
        profile = self.resume()
        if isinstance(case, Sketch):
            self.history.append(case)
        try:
            outcome = self.call(partial(run_case, case, thorough, passes, tensors))
        except Lost as lost:
            return lost.outcome
        if isinstance(case, Sketch):
            self._weigh(case.op, profile.device)
        if outcome.is_bad:
            outcome = replace(outcome, output=self.output())
        if outcome.status is Status.ERROR and outcome.symptom in self.fatal and not keeping:
            self.close()
        return outcome

    def _weigh(self, op: str, device: str) -> None:
        """Libraries load with an op's first case, or on an accelerator with any, in one leap."""
        before, self._held = self._held, self.held_bytes()
        grown = self._held - before
        if op not in self._ops or (device != "cpu" and grown > _LIBRARY_BYTES):
            self._needed = min(self._needed + max(grown, 0), self._held)
        self._ops.add(op)


def learn_declared_ops(targets: Sequence[Target], limits: Limits) -> None:
    """Only a worker imports a backend, so only it can tell which ops that code declares."""
    for target in targets:
        if ":" in target.spec:
            with CaseWorker(target, limits) as worker:
                worker.start()
