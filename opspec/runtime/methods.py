"""The one place that calls a backend's op and gradient methods."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from opspec.errors import Unsupported
from opspec.runtime.backend import Backend
from opspec.spec.op import Attrs, Op


def offers(backend: Backend, method: str) -> bool:
    return callable(getattr(backend, method, None))


def has_gradient(backend: Backend, op: Op) -> bool:
    return offers(backend, f"{op.name}_grad") or offers(backend, "vjp")


def op_forward(backend: Backend, op: Op, tensors: Sequence[Any], attrs: Attrs) -> Any:
    """What the backend's method returns for a valid call."""
    method = getattr(backend, op.name, None)
    if method is None:
        raise Unsupported(f"backend {backend.name!r} has no {op.name}")
    if op.added:
        tensors, attrs = _without_unused(method, op, tensors, attrs)
    return method(*tensors, **attrs)


def op_gradients(
    backend: Backend,
    op: Op,
    grad: Any,
    tensors: Sequence[Any],
    attrs: Attrs,
) -> tuple[Any, ...]:
    """One gradient for each of `op.differentiable`, None where the input is absent."""
    if not has_gradient(backend, op):
        raise Unsupported(f"backend {backend.name!r} has neither {op.name}_grad nor vjp")
    if (method := getattr(backend, f"{op.name}_grad", None)) is None:
        return gradients_by_vjp(backend, op, grad, tensors, attrs)
    if op.added:
        tensors, attrs = _without_unused(method, op, tensors, attrs, grad)
    given = [name for name in op.inputs[: len(tensors)] if name in op.differentiable]
    return _for_each_input(op, f"{op.name}_grad", given, method(grad, *tensors, **attrs))


def gradients_by_vjp(
    backend: Backend,
    op: Op,
    grad: Any,
    tensors: Sequence[Any],
    attrs: Attrs,
    forward: Callable[..., Any] | None = None,
    wanted: Sequence[str] | None = None,
) -> tuple[Any, ...]:
    """`forward` stands in for the op's method. Inputs that are not `wanted` are constants."""
    tensors, attrs = op.completed(tensors, attrs)
    named = dict(zip(op.inputs, tensors, strict=True))
    present = [name for name in wanted or op.differentiable if named[name] is not None]

    def first_output(*values: Any) -> Any:
        arguments = tuple((named | dict(zip(present, values, strict=True))).values())
        result = forward(*arguments) if forward else op_forward(backend, op, arguments, attrs)
        return op.name_outputs(result)["y"]

    inputs = tuple(named[name] for name in present)
    return _for_each_input(op, "vjp", present, backend.vjp(first_output, inputs, grad))


def _without_unused(
    method: Callable[..., Any], op: Op, tensors: Sequence[Any], attrs: Attrs, *grad: Any
) -> tuple[Sequence[Any], Attrs]:
    """Leave out each of `op.added` that asks for nothing new, as an older method lacks it."""
    count = len(tensors)
    while tensors[count - 1] is None and op.inputs[count - 1] in op.added:
        count -= 1
    attrs = {key: x for key, x in attrs.items() if key not in op.added or x != op.added[key]}
    if used := [name for name in (*op.inputs[:count], *attrs) if name in op.added]:
        try:
            inspect.signature(method).bind(*grad, *tensors[:count], **attrs)
        except TypeError as error:
            raise Unsupported(f"its {op.name} does not take {' and '.join(used)}") from error
    return tensors[:count], attrs


def _for_each_input(op: Op, method: str, names: Sequence[str], gradients: Any) -> tuple[Any, ...]:
    if not isinstance(gradients, (tuple, list)) or len(gradients) != len(names):
        got = len(gradients) if isinstance(gradients, (tuple, list)) else type(gradients).__name__
        wanted = ", ".join(names)
        raise TypeError(
            f"{method} must return a tuple with an entry for each of {wanted}; got {got}"
        )
    found = dict(zip(names, gradients, strict=True))
    return tuple(found.get(name) for name in op.differentiable)
