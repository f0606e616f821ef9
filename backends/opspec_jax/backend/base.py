"""`opspec_jax.Backend`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import opspec
from opspec.adapter_kit.autodiff import OPAQUE, as_seen
from opspec.errors import no_device
from opspec.spec.dtypes import Array
from opspec.spec.op import TensorInfo


def keeping_float64(arrays: object) -> AbstractContextManager[Any]:
    """Outside an x64 scope JAX silently narrows float64, so open one when any array needs it."""
    wide = any(getattr(leaf, "dtype", None) == np.float64 for leaf in jax.tree.leaves(arrays))
    return jax.enable_x64(True) if wide else nullcontext()


def _device(name: str) -> Any:
    platform, colon, index = name.partition(":")
    if not platform or (colon and not index.isdecimal()):
        raise ValueError("a device is named as in cpu, cuda or cuda:1")
    return jax.devices(platform)[int(index or 0)]


class Backend(opspec.Backend):
    """The base class for kernels on JAX arrays. It has no op and no graph mode."""

    framework = "jax"
    compiles_shapes = True

    def environment(self) -> dict[str, str]:
        devices = dict.fromkeys(["cpu", *(device.device_kind for device in jax.devices())])
        return {"jax": jax.__version__, "devices": ", ".join(devices)}

    def use_device(self, device: str) -> None:
        try:
            _device(device)
        except (RuntimeError, ValueError, IndexError) as error:
            raise no_device(f"jax {jax.__version__}", device, error) from error
        if device.partition(":")[0] in ("cuda", "gpu"):
            self.accuracy = (*self.accuracy, "winograd")  # cuDNN picks among its algorithms
        self.device = device

    def is_on_device(self, tensor: jax.Array) -> bool:
        return tensor.devices() == {_device(self.device)}

    def from_numpy(self, array: Array) -> jax.Array:
        with keeping_float64(array):
            tensor: jax.Array = jax.device_put(np.array(array, order="C"), _device(self.device))
        return tensor

    def to_numpy(self, tensor: jax.Array) -> Array:
        return np.array(tensor)

    def describe(self, tensor: jax.Array) -> TensorInfo:
        shape = tuple(size if isinstance(size, int) else None for size in tensor.shape)
        return TensorInfo(shape, tensor.dtype.name)

    def scope(self, *tensors: jax.Array) -> AbstractContextManager[Any]:
        return keeping_float64(tensors)

    def vjp(
        self, function: Callable[..., jax.Array], inputs: Sequence[jax.Array], grad: jax.Array
    ) -> Sequence[jax.Array | None]:
        with keeping_float64(inputs):
            try:
                pull_back = jax.vjp(function, *inputs)[1]
            except jax.errors.JAXTypeError as error:  # the method asked a tracer for its data
                raise opspec.Unsupported(OPAQUE) from error
            pairs = zip(pull_back(grad), _reached(pull_back, grad), strict=True)
            found = [item if is_reached else None for item, is_reached in pairs]
            return as_seen(found, inputs, any(x.size == 0 for x in (grad, *inputs)), jnp.zeros_like)


def _reached(pull_back: Callable[..., Any], grad: jax.Array) -> list[bool]:
    """Which gradients are computed from `grad`. JAX gives zeros for the others."""
    graph = jax.make_jaxpr(pull_back)(grad).jaxpr
    reached = {id(variable) for variable in graph.invars}
    for equation in graph.eqns:
        if any(id(variable) in reached for variable in equation.invars):
            reached.update(map(id, equation.outvars))
    return [id(variable) in reached for variable in graph.outvars]
