"""The `paddle` and `paddle-raw` backends. Their ops come from the folder `ops`."""

from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from opspec.adapter_kit.autodiff import or_zeros
from opspec.adapter_kit.bindings import bindings_in, corrected_kernels, refusing, stock_kernels
from opspec.runtime.frameworks import framework_of
from opspec.runtime.trees import leaves, tree_map, with_leaves
from opspec.spec.dtypes import FLOATS
from opspec_paddle.backend import graphs
from opspec_paddle.backend.arrays import PADDLE
from opspec_paddle.backend.base import Backend, differentiable, gradients
from opspec_paddle.ops._shared import half_in_float32, unless_empty

BINDINGS = bindings_in("opspec_paddle.ops")
_REFUSALS = (RuntimeError, ValueError, TypeError, AssertionError)

graphs.trace_without_rewriting()


class _Traceable(Backend):
    """What ops that are made of Paddle's own functions get: graph modes."""

    dtypes: tuple[str, ...] = FLOATS
    graph_modes = ("static", "to_static")
    open_batch_modes = ("static",)

    def autocast(self, op: str, tensors: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(graphs.captured(tensor) for tensor in tensors)

    def vjp(
        self, function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor
    ) -> list[Tensor]:
        with paddle.set_grad_enabled(True):
            inputs = [_variable(tensor) for tensor in inputs]
            return _gradients(function(*inputs), inputs, grad)

    def value_and_grad(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(parameters: Any, *args: Any, **kwargs: Any) -> Any:
            with paddle.set_grad_enabled(True):
                parameters = tree_map(_variable, parameters)
                result = function(parameters, *args, **kwargs)
                found = _gradients(result[0], leaves(parameters), None)
            return tree_map(_constant, result), with_leaves(parameters, found)

        return run

    def compile(
        self, function: Callable[..., Any], mode: str = "static", batched: Sequence[int] = ()
    ) -> Callable[..., Any]:
        """The tensors in the arguments at the `batched` positions get the batch size -1."""
        return graphs.compiled(function, mode, batched)


def _variable(tensor: Tensor) -> Tensor:
    return differentiable(graphs.captured(tensor))


def _constant(leaf: Any) -> Any:
    tracked = framework_of(leaf) == "paddle" and not leaf.stop_gradient
    return PADDLE.detach(leaf) if tracked else leaf


def _gradients(y: Tensor, inputs: list[Tensor], grad: Tensor | None) -> list[Tensor]:
    return [_constant(x) for x in or_zeros(gradients(y, inputs, grad), inputs, paddle.zeros_like)]


class PaddleBackend(_Traceable):
    """Paddle's own ops, corrected where they miss the spec."""

    name = "paddle"


class RawPaddleBackend(_Traceable):
    name = "paddle-raw"
    vjp = refusing(_Traceable.vjp, _REFUSALS)


for _op, _kernel in corrected_kernels(BINDINGS, half_in_float32, unless_empty):
    setattr(PaddleBackend, _op, staticmethod(_kernel))
for _op, _kernel in stock_kernels(BINDINGS).items():
    setattr(RawPaddleBackend, _op, staticmethod(refusing(_kernel, _REFUSALS)))
