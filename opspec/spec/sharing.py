"""Work that an op's values and its bounds both need, done once for each call that is judged."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

_done: ContextVar[dict[tuple[Any, ...], Any] | None] = ContextVar("shared work", default=None)


@contextlib.contextmanager
def sharing() -> Iterator[None]:
    """Inside, no array that passes through `once`, in or out, may be changed in place."""
    token = _done.set({})
    try:
        yield
    finally:
        _done.reset(token)


def once(function: Callable[..., T], /, *args: Any, **attrs: Any) -> T:
    """`function(*args, **attrs)`, or what it gave for these very objects inside `sharing`."""
    done = _done.get()
    if done is None:
        return function(*args, **attrs)
    key = (function, *map(id, args), *((name, id(value)) for name, value in attrs.items()))
    if key not in done:
        # The arguments are kept, so that no other object takes one of their ids.
        done[key] = function(*args, **attrs), args, attrs
    result: T = done[key][0]
    return result
