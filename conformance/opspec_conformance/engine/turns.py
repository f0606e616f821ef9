"""Whose turn it is. A time limit on the backend must not count the reference's work."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto


class Turn(Enum):
    BACKEND = auto()
    SUITE = auto()


_listener: ContextVar[Callable[[Turn], None]] = ContextVar("listener", default=lambda _: None)


@contextmanager
def telling(listener: Callable[[Turn], None]) -> Iterator[None]:
    """Within the block it is the suite's turn, and `listener` hears of each change."""
    listener(Turn.SUITE)
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def backends_turn() -> Iterator[None]:
    _listener.get()(Turn.BACKEND)
    try:
        yield
    finally:
        _listener.get()(Turn.SUITE)
