"""The `jax` and `jax-raw` backends. Their ops come from the folder `ops`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from opspec.adapter_kit.bindings import (
    Kernel,
    bindings_in,
    corrected_kernels,
    refusing,
    stock_kernels,
)
from opspec.ops import OPS
from opspec.runtime.methods import gradients_by_vjp
from opspec.spec.dtypes import FLOATS
from opspec.spec.op import Op
from opspec_jax.backend.base import Backend, keeping_float64
from opspec_jax.ops._shared import sums_in_float32

BINDINGS = bindings_in("opspec_jax.ops")
_REFUSALS = (NotImplementedError, ValueError, TypeError)


def _scoped(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with keeping_float64((args, kwargs)):
            return function(*args, **kwargs)

    return run


def _one_kernel(method: Kernel) -> Kernel:
    """Compile a method whole. Op by op, each of its primitives would compile by itself."""

    @functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
    def kernel(self: Backend, attrs: Any, padding_name: str | None, *arrays: Any) -> Any:
        return method(self, *arrays, **dict(attrs))

    def run(self: Backend, *arrays: Any, **attrs: Any) -> Any:
        # Paddings that differ only by name are equal, so the name is part of the key too.
        name = getattr(attrs.get("padding"), "name", None)
        with keeping_float64(arrays):
            return kernel(self, tuple(attrs.items()), name, *arrays)

    return run


def _forward(kernel: Kernel) -> Kernel:
    def method(self: Backend, *arrays: Any, **attrs: Any) -> Any:
        with jax.default_matmul_precision("high" if "tf32" in self.accuracy else "highest"):
            return kernel(*arrays, **attrs)

    return _one_kernel(method)


def _backward(op: Op) -> Kernel:
    """`vjp` of an op as one kernel. Called eagerly, `vjp` compiles three for each new shape."""
    return _one_kernel(
        lambda self, grad, *xs, **attrs: gradients_by_vjp(self, op.taking(len(xs)), grad, xs, attrs)
    )


class _Traceable(Backend):
    """What ops that are made of JAX's own functions get: `jit`."""

    dtypes: tuple[str, ...] = FLOATS
    graph_modes = ("jit",)

    def vjp(
        self, function: Callable[..., jax.Array], inputs: Sequence[jax.Array], grad: jax.Array
    ) -> Sequence[jax.Array]:
        with keeping_float64(inputs):
            return tuple(jax.vjp(function, *inputs)[1](grad))

    def value_and_grad(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _scoped(jax.value_and_grad(function, has_aux=True))

    def compile(self, function: Callable[..., Any], mode: str = "jit") -> Callable[..., Any]:
        # A fresh function object, as `jit` would reuse an earlier trace of the same one.
        return _scoped(jax.jit(lambda *args, **kwargs: function(*args, **kwargs)))


class JaxBackend(_Traceable):
    """JAX's own ops, corrected where they miss the spec."""

    name = "jax"


class RawJaxBackend(_Traceable):
    name = "jax-raw"
    vjp = refusing(_Traceable.vjp, _REFUSALS)


for _op in OPS.own:
    setattr(_Traceable, f"{_op}_grad", _backward(OPS[_op]))
for _op, _kernel in corrected_kernels(BINDINGS, sums_in_float32):
    setattr(JaxBackend, _op, _forward(_kernel))
for _op, _kernel in stock_kernels(BINDINGS).items():
    setattr(RawJaxBackend, _op, refusing(_forward(_kernel), _REFUSALS))
