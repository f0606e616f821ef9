"""Native kernels under torch's autograd, its compiler and its function transforms.

Eager calls use a plain `autograd.Function`, as a custom op costs several times more a call.
Anything that traces or intercepts tensors gets the custom op `opspec::kernel`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from opspec_native import calls
from opspec_native.calls import MAX_INPUTS, MAX_OUTPUTS, Launch
from opspec_torch.backend.checkpoints import in_segment
from opspec_torch.native import kernels as native_kernels

_PLAIN = (Tensor, torch.nn.Parameter, type(None))
_any_requires_grad = torch._C._any_requires_grad


def apply(call: Launch, *inputs: Any) -> Sequence[Any]:
    """Any kernel's outputs. The first output of an op's forward kernel is differentiable.

    inplace_abn overwrites x in eager mode, unless autograd, a checkpoint or x's strides forbid it.
    """
    if forward_ad._current_level >= 0 and any(_may_have_tangent(t) for t in inputs):
        raise NotImplementedError(calls.NO_SECOND_DERIVATIVE)
    plan = None if _is_watched() else native_kernels.plan_for(call, inputs)
    if plan is None and _is_intercepted(inputs):
        return _apply_operator(call, inputs)
    return apply_eagerly(call, plan, inputs)


def apply_eagerly(call: Launch, plan: Any, inputs: tuple[Any, ...]) -> Sequence[Any]:
    """`apply` on real tensors that nothing intercepts. The plan may be None."""
    run = functools.partial(native_kernels.run, call) if plan is None else plan.run
    records = torch.is_grad_enabled() and _any_requires_grad(*inputs)
    in_place = calls.keeps_output(call) and _may_overwrite(call, inputs[0], records)
    if not records:
        if in_place:
            torch.autograd.graph.increment_version(inputs[0])
        return run(inputs, inputs[0] if in_place else None)
    if call.kernel not in calls.DIFFERENTIABLE:
        return _apply_operator(call, inputs)  # so that differentiating any of its outputs raises
    others: list[Any] = []
    record: Any = _Eager.apply if plan is None else _record_plain
    return record((call, run, in_place, others), *inputs), *others


def _may_have_tangent(tensor: Tensor | None) -> bool:
    if tensor is None:
        return False
    hidden = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    return hidden or forward_ad.unpack_dual(tensor).tangent is not None


def _is_watched() -> bool:
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )


def _is_intercepted(inputs: Sequence[Any]) -> bool:
    return (
        _is_watched()
        or inputs[0].is_meta
        or torch._C._functorch.is_legacy_batchedtensor(inputs[0])  # as `is_grads_batched` makes
        or any(type(t) not in _PLAIN for t in inputs)
    )


def _may_overwrite(call: Launch, x: Tensor, records: bool) -> bool:
    # Autograd refuses these only after the kernel has run. It allows some views, but then copies.
    if records and (x._is_view() or (x.is_leaf and x.requires_grad)):
        return False
    if x.is_inference() and not torch.is_inference_mode_enabled():
        return False
    return native_kernels.can_overwrite(call, x) and not in_segment()


def _remember(ctx: Any, call: Launch, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    ctx.call = call
    ctx.save_for_backward(*calls.kept(call, inputs, outputs))


def _input_gradients(ctx: Any, grad: Tensor | None, leading: int) -> tuple[Any, ...]:
    """One entry for each argument: `leading` attributes, then the tensors."""
    if ctx.call.kernel not in calls.DIFFERENTIABLE:
        raise NotImplementedError(calls.NO_SECOND_DERIVATIVE)
    wanted = ctx.needs_input_grad[leading:]
    found = (
        () if grad is None else apply(calls.backward(ctx.call, wanted), grad, *ctx.saved_tensors)
    )
    return (*[None] * leading, *found, *[None] * len(wanted))[: len(ctx.needs_input_grad)]


class _Eager(torch.autograd.Function):
    """Returns the first output and leaves the rest, which have no gradient, in `others`."""

    @staticmethod
    def forward(ctx: Any, how: tuple[Launch, Any, bool, list[Any]], *inputs: Any) -> Any:
        call, run, in_place, others = how
        outputs = run(inputs, inputs[0] if in_place else None)
        if in_place:
            ctx.mark_dirty(inputs[0])
        _remember(ctx, call, inputs, outputs)
        others += outputs[1:]
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return _input_gradients(ctx, grads[0], 1)


# `Function.apply` without its Python part, which does nothing for plain tensors.
_record_plain = super(torch.autograd.Function, _Eager).apply


def _all_slots(outputs: Sequence[Any], like: Tensor) -> tuple[Tensor, ...]:
    """An operator returns a fixed number of tensors, so an absent one is empty."""
    padded = (*outputs, *[None] * (MAX_OUTPUTS - len(outputs)))
    return tuple(like.new_empty(0) if output is None else output for output in padded)


def _call_of(kernel: str, ints: Sequence[int], floats: Sequence[float], skip: int) -> Launch:
    return Launch(kernel, tuple(ints), tuple(floats), skip)


@torch.library.custom_op(
    "opspec::kernel",
    mutates_args=(),
    schema="(str kernel, SymInt[] ints, float[] floats, int skip, "
    + ", ".join(f"Tensor? input{slot}" for slot in range(MAX_INPUTS))
    + f") -> ({', '.join(['Tensor'] * MAX_OUTPUTS)})",
)
def operator(*arguments: Any) -> tuple[Tensor, ...]:
    return _all_slots(native_kernels.run(_call_of(*arguments[:4]), arguments[4:]), arguments[4])


@operator.register_fake
def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    outputs = native_kernels.allocate(_call_of(*arguments[:4]), arguments[4:])
    return _all_slots(outputs, arguments[4])


@operator.register_vmap
def _one_at_a_time(info: Any, axes: Sequence[Any], *arguments: Any) -> Any:
    def item(i: int) -> list[Any]:
        pairs = zip(arguments, axes, strict=True)
        return [value.select(axis, i) if isinstance(axis, int) else value for value, axis in pairs]

    results = zip(*(operator(*item(i)) for i in range(info.batch_size)), strict=True)
    return tuple(torch.stack(parts) for parts in results), (0,) * MAX_OUTPUTS


class _Transformable(torch.autograd.Function):
    """The operator's gradient, in the form that `torch.func` can also transform."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        return operator(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        call = _call_of(*inputs[:4])
        if call.kernel in calls.DIFFERENTIABLE:
            ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)
        _remember(ctx, call, inputs[4:], output)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return _input_gradients(ctx, grads[0], 4)


operator.register_autograd(_Transformable.backward, setup_context=_Transformable.setup_context)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _differentiable_operator(*arguments: Any) -> Any:
    if torch._C._are_functorch_transforms_active():
        return _Transformable.apply(*arguments)  # type: ignore[no-untyped-call]
    return operator(*arguments)


def _apply_operator(call: Launch, inputs: Sequence[Any]) -> list[Any]:
    padded = (*inputs, *[None] * (MAX_INPUTS - len(inputs)))
    outputs = _differentiable_operator(call.kernel, call.ints, call.floats, call.skip, *padded)
    specs = calls.output_specs(call, native_kernels.specs_of(inputs))
    return [None if spec is None else outputs[slot] for slot, spec in enumerate(specs)]
