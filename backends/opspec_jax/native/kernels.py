"""Native kernels as XLA custom calls, and their reverse-mode rule."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from opspec.spec.dtypes import numpy_dtype
from opspec_jax.backend.varying import alike
from opspec_native import calls
from opspec_native.calls import MAX_INPUTS, Launch
from opspec_native.library import REINSTALL, native

_TARGET = "opspec_kernel"

if not native.xla_handlers():
    raise ImportError(
        f"opspec was built without jaxlib's headers, so it has no XLA handler. Run `{REINSTALL}`"
    )


@functools.cache
def _register() -> str:
    """Returns the device whose scratch memory calls must provide."""
    # Starting the backend first keeps a refused handler from stopping JAX itself.
    on_gpu = jax.default_backend() == "gpu"
    handlers = native.xla_handlers()
    jax.ffi.register_ffi_target(_TARGET, handlers["cpu"], platform="cpu")
    if not on_gpu or native.cuda_status() == "not built":
        return "cpu"
    jax.ffi.register_ffi_target(_TARGET, handlers["cuda"], platform="CUDA")
    return "cuda"


def run(call: Launch, inputs: Sequence[Any], overwrite: bool = False) -> tuple[Any, ...]:
    """Run any kernel, with no gradient.

    With `overwrite`, XLA gives the first input's buffer to the first output. It copies the input
    first if anything still needs it, as the caller of a function does unless it donates it.
    """
    traced = isinstance(inputs[0], jax.core.Tracer)
    outputs: tuple[Any, ...] = _custom_call(call, overwrite and traced, *inputs)
    return outputs


@functools.partial(jax.jit, static_argnums=(0, 1))  # an un-jitted custom call is slow
def _custom_call(call: Launch, overwrite: bool, *inputs: Any) -> tuple[Any, ...]:
    given = [None if array is None else (array.shape, array.dtype.name) for array in inputs]
    specs = calls.output_specs(call, given)
    types = [jax.ShapeDtypeStruct(spec[0], numpy_dtype(spec[1])) for spec in specs if spec]
    if _register() == "cuda" and call.kernel[:6] != "conv2d":
        types.append(jax.ShapeDtypeStruct((native.scratch_bytes(*call, given, "cuda"),), np.uint8))
    present = [*given, *[None] * (MAX_INPUTS - len(given)), *specs]
    results = jax.ffi.ffi_call(
        _TARGET,
        types,
        vmap_method="broadcast_all" if call.kernel.startswith("hswish") else "sequential",
        input_output_aliases={0: 0} if overwrite else None,
    )(
        *(array for array in inputs if array is not None),
        kernel=call.kernel,
        ints=np.array(call.ints, np.int64),
        floats=np.array(call.floats, np.float64),
        skip=np.int64(call.skip),
        slots=np.int64(sum(1 << slot for slot, spec in enumerate(present) if spec)),
    )
    # Under `shard_map`, a custom call forgets that its results differ between shards.
    remaining = iter(alike((*inputs, *results))[len(inputs) :])
    return tuple(None if spec is None else next(remaining) for spec in specs)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def apply(call: Launch, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A forward kernel's outputs, the first one differentiable."""
    return run(call, inputs, calls.keeps_output(call))


def _forward(call: Launch, primals: tuple[Any, ...]) -> Any:
    inputs = [None if primal is None else primal.value for primal in primals]
    outputs = run(call, inputs, calls.keeps_output(call))
    # Residuals hold arrays only, so which gradients are wanted is told by their structure.
    wanted = [() if primal is not None and primal.perturbed else None for primal in primals]
    return outputs, (calls.kept(call, inputs, outputs), wanted)


def _backward(call: Launch, residuals: Any, grads: Sequence[Any]) -> Any:
    kept, marks = residuals
    wanted = [mark is not None for mark in marks]
    found: tuple[Any, ...] = ()
    if any(wanted[:3]) and not isinstance(grads[0], SymbolicZero):
        found = run(calls.backward(call, wanted), (grads[0], *kept))
    return ((*found, *[None] * len(wanted))[: len(wanted)],)


apply.defvjp(_forward, _backward, symbolic_zeros=True)
