"""Two pieces of work at once. NumPy lets go of the interpreter while it works on a large array."""

import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")

# Below so many elements, the threads would mostly wait for each other.
LARGE = 1 << 20


def together(first: Callable[[], A], second: Callable[[], B], elements: int) -> tuple[A, B]:
    if elements < LARGE:
        return first(), second()
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(contextvars.copy_context().run, second)
        return first(), other.result()
