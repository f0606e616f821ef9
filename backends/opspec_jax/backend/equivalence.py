"""Check from a test that a user's own function computes the same op by op and under `jit`."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opspec.adapter_kit.equivalence import Agreement, named_undecided
from opspec.adapter_kit.matching import Reference
from opspec.spec.distances import same_bits


def assert_modes_agree(
    function: Callable[..., Any], /, *args: Any, strict: bool = False, **options: Any
) -> Agreement:
    """Run `function(*args)` op by op and under `jax.jit(function, **options)`.

    Compares the results, and the gradients of all floating arrays. Other arguments are static.
    Raises `AssertionError` at a difference that is not rounding, at a NaN, and with `strict` at
    a tensor that cannot be judged.
    """
    __tracebackhide__ = True
    if not callable(function):
        raise TypeError(f"assert_modes_agree takes a function, not {type(function).__name__}")
    args = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, args)
    static, structure = jax.tree.flatten(args)

    def of_arrays(arrays: dict[int, jax.Array]) -> Any:
        given = [arrays.get(number, leaf) for number, leaf in enumerate(static)]
        return function(*jax.tree.unflatten(structure, given))

    compiled = jax.jit(of_arrays, **options)

    def jitted(*given: Any) -> Any:
        leaves = enumerate(jax.tree.leaves(given))
        return compiled({number: x for number, x in leaves if isinstance(x, jax.Array)})

    def with_arrays(*given: Any) -> Any:
        """`jit` turns each number and NumPy array among the results into an array of its own."""
        return jax.tree.map(jnp.asarray, function(*given))

    @wraps(function, updated=())
    def op_by_op(*given: Any) -> Any:
        with jax.disable_jit():  # parts of the function may be compiled
            return with_arrays(*given)

    if jax.config.values["jax_disable_jit"]:
        raise AssertionError("jit would run the function op by op: is jax_disable_jit set?")
    plain = Reference(op_by_op, args, ("jit", "op by op"), recorded=with_arrays)
    for name, array in plain.arrays.items():
        if np.isnan(array).any():
            raise AssertionError(f"{name} holds NaN, op by op")
    trial = plain.tried(jitted)
    differing = [name for name, x in trial.arrays.items() if not same_bits(x, plain.arrays[name])]
    if not differing and not trial.misfits:
        return Agreement("bit for bit", 1, len(trial.arrays))
    (found,) = plain.findings([trial], same_draws=True)
    for name in [*trial.misfits, *differing]:
        if name in found.faults:
            headline = f"jit differs from op by op, first in {name}. This is not rounding."
            raise AssertionError("\n  ".join([headline, *found.faults[name]]))
    for name in found.suspected:
        headline = f"undecided: jit is far from op by op, first in {name}"
        raise AssertionError(f"{headline}: {found.undecided[name]}")
    reasons = {name: found.undecided[name] for name in differing if name in found.undecided}
    undecided = named_undecided("jit", reasons, strict)
    return Agreement("float64", 1, len(trial.arrays) - len(undecided), undecided)
