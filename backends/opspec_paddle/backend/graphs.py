"""Paddle's graph modes: a static Program run by an Executor, and `to_static`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import paddle
from paddle import Tensor

import opspec
from opspec.adapter_kit.flat_call import FlatCall
from opspec.ops import OPS
from opspec.runtime.frameworks import framework_of
from opspec.runtime.trees import leaves

# While a Program is built: each dygraph tensor that it closes over, and that tensor's input.
_captures: ContextVar[list[tuple[Any, Any]] | None] = ContextVar("captures", default=None)


def trace_without_rewriting() -> None:
    """Have `to_static` run our ops as they are, which branch on shapes alone."""
    for name in OPS:
        paddle.jit.not_to_static(getattr(opspec, name))
        paddle.jit.not_to_static(getattr(opspec.Ops, name))


def captured(tensor: Tensor) -> Tensor:
    """`tensor`, or the input that feeds it if a Program being built closes over it."""
    captures = _captures.get()
    if captures is None or not isinstance(tensor, paddle.Tensor):
        return tensor
    value = paddle.static.data(f"captured{len(captures)}", tensor.shape, tensor.dtype)
    captures.append((tensor, value))
    return value


def compiled(function: Callable[..., Any], mode: str, batched: Sequence[int]) -> Callable[..., Any]:
    graphs: dict[Any, tuple[FlatCall, Callable[..., Any]]] = {}

    def run(*args: Any, **kwargs: Any) -> Any:
        if not paddle.in_dynamic_mode():  # already inside a graph
            return function(*args, **kwargs)
        call = FlatCall(function, args, kwargs)
        open_batch = [
            position in batched and leaf.ndim > 0
            for position, argument in enumerate((*args, kwargs))
            for leaf in leaves(argument)
            if framework_of(leaf) is not None
        ]
        specs = [
            ((-1, *tensor.shape[1:]) if unknown else tuple(tensor.shape), tensor.dtype)
            for tensor, unknown in zip(call.tensors, open_batch, strict=True)
        ]
        key = (call.key(), *specs)
        if key not in graphs:
            graphs[key] = call, (_Program if mode == "static" else _to_static)(call, specs)
        traced, graph = graphs[key]
        return traced.result(graph(*call.tensors))

    return run


def _to_static(call: FlatCall, specs: list[Any]) -> Callable[..., Any]:
    def entry(tensors: list[Any]) -> list[Any]:
        return call(*tensors)

    inputs = [paddle.static.InputSpec(shape, dtype) for shape, dtype in specs]
    graph = paddle.jit.to_static(
        paddle.jit.not_to_static(entry), input_spec=[inputs], full_graph=True, backend=None
    )

    def run(*tensors: Any) -> Any:
        outputs = graph([_dense(tensor) for tensor in tensors])
        return outputs if isinstance(outputs, (list, tuple)) else [outputs]

    return run


def _dense(tensor: Tensor) -> Tensor:
    # `contiguous` changes the view that it is called on.
    return tensor if tensor.is_contiguous() else tensor.detach().contiguous()


@contextmanager
def _static_mode() -> Iterator[None]:
    paddle.enable_static()
    try:
        yield
    finally:
        paddle.disable_static()


class _Program:
    def __init__(self, call: FlatCall, specs: list[Any]) -> None:
        self.program, self.scope = paddle.static.Program(), paddle.static.Scope()
        self.captures: list[tuple[Any, Any]] = []
        token = _captures.set(self.captures)
        try:
            with _static_mode(), paddle.static.program_guard(self.program, paddle.static.Program()):
                self.inputs = [paddle.static.data(f"x{i}", *spec) for i, spec in enumerate(specs)]
                # A copy, as the Executor may reuse the memory of a fetched intermediate.
                self.outputs = [paddle.assign(captured(out)) for out in call(*self.inputs)]
        finally:
            _captures.reset(token)
        self.executor = paddle.static.Executor(call.tensors[0].place if call.tensors else None)

    def __call__(self, *tensors: Any) -> list[Any]:
        pairs = [*zip(tensors, self.inputs, strict=True), *self.captures]
        # Clones, as the Program may work in place on what it is fed.
        held = {value.name: _dense(tensor).detach().clone() for tensor, value in pairs}
        feed = {name: tensor.get_tensor() for name, tensor in held.items()}
        with _static_mode():
            results = self.executor.run(
                self.program, feed, self.outputs, scope=self.scope, return_numpy=False
            )
        return [paddle.Tensor(result).clone() for result in results]
