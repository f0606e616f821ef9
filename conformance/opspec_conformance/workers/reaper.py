"""End a worker with all that it started, even after the command was killed.

A worker that hangs in C cannot notice that its parent is gone. So this file also runs as a small
process, which is told of each worker on its standard input and ends them when that closes.
"""

import atexit
import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import IO

import psutil


def end(pid: int) -> None:
    """Kill a worker and its descendants."""
    family = []
    with contextlib.suppress(psutil.Error):
        family.append(psutil.Process(pid))
        family += family[0].children(recursive=True)
    for process in family:
        with contextlib.suppress(psutil.Error):
            process.kill()
    end_group(pid)


def end_group(pid: int) -> None:
    """Only its process group still tells which processes a dead worker started."""
    if hasattr(os, "killpg"):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)


def watch(pid: int, log: Path) -> None:
    _tell(pid, str(log))


def forget(pid: int) -> None:
    _tell(pid, None)


def _tell(pid: int, log: str | None) -> None:
    with contextlib.suppress(OSError):  # a signal to every process may have ended it first
        _reaper().write(f"{json.dumps([pid, log])}\n".encode())


@functools.cache
def _reaper() -> IO[bytes]:
    process = subprocess.Popen(
        [sys.executable, "-P", __file__],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        # Out of reach of what the terminal sends to the command.
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )
    assert process.stdin is not None
    atexit.register(process.stdin.close)
    return process.stdin


def _reap() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    logs = dict(map(json.loads, sys.stdin))
    left = {pid: log for pid, log in logs.items() if log is not None}
    for pid in left:
        end(pid)
    for log in left.values():
        with contextlib.suppress(OSError):
            os.unlink(log)


if __name__ == "__main__":
    _reap()
