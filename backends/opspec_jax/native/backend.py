"""The `jax-native` backend: our kernels on JAX arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from opspec_jax.backend.adapter import JaxBackend
from opspec_jax.backend.varying import alike
from opspec_jax.native import kernels as native_kernels
from opspec_native.calls import Launch
from opspec_native.ops import NativeOps


class NativeJaxBackend(NativeOps, JaxBackend):
    name = "jax-native"

    def apply(self, call: Launch, *inputs: jax.Array | None) -> Sequence[Any]:
        with self.scope(*(array for array in inputs if array is not None)):
            return native_kernels.apply(call, tuple(alike(inputs)))

    def by_device(self, x: jax.Array, cpu: Callable[[], Any], gpu: Callable[[], Any]) -> Any:
        if jax.default_backend() == "cpu":
            return cpu()
        if isinstance(x, jax.core.Tracer):  # its device is not known until it is compiled
            return jax.lax.platform_dependent(cpu=cpu, default=gpu)
        return cpu() if {device.platform for device in x.devices()} == {"cpu"} else gpu()
