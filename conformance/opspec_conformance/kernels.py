"""Judge a fused kernel against its plain reference, for users' own tests."""

from collections.abc import Callable, Sequence
from typing import Any

from opspec.adapter_kit.matching import Reference
from opspec.errors import SpecError, unknown_name
from opspec.spec.rounding import ACCURACIES


def assert_matches(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    /,
    *inputs: Any,
    accuracy: Sequence[str] = (),
) -> dict[str, float]:
    """Assert that `kernel(*inputs)` is `reference(*inputs)` but for rounding, gradients too.

    Both are functions of torch's, Paddle's or JAX's tensors, and return a tensor or a tree of them.
    The reference is recorded, and its graph gives each element a bound. The kernel may be anything.
    Raises `AssertionError` for a fault, and where the bound proves nothing. `accuracy` may hold
    "rounds-once", "tf32" or "fast-math". Returns the share of its bound that each tensor used.
    """
    __tracebackhide__ = True
    accuracy = (accuracy,) if isinstance(accuracy, str) else tuple(accuracy)
    for name in accuracy:
        if name not in ACCURACIES:
            raise SpecError(unknown_name("accuracy", name, ACCURACIES))
    if not callable(kernel) or not callable(reference):
        raise TypeError("assert_matches takes two functions and then their inputs, not results")
    plain = Reference(reference, inputs)
    (found,) = plain.findings([plain.tried(kernel)], accuracy)
    lines = [f"{name}: " + "\n    ".join(fault) for name, fault in found.faults.items()]
    lines += [f"{name} is undecided: {reason}" for name, reason in found.undecided.items()]
    if found.faults:
        headline = "the kernel differs from the reference by more than rounding"
        raise AssertionError("\n  ".join([headline, *lines]))
    if found.undecided:
        headline = "undecided: this check proves nothing, as it cannot tell a fault from rounding"
        raise AssertionError("\n  ".join([headline, *lines]))
    return found.shares
