"""Stock JAX under `jit`, for `opspec bench`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from opspec_jax.backend.adapter import RawJaxBackend

Tensors = dict[str, jax.Array]


class Peer(RawJaxBackend):
    def gradient_step(
        self, forward: Callable[..., Any], inputs: Sequence[Any], grad: Any, compiled: bool
    ) -> Callable[[], object]:
        @jax.jit
        def both(inputs: Sequence[Any], grad: Any) -> Any:
            y, pull = jax.vjp(forward, *inputs)
            return y, pull(grad)  # without y, XLA would drop the forward pass

        return lambda: self._finished(both(inputs, grad))

    def training_step(
        self, loss: Any, parameters: Tensors, state: Tensors, rate: float, compiled: bool
    ) -> Callable[[], object]:
        def train(parameters: Tensors, velocity: Tensors, state: Tensors) -> Any:
            (value, statistics), grads = jax.value_and_grad(loss, has_aux=True)(parameters, state)
            velocity = jax.tree.map(lambda old, grad: 0.9 * old + grad, velocity, grads)
            parameters = jax.tree.map(lambda old, step: old - rate * step, parameters, velocity)
            return value, parameters, velocity, state | statistics

        jitted = jax.jit(train, donate_argnums=(0, 1, 2))
        held = [parameters, jax.tree.map(jnp.zeros_like, parameters), state]

        def step() -> object:
            value, *held[:] = self._finished(jitted(*held))
            return value

        return step

    def _finished(self, arrays: Any) -> Any:
        """On a GPU the clock waits, after it has queued several steps."""
        return jax.block_until_ready(arrays) if self.device == "cpu" else arrays
