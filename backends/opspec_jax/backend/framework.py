"""What the core asks of a JAX array."""

from collections.abc import Callable

import jax
import numpy as np

from opspec.runtime.frameworks import READABLE, Framework
from opspec.runtime.functions import Functions
from opspec.spec.dtypes import Array


class _Jax(Framework[jax.Array]):
    name = "jax"
    tensor_types = (jax.Array, jax.core.Tracer)
    eager_mode = "op-by-op"

    def is_traced(self, tensor: jax.Array) -> bool:
        return isinstance(tensor, jax.core.Tracer)

    is_followed = is_traced

    def read(self, tensor: jax.Array) -> Array | None:
        # A tracer has a value under `grad`, but not under `jit`.
        value = tensor.to_concrete_value() if isinstance(tensor, jax.core.Tracer) else tensor
        readable = value is not None and not self.is_traced(value) and str(value.dtype) in READABLE
        return np.asarray(value) if readable else None

    def functions(self) -> Functions:
        from opspec_jax.backend.functions import JaxFunctions  # which loads the recorder

        return JaxFunctions()

    def tapped(self, tensor: jax.Array, listener: Callable[[jax.Array], None]) -> jax.Array:
        def backward(_: None, grad: jax.Array) -> tuple[jax.Array]:
            listener(grad)
            return (grad,)

        if not self.is_traced(tensor):
            return tensor
        identity: jax.custom_vjp[jax.Array] = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), backward)
        return identity(tensor)


FRAMEWORK = _Jax()
