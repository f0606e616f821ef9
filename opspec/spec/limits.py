"""How large a call may be. Past these limits a framework's index arithmetic wraps around."""

from collections.abc import Iterable
from typing import Any

MAX_ELEMENTS = 1 << 40  # more than any device holds
MAX_AMOUNT = 1 << 30  # several frameworks keep a window's geometry in 32 bits

SIZE_RULE = {
    "too-large": "the result has at most 2^40 elements, where an empty axis counts as size 1"
}


def fits(shape: Iterable[Any]) -> bool:
    """Strides grow with the other axes of an empty tensor too. An unknown size counts as 1."""
    count = 1
    for size in shape:
        if isinstance(size, int) and size > 1:
            count *= size
    return count <= MAX_ELEMENTS
