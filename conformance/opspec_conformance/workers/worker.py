"""A worker process as its parent sees it. Whatever the backend does, a call returns or raises."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from typing import Any, Self, TypeVar

import psutil

from opspec import BackendError
from opspec_conformance.engine.outcome import Outcome, Status
from opspec_conformance.engine.turns import Turn
from opspec_conformance.workers import reaper
from opspec_conformance.workers.host import Host, Reply
from opspec_conformance.workers.launch import launch
from opspec_conformance.workers.log import Log
from opspec_conformance.workers.target import Profile, Target

T = TypeVar("T")

_OWN_SECONDS = 300  # for what is not the backend's work
_POLL_SECONDS = 0.05
# The exit codes for SIGHUP, for SIGTERM, and for a worker whose fork server is gone.
_SIGNALLED = (-1, -signal.SIGTERM, 255)
_SIGNAL_SECONDS = 1


class Stopped(Exception):
    """The run was interrupted."""


class Lost(BackendError):
    """The worker crashed, hung or outgrew its limit. The next call starts another."""

    def __init__(self, spec: str, outcome: Outcome) -> None:
        super().__init__(f"backend {spec!r}: {outcome.message}")
        self.outcome = outcome


@dataclass(frozen=True)
class Limits:
    """The seconds are those without a sign of progress. Any limit may be `math.inf`."""

    seconds: float = 60.0
    gigabytes: float = 4.0
    load_seconds: float = 300.0
    stop: threading.Event = field(default_factory=threading.Event)

    @staticmethod
    def of(timeout: float | None, gigabytes: float, usual_seconds: float = 60.0) -> "Limits":
        """A timeout that the user gave covers loading too."""
        if timeout is None:
            return Limits(usual_seconds, gigabytes)
        return Limits(timeout, gigabytes, timeout)

    @property
    def flags(self) -> list[str]:
        usual = Limits()
        timeout = ["--timeout", f"{self.seconds:g}"] * (self.load_seconds == self.seconds)
        return timeout + ["--memory", f"{self.gigabytes:g}"] * (self.gigabytes != usual.gigabytes)


class Worker:
    def __init__(self, target: Target, limits: Limits) -> None:
        self.target, self.limits = target, limits
        self._process: BaseProcess | None = None
        self._usage: psutil.Process | None = None
        self._profile: Profile | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_running(self) -> bool:
        return self._profile is not None

    def start(self) -> Profile:
        """Load the backend unless it is loaded, or raise `BackendError` with the reason."""
        if self._profile is not None:
            return self._profile
        with contextlib.ExitStack() as undo:
            self._log = Log()
            undo.callback(self._log.close)
            self._process, self._channel = launch(self._log.path)
            undo.callback(self.close)
            with contextlib.suppress(psutil.Error):
                self._usage = psutil.Process(self._process.pid)
            try:
                self._send(self.target)
                self._receive(_OWN_SECONDS)
                profile: Profile = self._receive(self.limits.load_seconds)
            except Lost as lost:
                reason = lost.outcome.message
                raise BackendError(f"backend {self.target.spec!r} did not load: {reason}") from None
            except BackendError as error:
                raise BackendError(f"{error}\n{self.output()}".strip()) from None
            undo.pop_all()
        self._profile = profile
        return profile

    def call(self, job: Callable[[Host], T], on_progress: Callable[[Any], None] | None = None) -> T:
        """`job(host)` in the worker. Raises `Lost`, `Stopped`, or what the job raised.

        That is `JobError` unless the job raised `OSError` or one of opspec's own errors.
        """
        self.start()
        self._log.clear()
        self._send(job)
        result: T = self._receive(self.limits.seconds, on_progress)
        return result

    def output(self) -> str:
        """The end of what the backend printed in the last job."""
        return "" if self._process is None else self._log.tail()

    def close(self) -> None:
        process, self._process, self._profile, self._usage = self._process, None, None, None
        if process is None or process.pid is None:
            return
        (reaper.end if process.is_alive() else reaper.end_group)(process.pid)
        reaper.forget(process.pid)
        process.join()
        process.close()
        self._channel.close()
        self._log.close()

    def held_bytes(self) -> int:
        """Without the pages of mapped files, where the system tells: cuDNN's are gigabytes."""
        with contextlib.suppress(psutil.Error):
            if self._usage is not None:
                memory = self._usage.memory_info()
                return int(memory.rss - getattr(memory, "shared", 0))
        return 0

    def _cpu_seconds(self) -> float:
        with contextlib.suppress(psutil.Error):
            if self._usage is not None:
                return float(sum(self._usage.cpu_times()[:2]))
        return 0.0

    def _send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # a dead worker is reported by `_receive`
            self._channel.send(message)

    def _receive(self, seconds: float, on_progress: Callable[[Any], None] | None = None) -> Any:
        value = None
        while True:
            limit = max(seconds, _OWN_SECONDS) if value is Turn.SUITE else seconds
            reply, value = self._next_reply(limit)
            if reply is Reply.RESULT:
                return value
            if reply is Reply.RAISED:
                raise value
            if on_progress is not None:
                on_progress(value)

    def _next_reply(self, seconds: float) -> tuple[Reply, Any]:
        assert self._process is not None
        spent, wall, cpu = 0.0, time.monotonic(), float("inf")
        while not self.limits.stop.is_set():
            try:
                if self._channel.poll(_POLL_SECONDS):
                    reply: tuple[Reply, Any] = self._channel.recv()
                    return reply
            except (EOFError, OSError):
                raise self._lost(Status.CRASH, _death(self._process)) from None
            # A child of the backend may hold the pipe open.
            if not self._process.is_alive() and not self._channel.poll():
                raise self._lost(Status.CRASH, _death(self._process))
            if self.held_bytes() > self.limits.gigabytes * (1 << 30):
                raise self._lost(Status.CRASH, f"it took more than {self.limits.gigabytes:g} GB")
            self._log.limit()
            # While it computes it is charged its CPU time, so a busy machine makes no timeout.
            before, (wall, cpu) = (wall, cpu), (time.monotonic(), self._cpu_seconds())
            passed, computed = wall - before[0], cpu - before[1]
            spent += min(passed, computed) if computed > 0 else passed
            if spent > seconds:
                raise self._lost(Status.TIMEOUT, f"no answer in {seconds:g} s")
        self.close()
        raise Stopped

    def _lost(self, status: Status, symptom: str) -> Lost | Stopped:
        # A signal to every process ends the worker or its fork server too, and may do so first.
        ended = self._process is not None and self._process.exitcode in _SIGNALLED
        if self.limits.stop.wait(_SIGNAL_SECONDS if ended else 0):
            self.close()
            return Stopped()
        outcome = Outcome(status, f"{symptom}\n{self.output()}".strip(), symptom)
        self.close()
        return Lost(self.target.spec, outcome)


def _death(process: BaseProcess) -> str:
    process.join(5)
    if (code := process.exitcode) is None:
        return "the worker closed its channel"
    if -code in set(signal.Signals):
        return f"the worker died of {signal.Signals(-code).name}"
    # Windows tells of a crash by a status such as 0xc0000005.
    return f"the worker exited with code {hex(code) if code > 0xFFFF else code}"
