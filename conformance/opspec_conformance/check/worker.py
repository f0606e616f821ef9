"""A worker process as its parent sees it. Whatever the backend does, `run` returns an outcome."""

import contextlib
import multiprocessing
import os
import signal
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import psutil

from opspec import BackendError
from opspec.spec.call import Call
from opspec_conformance.cases.sketch import Sketch
from opspec_conformance.check.serve import Profile, Target, serve
from opspec_conformance.engine.outcome import Outcome, Status

_LOAD_SECONDS = 300
_POLL_SECONDS = 0.05
# Frameworks cache a kernel for each shape, so a worker is replaced before that adds up.
_RETIRE_BYTES = 1500 << 20
_LOG_TAIL = 1200

# A fork server holds our own modules and no framework, so a replacement starts at once.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["opspec_conformance.cli", "opspec_conformance.check.serve"])


class Stopped(Exception):
    """The run was interrupted."""


@dataclass(frozen=True)
class Limits:
    seconds: float = 60.0
    gigabytes: float = 4.0
    stop: threading.Event = field(default_factory=threading.Event)


class Worker:
    def __init__(self, target: Target, limits: Limits) -> None:
        self.target, self.limits = target, limits
        self.history: list[Sketch] = []  # what the current process has run
        self._process: Any = None
        self._usage: psutil.Process | None = None
        self._profile: Profile | None = None

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> Profile:
        if self._process is not None and self._profile is not None:
            return self._profile
        self.history = []
        self._log = tempfile.NamedTemporaryFile(prefix="opspec-", suffix=".log")  # noqa: SIM115
        self._channel, theirs = _context.Pipe()
        watched, self._lifeline = _context.Pipe(duplex=False)
        process = _context.Process(
            target=serve, args=(self.target, theirs, watched, self._log.name)
        )
        process.start()
        self._process, self._usage = process, None
        theirs.close()
        watched.close()
        answer = self._receive(_LOAD_SECONDS)
        if isinstance(answer, Profile):
            self._profile, self._loaded_bytes = answer, self._resident_bytes()
            return answer
        self.close()
        if isinstance(answer, Outcome):
            answer = f"backend {self.target.spec!r} did not load: {answer.symptom}"
        raise BackendError(answer)

    def run(
        self,
        case: Sketch | Call,
        thorough: bool = False,
        passes: Sequence[Outcome] | None = None,
    ) -> Outcome:
        if self._process is not None and self._resident_bytes() > max(
            _RETIRE_BYTES, 1.5 * self._loaded_bytes
        ):
            self.close()
        self.start()
        os.truncate(self._log.name, 0)
        if isinstance(case, Sketch):
            self.history.append(case)
        with contextlib.suppress(OSError):  # a dead worker is reported by `_receive`
            self._channel.send((case, thorough, passes))
        outcome: Outcome = self._receive(self.limits.seconds)
        return outcome

    def close(self) -> None:
        if self._process is None:
            return
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
        self._process = None
        for resource in (self._channel, self._lifeline, self._log):
            resource.close()

    def _resident_bytes(self) -> int:
        try:
            self._usage = self._usage or psutil.Process(self._process.pid)
            return int(self._usage.memory_info().rss)
        except psutil.Error:
            return 0

    def _receive(self, seconds: float) -> Any:
        deadline = time.monotonic() + seconds
        while not self.limits.stop.is_set():
            try:
                if self._channel.poll(_POLL_SECONDS):
                    return self._channel.recv()
            except (EOFError, OSError):
                return self._lost(Status.CRASH, self._death())
            if not self._process.is_alive():  # a child of the backend may hold the pipe open
                return self._lost(Status.CRASH, self._death())
            if self._resident_bytes() > self.limits.gigabytes * (1 << 30):
                return self._lost(Status.CRASH, f"it took more than {self.limits.gigabytes:g} GB")
            if time.monotonic() > deadline:
                return self._lost(Status.TIMEOUT, f"no answer in {seconds:g} s")
        self.close()
        raise Stopped

    def _death(self) -> str:
        self._process.join(5)
        code = self._process.exitcode
        if code is not None and -code in signal.valid_signals():
            return f"the worker died of {signal.Signals(-code).name}"
        return f"the worker exited with code {code}"

    def _lost(self, status: Status, symptom: str) -> Outcome:
        self._log.seek(max(os.path.getsize(self._log.name) - 8 * _LOG_TAIL, 0))
        # Only the backend's own frames help its author, and they come first.
        lines = self._log.read().decode(errors="replace").splitlines()
        ours = next((i for i, line in enumerate(lines) if "opspec_conformance" in line), None)
        tail = "\n".join(line for line in lines[:ours] if line.strip())[-_LOG_TAIL:]
        self.close()
        return Outcome(status, f"{symptom}\n{tail}".strip(), symptom)
