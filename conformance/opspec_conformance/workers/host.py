"""The inside of a worker: load one backend, then run the jobs that arrive."""

import contextlib
import faulthandler
import gc
import io
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from multiprocessing.connection import Connection
from typing import Any

from opspec import Backend, BackendError, Ops, SpecError, Unsupported
from opspec.errors import one_line
from opspec.files import InputError
from opspec_conformance.workers.target import Profile, Target

# Our value of PYTHONSAFEPATH, which keeps a `numpy.py` in the working folder out of our imports.
SAFE_PATH = "opspec"


class Reply(Enum):
    PROGRESS = auto()
    RESULT = auto()
    RAISED = auto()


class JobError(Exception):
    """A job raised something unforeseen. The text is the worker's traceback."""


@dataclass
class Host:
    """What a job is given. A job is a picklable function of it, with a picklable result."""

    target: Target
    ops: Ops
    profile: Profile
    # Passes a message to the `on_progress` of `Worker.call`, and starts the time limit anew.
    progress: Callable[[Any], None]
    kept: dict[str, Any] = field(default_factory=dict)  # from job to job, while the process lives

    @property
    def backend(self) -> Backend:
        return self.ops.backend

    @staticmethod
    def load(target: Target, progress: Callable[[Any], None]) -> "Host":
        """Raises `BackendError`, whatever the backend did to prevent it."""
        try:
            ops = target.load()
            return Host(target, ops, Profile.of(ops.backend), progress)
        except BackendError:
            raise
        except (Exception, SystemExit) as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            if isinstance(error, SystemExit):
                reason = f"it called sys.exit({error.code!r})"
            else:
                reason = one_line(error)
            place = f"in {last.name}, {last.filename}:{last.lineno}"
            raise BackendError(
                f"backend {target.spec!r} did not load: {reason} ({place})"
            ) from error


def serve(channel: Connection, log: str) -> None:
    _isolate(log)
    sending = threading.Lock()

    def send(reply: Reply, value: Any) -> None:
        with sending:
            channel.send((reply, value))

    def progress(message: Any) -> None:
        send(Reply.PROGRESS, message)

    with contextlib.suppress(EOFError):
        # The parent names the backend only once it can be sure to end this process.
        target = channel.recv()
        send(Reply.RESULT, None)
        try:
            with _reporting_imports(progress):
                host = Host.load(target, progress)
        except BackendError as error:
            send(Reply.RAISED, BackendError(str(error)))
            return
        send(Reply.RESULT, host.profile)
        gc.freeze()  # a framework loads a million objects, which every full collection would walk
        while True:
            job = channel.recv()
            try:
                send(Reply.RESULT, job(host))
            except (Exception, SystemExit) as error:
                send(Reply.RAISED, _for_parent(error, target))


def _for_parent(error: BaseException, target: Target) -> Exception:
    """The parent must not import a backend's own classes, so only ours cross."""
    if isinstance(error, SystemExit):
        return BackendError(f"backend {target.spec!r} called sys.exit({error.code!r})")
    for kind in (InputError, SpecError, Unsupported, BackendError, OSError):
        if isinstance(error, kind):
            return kind(str(error))
    return JobError("".join(traceback.format_exception(error)).strip())


@contextlib.contextmanager
def _reporting_imports(progress: Callable[[Any], None]) -> Iterator[None]:
    """A framework takes long to load but keeps importing new modules, and a hang does not."""
    pid, seen = os.getpid(), set()

    class Finder:
        def find_spec(self, name: str, *_: object, **__: object) -> None:
            if name not in seen and os.getpid() == pid:
                seen.add(name)
                progress(name)

    sys.meta_path.insert(0, finder := Finder())
    try:
        yield
    finally:
        sys.meta_path[:] = [other for other in sys.meta_path if other is not finder]


def _isolate(log: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C stops
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
    with contextlib.suppress(ImportError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    multiprocessing.set_start_method(None, force=True)  # the backend gets the usual default
    if os.environ.get("PYTHONSAFEPATH") == SAFE_PATH:
        del os.environ["PYTHONSAFEPATH"]  # a script that the backend runs must find its siblings
    # Several workers share a GPU, and JAX would reserve three quarters of it for the first.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    for number, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(descriptor, number)
        # A Windows console's stream cannot write to a file.
        raw = io.FileIO(number, "w", closefd=False)
        setattr(sys, name, io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True))
    faulthandler.enable(all_threads=False)
