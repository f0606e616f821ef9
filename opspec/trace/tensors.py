"""Read any framework's tensors and watch their gradients, without importing a framework."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from opspec.runtime.frameworks import framework_of, is_traced
from opspec.runtime.tape import Tracked, untracked
from opspec.spec.dtypes import FLOATS, INTEGERS, Array, numpy_dtype

Listener = Callable[[Any], None]


def to_array(value: Any) -> Array | None:
    """A tensor's elements. None for a tensor inside a graph being built, or for anything else."""
    value = untracked(value)
    framework = framework_of(value)
    if framework == "jax" and is_traced(value):
        value = value.to_concrete_value()  # there is one under `grad`, but not under `jit`
    if framework is None or value is None or is_traced(value):
        return None
    dtype = str(value.dtype).rpartition(".")[2]
    if framework == "numpy":
        dtype = value.dtype.name
    if dtype not in (*FLOATS, *INTEGERS, "bool"):
        return None
    if framework == "torch":
        torch = sys.modules["torch"]
        if value.layout != torch.strided or value.is_nested:
            return None
        value = value.detach().resolve_neg().cpu()
        value = (value.view(torch.int16) if dtype == "bfloat16" else value).numpy()
    elif framework == "paddle":
        if not value.is_dense() or not (value._is_initialized() or 0 in value.shape):
            return None
        value = value.numpy()
    array = np.asarray(value)
    if dtype == "bfloat16":
        return array.view(numpy_dtype(dtype))
    return array.astype(dtype, copy=False)


def alias(tensor: Any, *, copy: bool) -> Any:
    """An equal tensor for one call's use, so that a hook on it hears no other call's gradient."""
    if not _takes_hooks(tensor):
        return tensor
    return (
        tensor.view_as(tensor) if framework_of(tensor) == "torch" and not copy else tensor.clone()
    )


def tapped(tensor: Any, listener: Listener) -> Any:
    """An equal tensor whose gradient, if it gets one, goes to `listener`."""
    if isinstance(tensor, Tracked):

        def pull_back(grad: Array) -> tuple[Array]:
            listener(grad)
            return (grad,)

        return Tracked(tensor.backend, tensor.value, (tensor,), pull_back)
    if framework_of(tensor) == "jax" and is_traced(tensor):
        return _jax_identity(listener)(tensor)
    if _takes_hooks(tensor):
        tensor.register_hook(listener)
    return tensor


def _takes_hooks(tensor: Any) -> bool:
    framework = framework_of(tensor)
    if framework not in ("torch", "paddle") or not sys.modules[framework].is_grad_enabled():
        return False
    return bool(tensor.requires_grad if framework == "torch" else not tensor.stop_gradient)


def _jax_identity(listener: Listener) -> Any:
    def backward(_: None, grad: Any) -> tuple[Any]:
        listener(grad)
        return (grad,)

    identity = sys.modules["jax"].custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), backward)
    return identity
