"""Recognise the frameworks' tensors without importing any framework."""

import sys
from typing import Any

import numpy as np


def framework_of(value: Any) -> str | None:
    """ "numpy", "torch", "paddle" or "jax", or None for anything else."""
    # torch comes first: its compiler traces this function and cannot follow the other checks.
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return "torch"
    if isinstance(value, (np.ndarray, np.generic)):
        return "numpy"
    jax = sys.modules.get("jax")
    if jax is not None and isinstance(value, jax.Array):
        return "jax"
    paddle = sys.modules.get("paddle")
    if paddle is not None and isinstance(value, (paddle.Tensor, paddle.pir.Value)):
        return "paddle"
    return None


def is_traced(value: Any) -> bool:
    """Whether `value` stands for data that is not there yet, as inside a graph being built."""
    framework = framework_of(value)
    if framework == "torch":
        torch = sys.modules["torch"]
        return bool(
            torch.compiler.is_compiling()
            or value.is_meta
            or torch._subclasses.fake_tensor.is_fake(value)
            or torch._C._functorch.is_functorch_wrapped_tensor(value)
        )
    if framework == "jax":
        return isinstance(value, sys.modules["jax"].core.Tracer)
    if framework == "paddle":
        return isinstance(value, sys.modules["paddle"].pir.Value)
    return False


def constant_like(value: Any, tensor: Any) -> Any:
    """A Python number in a form that keeps its digits and the dtype in arithmetic on `tensor`."""
    if not isinstance(value, (int, float)):
        return value
    framework = framework_of(tensor)
    if framework == "numpy":
        return tensor.dtype.type(value)  # a Python float would widen bfloat16
    if framework == "paddle":
        # A static Program rounds Python numbers to float32, and divides by multiplying.
        return sys.modules["paddle"].full([], value, tensor.dtype)
    return value
