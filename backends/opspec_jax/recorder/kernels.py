"""JAX's own computation of one step, and of its gradients."""

import functools
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import jax

# Most of a recording's time is compilation, and a model repeats its steps.
_KEPT = 4096


@dataclass(frozen=True)
class Kernel:
    """`function` gives a list of arrays. Kernels with equal keys compute the same."""

    key: Hashable
    function: Callable[..., Sequence[Any]] = field(compare=False)
    # Whether it has 64-bit tensors, which JAX narrows unless it is told not to.
    is_wide: bool = False

    @staticmethod
    def of(equation: Any) -> "Kernel":
        primitive, params, context = equation.primitive, equation.params, equation.ctx

        def function(*arrays: Any) -> Sequence[Any]:
            bound = primitive.get_bind_params(params)
            with context.manager:
                result = primitive.bind(*arrays, **bound)
            return list(result) if primitive.multiple_results else [result]

        key = (primitive, *params.items())
        try:
            hash(key)
        except TypeError:
            key = (object(),)
        dtypes = [str(getattr(x.aval, "dtype", "")) for x in (*equation.invars, *equation.outvars)]
        return Kernel(key, function, any(x.endswith(("float64", "int64", "128")) for x in dtypes))

    def forward(self, arrays: Sequence[Any]) -> Sequence[Any]:
        with self._scope():
            return self.function(*arrays)

    def backward(
        self, arrays: Sequence[Any], wanted: tuple[int, ...], grads: dict[int, Any]
    ) -> Sequence[Any]:
        """The gradients of the inputs `wanted`, from those of some results."""
        with self._scope():
            return list(_pullback(self, wanted)(list(arrays), grads))

    def _scope(self) -> AbstractContextManager[Any]:
        return jax.enable_x64(True) if self.is_wide else nullcontext()


@functools.lru_cache(_KEPT)
def _pullback(kernel: Kernel, wanted: tuple[int, ...]) -> Any:
    def pullback(arrays: list[Any], grads: dict[int, Any]) -> Any:
        def of_wanted(*varied: Any) -> dict[int, Any]:
            given = dict(enumerate(arrays)) | dict(zip(wanted, varied, strict=True))
            results = kernel.function(*given.values())
            return {number: results[number] for number in grads}

        return jax.vjp(of_wanted, *(arrays[number] for number in wanted))[1](grads)

    return jax.jit(pullback)
