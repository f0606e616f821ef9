"""inplace_abn from JAX's elementary ops, keeping only its output for backward."""

import functools
from typing import Any

import jax

from opspec.adapter_kit import composed
from opspec.adapter_kit.bindings import Binding, Missing
from opspec.adapter_kit.composed import Abn
from opspec_jax.backend.arrays import JAX
from opspec_jax.backend.varying import alike


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _keeps_output(plan: Abn, *arrays: jax.Array | None) -> Any:
    return plan.forward(JAX, *arrays)


def _forward(plan: Abn, *arrays: jax.Array | None) -> Any:
    y, mean, variance = plan.forward(JAX, *arrays)
    return (y, mean, variance), (y, arrays[1], arrays[2], variance)


def _backward(plan: Abn, kept: Any, grads: Any) -> Any:
    return *plan.backward(JAX, grads[0], *kept), None, None


_keeps_output.defvjp(_forward, _backward)


def inplace_abn(x: jax.Array, *others: jax.Array | None, **attrs: Any) -> Any:
    y, mean, variance = _keeps_output(Abn.of(attrs), *alike((x, *others)))
    old = (others[2], others[3])
    return y, *composed.running_statistics(JAX, x, old, (mean, variance), **attrs)


_NONE = Missing("JAX has no such op")
INPLACE_ABN = Binding("inplace_abn", _NONE, inplace_abn, own_halves=composed.WIDENS)
