"""Makes a second derivative of a native kernel an error in a static Program.

Paddle marks the results of a custom backward operator as constants, so differentiating them again
would drop terms without a word, and it offers no setting for that. So its functions that build
gradients are wrapped. They pass every other operator through untouched.

The error comes when the Program runs and a gradient other than zero arrives. It cannot come
sooner, as `to_static` builds a backward pass even for a function that only returns a gradient.
"""

import functools
from collections.abc import Callable
from typing import Any

import paddle
from paddle.autograd import ir_backward
from paddle.base import core

_PREFIX = "custom_op.opspec_keep_"


def forbid() -> None:
    """Call this once, when the operators are registered."""
    has_vjp, with_gradients = ir_backward.op_has_vjp, ir_backward.get_grad_semantic_info
    ir_backward.op_has_vjp = lambda op: _is_our_backward(op) or has_vjp(op)
    ir_backward.get_grad_semantic_info = lambda op: (
        [True] * op.num_operands() if _is_our_backward(op) else with_gradients(op)
    )
    core.call_vjp = functools.partial(_gradients, core.call_vjp)


def _is_our_backward(op: Any) -> bool:
    return bool(op.name().startswith(_PREFIX) and op.name().endswith("_grad"))


def _gradients(call_vjp: Callable[..., Any], op: Any, *arguments: Any) -> Any:
    if not op.name().startswith(_PREFIX):
        return call_vjp(op, *arguments)
    if _is_our_backward(op):
        return _refusal(*arguments)
    gradients = call_vjp(op, *arguments)
    for group in gradients:
        for gradient in group:
            if gradient is not None:
                gradient.stop_gradient = False
    return gradients


def _refusal(inputs: Any, outputs: Any, grads: Any, stopped: Any) -> list[list[Any]]:
    """Zeros for each input, by way of an operator that fails unless zeros are right."""
    arriving = [(grad != 0).any().reshape([1]) for (grad,) in grads if grad is not None]
    (false,) = paddle._C_ops._run_custom_op("opspec_refuse", paddle.concat(arriving).any(0, True))
    return [
        [None if stop else paddle.zeros_like(x) + false.astype(x.dtype)]
        for (x,), (stop,) in zip(inputs, stopped, strict=True)
    ]
