"""Gradients of a user's kernels, which autodiff may not see through."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from opspec.errors import Unsupported

T = TypeVar("T")

OPAQUE = "autodiff cannot see through this op's method; define <op>_grad to have gradients"


def or_zeros(found: Sequence[T | None], inputs: Sequence[T], zeros: Callable[[T], T]) -> list[T]:
    return [zeros(x) if item is None else item for item, x in zip(found, inputs, strict=True)]


def as_seen(
    found: Sequence[T | None], inputs: Sequence[T], is_empty: bool, zeros: Callable[[T], T]
) -> Sequence[T | None]:
    """`found` has None for an input that autodiff did not reach, which is no gradient of 0.

    It is one where a tensor of the call `is_empty`, as a kernel may then return early.
    """
    if all(item is None for item in found):
        raise Unsupported(OPAQUE)
    return or_zeros(found, inputs, zeros) if is_empty else found
