"""Native kernels under Paddle's autograd."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle import Tensor

from opspec_native import calls
from opspec_native.calls import Launch
from opspec_paddle.backend.recompute import in_segment
from opspec_paddle.native import kernels as native_kernels


@dataclass
class _Record:
    """What passes between `apply` and its PyLayer, which takes and returns only live tensors."""

    call: Launch
    inputs: Sequence[Tensor]
    into: Tensor | None
    wanted: list[bool]
    anchor: Tensor | None = None  # stands for x in the graph, where only a detached y is kept
    outputs: Sequence[Any] = ()
    versions: list[int] = field(default_factory=list)


def _versions(tensors: Sequence[Tensor]) -> list[int]:
    return [0 if tensor is None else tensor.inplace_version for tensor in tensors]


@paddle.jit.marker.unified(for_sot=False, for_ast=True)  # type: ignore[untyped-decorator]
def apply(call: Launch, *inputs: Any) -> Sequence[Any]:
    """Any kernel's outputs. The first output of an op's forward kernel is differentiable.

    inplace_abn overwrites x in dygraph, unless x is strided or a leaf that needs a gradient.
    """
    if not paddle.in_dynamic_mode():
        return native_kernels.run(call, inputs)
    x = inputs[0]
    wanted = [paddle.is_grad_enabled() and t is not None and not t.stop_gradient for t in inputs]
    if call.kernel == "norm":
        wanted[3:] = False, False  # running statistics have no gradient
    in_place = calls.keeps_output(call) and x.is_contiguous() and not (wanted[0] and x.is_leaf)
    in_place = in_place and not in_segment()
    if not any(wanted):
        outputs = native_kernels.run(call, inputs, x if in_place else None)
        if in_place:
            x._bump_inplace_version()
        return outputs
    record = _Record(call, inputs, x if in_place else None, wanted)
    if wanted[0] and calls.keeps_output(call):
        record.anchor = _Tied.apply(lambda: paddle.zeros([]), x)
    live = _Layer.apply(record, *(t for t, needed in zip(inputs, wanted, strict=True) if needed))
    remaining = iter(live if isinstance(live, (tuple, list)) else (live,))
    outputs = [None if output is None else next(remaining, output) for output in record.outputs]
    record.versions = _versions(calls.kept(call, inputs, outputs))
    record.inputs = record.outputs = record.into = ()  # or backward would keep them all alive
    return outputs


def _detached(outputs: Sequence[Any]) -> tuple[Any, ...]:
    return outputs[0] if outputs[0] is None else outputs[0].detach(), *outputs[1:]


class _Tied(paddle.autograd.PyLayer):  # type: ignore[misc]
    """Makes a tensor depend on another, so that a second derivative finds it, and raises."""

    @staticmethod
    def forward(ctx: Any, make: Callable[[], Tensor], source: Tensor) -> Tensor:
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        raise NotImplementedError(calls.NO_SECOND_DERIVATIVE)


class _Layer(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, record: _Record, *needing_gradients: Any) -> Any:
        outputs = native_kernels.run(record.call, record.inputs, record.into)
        if record.into is not None and not record.wanted[0]:
            record.into._bump_inplace_version()  # Paddle does this for its own arguments
            outputs[0] = record.into.detach()
        ctx.record, record.outputs = record, outputs
        # y itself would hold its own graph, and Paddle would free neither unless backward ran.
        ctx.save_for_backward(*calls.kept(record.call, record.inputs, _detached(outputs)))
        if record.call.kernel in calls.DIFFERENTIABLE:
            return outputs[0]
        return tuple(output for output in outputs if output is not None)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        record = ctx.record
        if record.call.kernel not in calls.DIFFERENTIABLE:
            raise NotImplementedError(calls.NO_SECOND_DERIVATIVE)
        kept: Sequence[Any] = ctx.saved_tensor() if record.versions else ()
        # What `recompute` or a hook hands back is a new tensor, whose version may be lower.
        if any(now > then for now, then in zip(_versions(kept), record.versions, strict=True)):
            raise RuntimeError(
                "a tensor that a native op needs for backward was changed in place; "
                "inplace_abn needs its output, so write `y = y + shortcut`, not `y += shortcut`"
            )
        if record.anchor is not None and paddle.is_grad_enabled():
            kept = (_Tied.apply(kept[0].detach, record.anchor), *kept[1:])
        found = apply(calls.backward(record.call, record.wanted), grads[0], *kept)
        return tuple(found[slot] for slot, needed in enumerate(record.wanted) if needed)
