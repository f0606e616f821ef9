"""A call's two passes as functions of the backend's tensors, for one op or for a chain."""

from collections.abc import Callable, Sequence
from typing import Any

from opspec import Backend, Unsupported
from opspec.adapter_kit.autodiff import OPAQUE
from opspec.ops import OPS
from opspec.runtime.frameworks import is_followed
from opspec.runtime.methods import (
    gradients_by_vjp,
    has_gradient,
    offers,
    op_forward,
    op_gradients,
)
from opspec.spec.call import Call
from opspec.spec.chain import Chain, Stage, Values
from opspec_conformance.engine.reuse import Inapplicable

Function = Callable[..., Any]


def require_methods(backend: Backend, call: Call) -> None:
    for op in call.ops:
        if not offers(backend, op.name):
            refusal = Inapplicable if isinstance(call.op, Chain) else Unsupported
            raise refusal(f"no {op.name} method")
    if call.wanted is not None and not offers(backend, "vjp"):
        raise Inapplicable("only vjp can be asked for some of the gradients")


def differentiates(backend: Backend, call: Call) -> bool:
    return call.grad is not None and all(has_gradient(backend, op) for op in call.ops)


def uses_vjp(backend: Backend, call: Call) -> bool:
    own = all(offers(backend, f"{op.name}_grad") for op in call.ops)
    chosen = call.wanted is not None or isinstance(call.op, Chain)
    return offers(backend, "vjp") and (chosen or not own)


def forward_pass(backend: Backend, call: Call) -> Function:
    op, attrs = call.op, call.attrs
    if isinstance(op, Chain):
        return lambda *tensors: op.returned(_through(backend, op, tensors, eager=not call.mode))
    return lambda *tensors: op_forward(backend, op, tensors, attrs)


def backward_pass(backend: Backend, call: Call, forward: Function | None) -> Function:
    """Takes the incoming gradient and the inputs. `forward` stands in for the op under `vjp`."""
    op, attrs, wanted = call.op, call.attrs, call.wanted
    if uses_vjp(backend, call):
        inner = forward or forward_pass(backend, call)
        return lambda grad, *xs: gradients_by_vjp(backend, op, grad, xs, attrs, inner, wanted)
    if isinstance(op, Chain):
        return lambda grad, *tensors: _back_through(backend, op, grad, tensors)
    return lambda grad, *tensors: op_gradients(backend, op, grad, tensors, attrs)


def _through(backend: Backend, chain: Chain, tensors: Sequence[Any], eager: bool = False) -> Values:
    def apply(stage: Stage, given: list[Any]) -> Any:
        result = op_forward(backend, stage.op, given, stage.attrs)
        # One op that hides from autodiff would leave the chain a part of its gradient.
        if (
            eager
            and any(map(is_followed, given))
            and not is_followed(stage.outputs(result)[stage.name])
        ):
            raise Unsupported(OPAQUE)
        return result

    return chain.values(tensors, apply)


def _back_through(backend: Backend, chain: Chain, grad: Any, tensors: Sequence[Any]) -> Any:
    values = _through(backend, chain, tensors) | dict(zip(chain.inputs, tensors, strict=True))

    def pull(stage: Stage, incoming: Any) -> Any:
        return op_gradients(backend, stage.op, incoming, stage.given(values), stage.attrs)

    found = chain.gradients(grad, pull, lambda *two: op_forward(backend, OPS["add"], two, {}))
    return tuple(found[name] for name in chain.differentiable)
