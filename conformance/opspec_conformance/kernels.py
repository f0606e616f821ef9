"""Judge a fused kernel against its plain reference, for users' own tests."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from opspec.adapter_kit.arguments import LAYER, with_state
from opspec.adapter_kit.matching import Reference
from opspec.adapter_kit.runs import Trial, gradient_of
from opspec.errors import SpecError, unknown_name
from opspec.spec.distances import same_bits
from opspec.spec.dtypes import FLOATS
from opspec.spec.rounding import ACCURACIES
from opspec.trace.tensors import to_array

_SECOND_CALL = (
    "that is in a second call, whose incoming gradients are not contiguous, as after a "
    "transpose; the first call did not fail"
)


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
    If both are layers with equal weights, their parameters' gradients and buffers are judged too.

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
    kernel, reference, arguments = with_state(kernel, reference, inputs)
    plain = Reference(reference, arguments)
    trial = plain.tried(kernel)
    if len(arguments) > len(inputs):
        trial = _for_inference(trial, plain.outputs)
    strided, gaps = _strided(plain, kernel, trial)
    found, *others = plain.findings([trial, *strided], accuracy)
    gaps += _unchecked(plain) + [
        f"the kernel's backward pass leaves a gradient in {name}, which is wrong wherever "
        "something else reads that later, as beside a residual connection"
        for name in trial.reused
    ]
    if others and not found.faults:
        found.faults = {name: [*lines, _SECOND_CALL] for name, lines in others[0].faults.items()}
    lines = [f"{name}: " + "\n    ".join(fault) for name, fault in found.faults.items()]
    lines += [f"{name} is undecided: {reason}" for name, reason in found.undecided.items()]
    if found.faults:
        headline = "the kernel differs from the reference by more than rounding"
        raise AssertionError("\n  ".join([headline, *lines]))
    if found.undecided:
        headline = "undecided: this check proves nothing, as it cannot tell a fault from rounding"
        raise AssertionError("\n  ".join([headline, *lines]))
    for gap in gaps:
        warnings.warn(f"assert_matches passed, but {gap}", stacklevel=2)
    return found.shares


def _strided(
    plain: Reference, kernel: Callable[..., Any], trial: Trial
) -> tuple[list[Trial], list[str]]:
    """A second trial if other strides change the bits, as another order of a sum does; and gaps."""
    if trial.misfits or not (plain.has_strided_gradients and trial.arrays.keys() - plain.outputs):
        return [], []
    try:
        strided = plain.tried(kernel, strided=True)
    except Exception as error:  # a user's kernel has its own ways to refuse a layout
        return [], [f"the kernel refuses an incoming gradient that is not contiguous: {error}"]
    repeats = not strided.misfits and all(
        same_bits(x, trial.arrays[name]) for name, x in strided.arrays.items()
    )
    return [] if repeats else [strided], []


def _for_inference(trial: Trial, outputs: Sequence[str]) -> Trial:
    """A layer with no backward pass needs none, if only its own parameters ask for a gradient."""
    gradients = trial.arrays.keys() - outputs
    if trial.unfollowed and all(x.startswith(gradient_of(f"{LAYER}.")) for x in gradients):
        return trial._replace(arrays={name: trial.arrays[name] for name in outputs})
    return trial


def _unchecked(plain: Reference) -> list[str]:
    found = []
    if plain.trained_elsewhere:
        found.append(
            "the reference trains tensors that are not among its inputs, and their gradients were "
            "not compared; pass them as inputs, or pass two layers with equal weights"
        )
    arrays = [x for x in map(to_array, plain.named.values()) if x is not None and x.size > 1]
    if arrays and all(x.dtype.name in FLOATS and (x == x.flat[0]).all() for x in arrays):
        found.append("each input repeats one value, so a wrong index or axis would pass too")
    return found
