"""`--debug`: the backend runs in this process, so that `print` and `breakpoint()` work."""

import bdb
import contextlib
import faulthandler
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from opspec import BackendError
from opspec_conformance.check.worker import CaseWorker
from opspec_conformance.engine.outcome import Outcome
from opspec_conformance.engine.signals import interrupt, on_signals
from opspec_conformance.workers.host import Host
from opspec_conformance.workers.target import Profile
from opspec_conformance.workers.worker import Stopped

T = TypeVar("T")


class DebugWorker(CaseWorker):
    """No limit applies, and nothing is run twice to confirm or shrink it."""

    is_isolated = False
    _host: Host | None = None

    def start(self) -> Profile:
        return self._loaded().profile

    def call(self, job: Callable[[Host], T], on_progress: Callable[[Any], None] | None = None) -> T:
        with self._interruptible():
            result = job(self._loaded())
        if isinstance(result, Outcome) and result.raised == bdb.BdbQuit.__name__:
            self.limits.stop.set()
            raise Stopped
        if isinstance(result, Outcome) and result.stack:
            print(f"Traceback:\n{result.stack}{result.message}\n", file=sys.stderr)
        return result

    def _loaded(self) -> Host:
        if self._host is None:
            faulthandler.enable(2)
            try:
                with self._interruptible():
                    self._host = Host.load(self.target, lambda _: None)
            except BackendError as error:
                if error.__cause__:
                    traceback.print_exception(error.__cause__)
                raise
        return self._host

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        """Ctrl-C shows where the backend hangs."""
        if self.limits.stop.is_set():
            raise Stopped
        try:
            with on_signals(interrupt):
                yield
        except KeyboardInterrupt:
            traceback.print_exc()
            self.limits.stop.set()
            raise Stopped from None
