"""Native kernels under torch's autograd, its compiler and its function transforms.

Eager calls use a plain `autograd.Function`, as a custom op costs several times more a call.
Anything that traces or intercepts tensors gets the custom op `opspec::kernel`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from opspec_native import calls
from opspec_native.calls import MAX_INPUTS, MAX_OUTPUTS, Launch
from opspec_torch.backend.checkpoints import in_segment
from opspec_torch.native import kernels as native_kernels

_PLAIN = (Tensor, torch.nn.Parameter, type(None))
_fingerprint = native_kernels.fingerprint
_any_requires_grad = torch._C._any_requires_grad  # type: ignore[attr-defined]


def apply(call: Launch, *inputs: Any) -> Sequence[Any]:
    """Any kernel's outputs. The first output of an op's forward kernel is differentiable.

    inplace_abn overwrites x in eager mode, unless autograd, a checkpoint or x's strides forbid it.
    """
    if forward_ad._current_level >= 0 and any(_may_have_tangent(t) for t in inputs):
        raise NotImplementedError(calls.NO_SECOND_DERIVATIVE)
    plan = None if is_special() else native_kernels.plan_for(call, inputs)
    if plan is None and _is_intercepted(inputs):
        return _apply_operator(call, inputs)
    return Eager(call, plan).outputs(*inputs)


class Eager:
    """A kernel call on real tensors. One with a plan serves every call of its signature."""

    __slots__ = ("call", "gradient_plans", "keeps_output", "record", "run")

    def __init__(self, call: Launch, plan: Any) -> None:
        self.call, self.keeps_output = call, calls.keeps_output(call)
        self.run = functools.partial(native_kernels.run, call) if plan is None else plan.run
        self.record = _Recorded.apply if plan is None else _record_plain
        self.gradient_plans: dict[bytes, Any] = {}

    def outputs(self, *inputs: Any) -> Sequence[Any]:
        records = torch.is_grad_enabled() and _any_requires_grad(*inputs)
        in_place = self.keeps_output and _may_overwrite(self.call, inputs[0], records)
        if not records:
            if in_place:
                torch.autograd.graph.increment_version(inputs[0])
            return self.run(inputs, inputs[0] if in_place else None)
        if self.call.kernel not in calls.DIFFERENTIABLE:
            return _apply_operator(self.call, inputs)  # so that differentiating an output raises
        others: list[Any] = []
        return self.record((self, in_place, others), *inputs), *others


def _may_have_tangent(tensor: Tensor | None) -> bool:
    if tensor is None:
        return False
    hidden = is_compiling() or _are_functorch_transforms_active()
    return hidden or forward_ad.unpack_dual(tensor).tangent is not None


def is_special(forward_mode: bool = True) -> bool:
    """Whether anything traces or transforms torch's calls just now."""
    return (
        is_compiling()
        or _are_functorch_transforms_active()
        or _len_torch_dispatch_stack() > 0
        or _is_tracing()
        or (forward_mode and forward_ad._current_level >= 0)
    )


def _is_intercepted(inputs: Sequence[Any]) -> bool:
    watched = is_special(forward_mode=False)
    return watched or inputs[0].is_meta or any(type(t) not in _PLAIN for t in inputs)


def _may_overwrite(call: Launch, x: Tensor, records: bool) -> bool:
    # Autograd refuses these only after the kernel has run. It allows some views, but then copies.
    if records and (x._is_view() or (x.is_leaf and x.requires_grad)):
        return False
    if x.is_inference() and not torch.is_inference_mode_enabled():
        return False
    return native_kernels.can_overwrite(call, x) and not in_segment()


class _Recorded(torch.autograd.Function):
    """Returns the first output and leaves the rest, which have no gradient, in `others`."""

    @staticmethod
    def forward(ctx: Any, how: tuple[Eager, bool, list[Any]], *inputs: Any) -> Any:
        eager, in_place, others = how
        outputs = eager.run(inputs, inputs[0] if in_place else None)
        if in_place:
            ctx.mark_dirty(inputs[0])
        ctx.eager = eager
        ctx.save_for_backward(*calls.kept(eager.call, inputs, outputs))
        others += outputs[1:]
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        # Checkpointing lets the saved tensors be read only once.
        eager, wanted, inputs = ctx.eager, ctx.needs_input_grad, (*grads, *ctx.saved_tensors)
        key = None if is_special() or torch.is_grad_enabled() else _fingerprint(inputs, wanted)
        plan = key and eager.gradient_plans.get(key)
        if not plan:
            call = calls.backward(eager.call, wanted[1:])
            if key:
                eager.gradient_plans[key] = native_kernels.plan_for(call, inputs)
        found = plan.run(inputs, None) if plan else apply(call, *inputs)
        return (None, *found, None, None)[: len(wanted)]


# `Function.apply` without its Python part, which does nothing for plain tensors.
_record_plain = super(torch.autograd.Function, _Recorded).apply  # type: ignore[attr-defined]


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
        ctx.call = call
        ctx.save_for_backward(*calls.kept(call, inputs[4:], output))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        if ctx.call.kernel not in calls.DIFFERENTIABLE:
            raise NotImplementedError(calls.NO_SECOND_DERIVATIVE)
        wanted = ctx.needs_input_grad[4:]
        found: Sequence[Any] = ()
        if grads[0] is not None:
            found = apply(calls.backward(ctx.call, wanted), grads[0], *ctx.saved_tensors)
        return (*[None] * 4, *found, *[None] * len(wanted))[: len(ctx.needs_input_grad)]


operator.register_autograd(_Transformable.backward, setup_context=_Transformable.setup_context)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _differentiable_operator(*arguments: Any) -> Any:
    if _are_functorch_transforms_active():
        return _Transformable.apply(*arguments)  # type: ignore[no-untyped-call]
    return operator(*arguments)


def _apply_operator(call: Launch, inputs: Sequence[Any]) -> list[Any]:
    padded = (*inputs, *[None] * (MAX_INPUTS - len(inputs)))
    outputs = _differentiable_operator(call.kernel, call.ints, call.floats, call.skip, *padded)
    specs = calls.output_specs(call, native_kernels.specs_of(inputs))
    return [None if spec is None else outputs[slot] for slot, spec in enumerate(specs)]
