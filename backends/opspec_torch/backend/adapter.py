"""The `torch` and `torch-raw` backends. Their ops come from the folder `ops`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opspec.adapter_kit.autodiff import or_zeros
from opspec.adapter_kit.bindings import bindings_in, corrected_kernels, refusing, stock_kernels
from opspec.ops import OPS
from opspec.runtime.trees import leaves, with_leaves
from opspec.spec.dtypes import FLOATS
from opspec.spec.inputs import Autocast
from opspec_torch.backend import graphs
from opspec_torch.backend.base import Backend, gradients
from opspec_torch.ops._shared import has_autocast, sums_in_float32

BINDINGS = bindings_in("opspec_torch.ops")
_REFUSALS = (RuntimeError, ValueError)


class _Traceable(Backend):
    """What ops that are made of torch's own functions get: mixed precision and graph modes."""

    dtypes: tuple[str, ...] = FLOATS
    graph_modes = graphs.MODES

    def use_device(self, device: str) -> None:
        super().use_device(device)
        if torch.device(device).type == "lazy":  # whose tensors torch's compiler cannot trace
            vars(self).update(graph_modes=(), compile=None)

    def autocast(self, op: str, tensors: tuple[Any, ...]) -> tuple[Any, ...]:
        if not has_autocast(tensors[0]):
            return tensors
        floating = [t.dtype for t in tensors if t is not None and t.is_floating_point()]
        if floating and OPS[op].autocast is Autocast.WIDEST:
            dtype = functools.reduce(torch.promote_types, floating)
        elif floating and OPS[op].autocast is Autocast.HALF and floating[0] != torch.float64:
            dtype = torch.get_autocast_dtype(tensors[0].device.type)
        else:
            return tensors
        return tuple(t.to(dtype) if t is not None and t.is_floating_point() else t for t in tensors)

    def vjp(
        self, function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor
    ) -> Sequence[Tensor]:
        return _pull_back(lambda *values: (function(*values), ()), inputs, grad)[2]

    def value_and_grad(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(parameters: Any, *args: Any, **kwargs: Any) -> Any:
            outside = []

            def flat(*values: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
                loss, extras = function(with_leaves(parameters, values), *args, **kwargs)
                outside.append(extras)
                return loss, [leaf for leaf in leaves(extras) if isinstance(leaf, Tensor)]

            loss, tensors, found = _pull_back(flat, leaves(parameters), None)
            detached = iter(tensors)
            extras = [next(detached) if isinstance(x, Tensor) else x for x in leaves(outside[0])]
            return (loss, with_leaves(outside[0], extras)), with_leaves(parameters, found)

        return run

    def compile(self, function: Callable[..., Any], mode: str = "aot_eager") -> Callable[..., Any]:
        return graphs.exported(function) if mode == "export" else graphs.compiled(function, mode)


def _pull_back(
    function: Callable[..., Any], inputs: Sequence[Tensor], grad: Tensor | None
) -> tuple[Tensor, Sequence[Tensor], Sequence[Tensor]]:
    """For `function` returning (y, other tensors): those, and the gradient of each input."""
    if torch.compiler.is_dynamo_compiling():  # which traces torch.func, but not torch.autograd
        y, pull, others = torch.func.vjp(function, *inputs, has_aux=True)  # type: ignore[misc]
        return y, others, pull(torch.ones_like(y) if grad is None else grad)
    with torch.enable_grad():
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        y, others = function(*inputs)
    found = or_zeros(gradients(y, inputs, grad), inputs, torch.zeros_like)
    return y.detach(), [tensor.detach() for tensor in others], found


class TorchBackend(_Traceable):
    """torch's own ops, corrected where they miss the spec."""

    name = "torch"


class RawTorchBackend(_Traceable):
    name = "torch-raw"
    vjp = refusing(_Traceable.vjp, _REFUSALS)


for _op, _kernel in corrected_kernels(BINDINGS, sums_in_float32):
    setattr(TorchBackend, _op, staticmethod(_kernel))
for _op, _kernel in stock_kernels(BINDINGS).items():
    setattr(RawTorchBackend, _op, staticmethod(refusing(_kernel, _REFUSALS)))
