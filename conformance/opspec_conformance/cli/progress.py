"""How far a command has come: a bar in a terminal, and a line now and then in a log."""

import itertools
import time
from collections.abc import Callable

from opspec_conformance.cli.common import errors, plain

_LOG_SECONDS = 15


class Progress:
    """Writes to stderr. The bar leaves nothing behind."""

    def __init__(self, hidden: bool = False) -> None:
        from rich import progress as bars

        self._bar = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeElapsedColumn(),
            console=errors,
            transient=True,
            disable=hidden or not errors.is_terminal,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("preparing", total=None)
        self._logged = float("inf") if hidden else time.monotonic()

    def __enter__(self) -> "Progress":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, stage: str, done: int, total: int) -> None:
        total = max(total, done)
        if not self._bar.disable:
            self._bar.update(self._task, description=plain(stage), completed=done, total=total)
        elif time.monotonic() - self._logged > _LOG_SECONDS:
            self._logged = time.monotonic()
            errors.print(plain(f"{stage}: {done:,} of {total:,}"))

    def begin(self, stage: str, total: int) -> Callable[[], None]:
        """Returns what to call after each of the stage's steps, from any thread."""
        self.show(stage, 0, total)
        done = itertools.count(1)
        return lambda: self.show(stage, next(done), total)
