"""Calls of a signature that has run before, with as little Python as autograd allows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from opspec_native import calls
from opspec_native.calls import MAX_OUTPUTS, Launch
from opspec_native.library import native
from opspec_native.ops import norm_result
from opspec_torch.native import autograd as native_autograd
from opspec_torch.native import kernels as native_kernels

# Each answers so while nothing intercepts or transforms torch's calls.
_UNWATCHED: list[tuple[Callable[[], object], object]] = [
    (torch._C._are_functorch_transforms_active, False),
    (torch._C._len_torch_dispatch_stack, 0),
    (functools.partial(getattr, forward_ad, "_current_level"), -1),
]
_BACKWARD = native_kernels.reader([*_UNWATCHED, (torch.is_grad_enabled, False)])
fingerprint = native_kernels.reader(
    [*_UNWATCHED, (torch._C._is_tracing, False), (torch._C._is_any_autocast_enabled, False)]
).fingerprint


def shortcut(call: Launch, inputs: tuple[Any, ...]) -> Callable[..., Any] | None:
    """A function from tensors with the fingerprint of these to the op's result."""
    if (plan := native_kernels.plan_for(call, inputs)) is None:
        return None
    if call.kernel == "norm":
        return lambda *ts: norm_result(call, ts, native_autograd.apply_eagerly(call, plan, ts))
    return _function_for(call, plan, len(inputs))


def _function_for(call: Launch, plan: Any, count: int) -> Callable[..., Any]:
    def plan_backward(inputs: tuple[Any, ...], wanted: Sequence[bool]) -> Any:
        return native_kernels.plan_for(calls.backward(call, wanted), inputs)

    def run_backward(inputs: Sequence[Any], wanted: Sequence[bool]) -> tuple[Any, ...]:
        return tuple(native_autograd.apply(calls.backward(call, wanted), *inputs))

    kept = calls.kept(call, range(count), range(count, count + MAX_OUTPUTS))
    passes = native.Passes(plan, kept, _BACKWARD, plan_backward, run_backward)

    class Native(torch.autograd.Function):
        forward = staticmethod(passes.forward)

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> Any:  # for compiled autograd to trace
            return run_backward((*grads, *ctx.saved_tensors), ctx.needs_input_grad)

    # torch wraps both passes in Python that does nothing for plain tensors.
    Native._backward_cls.apply = native.as_method(passes.backward)  # type: ignore[attr-defined]
    record: Callable[..., Any] = super(torch.autograd.Function, Native).apply
    return record
