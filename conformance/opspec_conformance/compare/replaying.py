"""Run a user's calls on a backend, in a worker of its own."""

from functools import partial

from opspec_conformance.engine.assess import Assessor
from opspec_conformance.engine.outcome import Outcome, Status
from opspec_conformance.workers.host import Host
from opspec_conformance.workers.worker import Lost, Worker

# Of a call whose op has lost a worker. A model repeats its ops, and each hang takes minutes.
NOT_RUN = Outcome(Status.UNSUPPORTED)


class Replayer:
    def __init__(self, worker: Worker) -> None:
        profile = worker.start()
        self.name, self.accuracy = profile.name, profile.accuracy
        self._worker, self._lost_ops = worker, set[str]()

    def attempt(self, assessor: Assessor, diagnose: bool) -> Outcome:
        if assessor.call.op.name in self._lost_ops:
            return NOT_RUN
        try:
            return self._worker.call(partial(_attempt, assessor, diagnose))
        except Lost as lost:
            self._lost_ops.add(assessor.call.op.name)
            return lost.outcome


def _attempt(assessor: Assessor, diagnose: bool, host: Host) -> Outcome:
    return assessor.attempt(host.backend, diagnose)
