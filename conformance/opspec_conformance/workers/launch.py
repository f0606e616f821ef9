"""Start a worker's process, as cheaply as the system allows."""

import contextlib
import functools
import multiprocessing
import multiprocessing.util
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import ModuleType
from typing import Any

from opspec_conformance.workers import reaper
from opspec_conformance.workers.host import SAFE_PATH, serve

_PRELOADED = ["opspec_conformance.cli", "opspec_conformance.check.worker"]
# A socket's path holds 107 bytes, of which the fork server's own names take up to 40.
_SOCKET_FOLDER_BYTES = 64
_starting = threading.Lock()


def launch(log: Path) -> tuple[BaseProcess, Connection]:
    """A process that writes its output to `log`, and the channel to it."""
    with _starting, _python_settings(), _without_main():
        ours, theirs = _context().Pipe()
        with theirs:
            process = _context().Process(target=serve, args=(theirs, str(log)))
            process.start()
        reaper.watch(process.pid, log)
    return process, ours


def tune_for_judging() -> None:
    """Settings for workers yet to start, in which NumPy judges several calls side by side."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # glibc would hand each large temporary back to the system, and fault it in again.
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(32 << 20))
    os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(256 << 20))


@functools.cache
def _context() -> Any:
    forks = hasattr(os, "fork") and "forkserver" in multiprocessing.get_all_start_methods()
    if not forks or sys.platform == "darwin":  # Apple's libraries are not safe after a fork
        return multiprocessing.get_context("spawn")
    if len(os.fsencode(usual := tempfile.gettempdir())) > _SOCKET_FOLDER_BYTES:
        tempfile.tempdir = "/tmp"
        try:
            multiprocessing.util.get_temp_dir()  # made once, and then holds the socket
        except OSError:
            return multiprocessing.get_context("spawn")
        finally:
            tempfile.tempdir = usual
    # A fork server holds our own modules and no framework, so a replacement starts at once.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    return context


@contextlib.contextmanager
def _python_settings() -> Iterator[None]:
    # Unbuffered reaches C's `printf` too, whose buffer an abort would lose.
    settings = {"PYTHONUNBUFFERED": "1", "PYTHONSAFEPATH": SAFE_PATH}
    added = {name: value for name, value in settings.items() if not os.environ.get(name)}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


@contextlib.contextmanager
def _without_main() -> Iterator[None]:
    """`multiprocessing` would run the calling script again in each worker, which needs none."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main
