"""inplace_abn from torch's elementary ops, keeping only its output for backward."""

from typing import Any

import torch
from torch import Tensor

from opspec.adapter_kit import composed
from opspec.adapter_kit.bindings import Binding, Missing
from opspec.adapter_kit.composed import Abn, Activation
from opspec.spec.layout import other_axes
from opspec_torch.backend.arrays import TORCH


class _KeepsOutput(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Any:
        y, mean, variance = _plan(arguments).forward(TORCH, *arguments[:5])
        return y, mean.clone(), variance.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.plan = _plan(inputs)
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(output[0], inputs[1], inputs[2], output[2])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        y, weight, bias, variance = ctx.saved_tensors
        grad = torch.zeros_like(y) if grads[0] is None else grads[0]
        plan: Abn = ctx.plan
        dx, dweight, dbias = plan.backward(TORCH, grad, y, weight, bias, variance)
        if grads[2] is not None and plan.training:  # only a second derivative gets here
            unit, _ = plan.recover(TORCH, grad, y, weight, bias)
            count = TORCH.count(y, other_axes(y.dim(), plan.layout))
            gain = 2 * grads[2] * (variance + plan.eps).sqrt() / count
            dx = dx + composed.affine(unit, gain, None, None, plan.layout).to(dx.dtype)
        return dx, dweight, dbias, *[None] * 7


def _plan(arguments: Any) -> Abn:
    training, eps, layout, activation, parameter = arguments[5:]
    return Abn(training, eps, layout, Activation(activation, parameter))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _apply(*arguments: Any) -> Any:
    return _KeepsOutput.apply(*arguments)  # type: ignore[no-untyped-call]


def inplace_abn(x: Tensor, *others: Tensor | None, **attrs: Any) -> Any:
    used = [attrs[name] for name in ("training", "eps", "layout", "activation", "activation_param")]
    y, mean, variance = _apply(x, *others, *used)
    old = (others[2], others[3])
    return y, *composed.running_statistics(TORCH, x, old, (mean, variance), **attrs)


_NONE = Missing("torch has no such op; the recorder watches our own layers")
INPLACE_ABN = Binding("inplace_abn", _NONE, inplace_abn, _NONE, composed.WIDENS)
