"""Run, differentiate and record a plain function of JAX arrays."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opspec.runtime.functions import Flat, Functions, Run, Seeds, readable
from opspec.spec.dtypes import FLOATS, Array
from opspec.trace import Trace
from opspec.trace.tensors import to_array
from opspec_jax.backend.base import keeping_float64
from opspec_jax.recorder.record import record

# JAX has no exception of its own for a function that it cannot differentiate.
_NO_DERIVATIVE = re.compile("JVP|differentiat|Linearization failed", re.IGNORECASE)


class JaxFunctions(Functions):
    def run(self, function: Flat, inputs: Sequence[jax.Array], seeds: Seeds) -> Run:
        with keeping_float64(inputs):
            # Apart from the derivative's, as a hand-written rule has a forward pass of its own.
            arrays = readable(list(map(to_array, function(*map(_copy, inputs)))))
            followed = [array.dtype.name in FLOATS for array in arrays]
            grads = {n: seeds(n, array) for n, array in enumerate(arrays) if followed[n]}
            try:
                seeded = {number: grad for number, grad in grads.items() if grad is not None}
                return Run(arrays, followed, _gradients(function, inputs, seeded))
            except (NotImplementedError, jax.errors.JAXTypeError):
                return Run(arrays, followed, None)
            except ValueError as error:
                if not _NO_DERIVATIVE.search(str(error)):
                    raise
                return Run(arrays, followed, None)

    def record(
        self, function: Flat, inputs: Sequence[jax.Array], spells_gradients: bool = False
    ) -> Trace:
        """JAX's recorder always spells gradients out."""
        return record(function, *inputs, gradients=[])

    @contextmanager
    def widened(self, inputs: Sequence[jax.Array]) -> Iterator[list[jax.Array]]:
        with jax.enable_x64(True):
            yield [x.astype(np.float64) if x.dtype.name in FLOATS else x for x in inputs]

    def leaves(self, tree: Any) -> list[Any]:
        return jax.tree.leaves(tree)

    def with_leaves(self, tree: Any, leaves: Sequence[Any]) -> Any:
        return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def _gradients(
    function: Flat, inputs: Sequence[jax.Array], seeds: dict[int, Array]
) -> dict[int, Array]:
    wanted = {number: x for number, x in enumerate(inputs) if x.dtype.name in FLOATS}
    if not wanted or not seeds:
        return {}

    def seeded(varied: dict[int, jax.Array]) -> dict[int, jax.Array]:
        outputs = function(*(varied[n] if n in varied else _copy(x) for n, x in enumerate(inputs)))
        return {number: outputs[number] for number in seeds}

    def pulled_back(varied: dict[int, jax.Array]) -> Any:
        return jax.vjp(seeded, varied)[1](jax.tree.map(jnp.asarray, seeds))[0]

    try:
        found = pulled_back(jax.tree.map(_copy, wanted))
    except RuntimeError as error:
        if "has been deleted" not in str(error):
            raise
        found = jax.jit(pulled_back)(wanted)  # inside which a kernel's donation has no effect
    return {number: np.asarray(gradient) for number, gradient in found.items()}


def _copy(array: jax.Array) -> jax.Array:
    """A kernel may donate its inputs."""
    return array.copy()
