"""The signals that ask a command to stop: Ctrl-C, SIGTERM and a closed terminal."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn


def interrupt() -> NoReturn:
    raise KeyboardInterrupt


def carry_on() -> None:
    """For a short step that must not be left half done."""


@contextmanager
def on_signals(action: Callable[[], None]) -> Iterator[None]:
    """Within the block, each such signal calls `action`. For the main thread."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    # Windows has no SIGHUP, and `nohup` asks that it stay ignored.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    previous = [signal.signal(number, lambda *_: action()) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, previous, strict=True):
            signal.signal(number, handler or signal.SIG_DFL)
