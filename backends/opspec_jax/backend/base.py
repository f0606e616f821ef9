"""JAX's arrays, autodiff and `jit`, as a backend with no ops yet."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import numpy as np

from opspec import Backend, BackendError
from opspec.ops import OPS
from opspec.runtime.methods import gradients_by_vjp
from opspec.spec.dtypes import FLOATS, Array
from opspec.spec.op import Op, TensorInfo


def keeping_float64(arrays: Any) -> AbstractContextManager[Any]:
    """Outside an x64 scope JAX silently narrows float64, so open one when any array needs it."""
    wide = any(getattr(leaf, "dtype", None) == np.float64 for leaf in jax.tree.leaves(arrays))
    return jax.enable_x64(True) if wide else nullcontext()


def scoped(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with keeping_float64((args, kwargs)):
            return function(*args, **kwargs)

    return run


def one_kernel(method: Callable[..., Any]) -> Callable[..., Any]:
    """Compile an op's method whole. Op by op, each of its primitives would compile by itself."""

    @functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
    def kernel(self: Any, attrs: Any, padding_name: Any, *arrays: Any) -> Any:
        return method(self, *arrays, **dict(attrs))

    @functools.wraps(method)
    def run(self: Any, *arrays: Any, **attrs: Any) -> Any:
        # Paddings that differ only by name are equal, so the name is part of the key too.
        name = getattr(attrs.get("padding"), "name", None)
        with keeping_float64(arrays):
            return kernel(self, tuple(attrs.items()), name, *arrays)

    return run


class JaxRuntime(Backend):
    dtypes: tuple[str, ...] = FLOATS
    framework = "jax"
    graph_modes = ("jit",)
    compiles_shapes = True

    def environment(self) -> dict[str, str]:
        devices = dict.fromkeys(["cpu", *(device.device_kind for device in jax.devices())])
        return {"jax": jax.__version__, "devices": ", ".join(devices)}

    def use_device(self, device: str) -> None:
        try:
            jax.devices(device)
        except RuntimeError as error:
            raise BackendError(f"jax {jax.__version__} finds no CUDA device") from error
        if device != "cpu":
            self.accuracy = (*self.accuracy, "winograd")  # cuDNN picks among its algorithms
        self.device = device

    @property
    def precision(self) -> jax.lax.Precision:
        return jax.lax.Precision.HIGH if "tf32" in self.accuracy else jax.lax.Precision.HIGHEST

    def from_numpy(self, array: Array) -> Any:
        with keeping_float64(array):
            return jax.device_put(np.array(array, order="C"), jax.devices(self.device)[0])

    def to_numpy(self, tensor: Any) -> Array:
        return np.array(tensor)

    def describe(self, tensor: Any) -> TensorInfo:
        shape = tuple(size if isinstance(size, int) else None for size in tensor.shape)
        return TensorInfo(shape, tensor.dtype.name)

    def scope(self, *tensors: Any) -> AbstractContextManager[Any]:
        return keeping_float64(tensors)

    def vjp(self, function: Callable[..., Any], inputs: Sequence[Any], grad: Any) -> Any:
        with keeping_float64(inputs):
            return jax.vjp(function, *inputs)[1](grad)

    def value_and_grad(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return scoped(jax.value_and_grad(function, has_aux=True))

    def compile(self, function: Callable[..., Any], mode: str = "jit") -> Callable[..., Any]:
        # A fresh function object, as `jit` would reuse an earlier trace of the same one.
        return scoped(jax.jit(lambda *args, **kwargs: function(*args, **kwargs)))


def _gradient_kernel(op: Op) -> Callable[..., Any]:
    """`vjp` of an op as one kernel. Called eagerly, `vjp` compiles three for each new shape."""

    @one_kernel
    def gradient(self: JaxRuntime, grad: Any, *arrays: Any, **attrs: Any) -> Any:
        return gradients_by_vjp(self, op, grad, arrays, attrs)

    return gradient


for _op in OPS.own.values():
    setattr(JaxRuntime, f"{_op.name}_grad", _gradient_kernel(_op))
