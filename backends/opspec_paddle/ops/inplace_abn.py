"""inplace_abn from Paddle's elementary ops, keeping only its output for backward."""

from typing import Any

import paddle
from paddle import Tensor
from paddle.jit.dy2static.py_layer import StaticPyLayerContext

from opspec.adapter_kit import composed
from opspec.adapter_kit.bindings import Binding, Missing
from opspec.adapter_kit.composed import Abn
from opspec_paddle.backend.arrays import PADDLE
from opspec_paddle.ops.batch_norm import KEEPS_STATE, of_empty_batch


def _forward(ctx: Any, plan: Abn, present: list[bool], *tensors: Tensor) -> Any:
    given = iter(tensors)
    x, weight, bias, *running = (next(given) if there else None for there in present)
    y, mean, variance = plan.forward(PADDLE, x, weight, bias, *running)
    mean, variance = paddle.assign(mean), paddle.assign(variance)
    ctx.save_for_backward(y, variance, *(t for t in (weight, bias) if t is not None))
    ctx.plan, ctx.present = plan, present
    ctx.wanted = [not tensor.stop_gradient for tensor in tensors]
    return y, mean, variance


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    y, variance, *parameters = ctx.saved_tensor()  # once: `recompute` allows no more
    if paddle.in_dynamic_mode() and y.inplace_version > ctx.version:  # PyLayer does not check this
        raise RuntimeError("inplace_abn's output was changed in place before backward")
    given = iter(parameters)
    weight, bias = (next(given) if there else None for there in ctx.present[1:3])
    found = (*ctx.plan.backward(PADDLE, grad, y, weight, bias, variance), None, None)
    found = tuple(item for item, there in zip(found, ctx.present, strict=True) if there)
    return tuple(item if wanted else None for item, wanted in zip(found, ctx.wanted, strict=True))


class _KeepsOutput(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        outputs = _forward(ctx, *arguments)
        ctx.version = outputs[0].inplace_version
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Any) -> Any:
        return _backward(ctx, grad)


def inplace_abn(x: Tensor, weight: Tensor, bias: Tensor, *running: Tensor, **attrs: Any) -> Any:
    if 0 in x.shape:
        return of_empty_batch(x, weight, bias, *running)
    plan = Abn.of(attrs)
    statistics = [None if plan.training else PADDLE.detach(old) for old in running]
    inputs = (x, weight, bias, *statistics)
    present, tensors = [t is not None for t in inputs], [t for t in inputs if t is not None]
    if paddle.in_dynamic_mode():
        y, mean, variance = _KeepsOutput.apply(plan, present, *tensors)
    else:
        ctx = StaticPyLayerContext()
        y, mean, variance = paddle.static.nn.static_pylayer(
            lambda *values: _forward(ctx, plan, present, *values),
            tensors,
            lambda grad, *_: _backward(ctx, grad),
        )
    old, batch = (running[0], running[1]), (PADDLE.detach(mean), PADDLE.detach(variance))
    return y, *composed.running_statistics(PADDLE, x, old, batch, **attrs)


_NONE = Missing("Paddle has no such op; the recorder watches our own layers")
INPLACE_ABN = Binding("inplace_abn", _NONE, inplace_abn, _NONE, composed.WIDENS, KEEPS_STATE)
