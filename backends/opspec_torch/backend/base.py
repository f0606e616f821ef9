"""torch's tensors, autodiff and graph modes, as a backend with no ops yet."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opspec import Backend, BackendError
from opspec.adapter_kit.adapting import copy_storage
from opspec.ops import OPS
from opspec.runtime.trees import leaves, with_leaves
from opspec.spec.dtypes import FLOATS, Array, numpy_dtype
from opspec.spec.inputs import Autocast
from opspec.spec.op import TensorInfo
from opspec_torch.backend import graphs
from opspec_torch.backend.arrays import dtype_name


class TorchRuntime(Backend):
    dtypes: tuple[str, ...] = FLOATS
    framework = "torch"
    graph_modes = ("aot_eager", "export", "inductor")

    def environment(self) -> dict[str, str]:
        gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
        return {"torch": str(torch.__version__), "devices": ", ".join(["cpu", *gpus])}

    def use_device(self, device: str) -> None:
        if device != "cpu" and not torch.cuda.is_available():
            raise BackendError(f"torch {torch.__version__} finds no CUDA device")
        if device != "cpu":
            tf32 = "tf32" in self.accuracy
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
            # cuDNN picks among its algorithms, Winograd's included.
            self.accuracy = (*self.accuracy, "winograd")
        self.device = device

    def from_numpy(self, array: Array) -> Tensor:
        storage, strides, offset = copy_storage(array)
        if storage.dtype.name == "bfloat16":
            tensor = torch.from_numpy(storage.view(np.int16)).view(torch.bfloat16)
        else:
            tensor = torch.from_numpy(storage)
        tensor = tensor.to(self.device)
        return tensor if strides is None else tensor.as_strided(array.shape, strides, offset)

    def to_numpy(self, tensor: Tensor) -> Array:
        tensor = tensor.detach().cpu().resolve_neg()
        if tensor.dtype == torch.bfloat16:
            return np.array(tensor.view(torch.int16).numpy()).view(numpy_dtype("bfloat16"))
        return np.array(tensor.numpy())

    def describe(self, tensor: Tensor) -> TensorInfo:
        return TensorInfo(tuple(tensor.shape), dtype_name(tensor))

    def autocast(self, op: str, tensors: tuple[Any, ...]) -> tuple[Any, ...]:
        device = tensors[0].device.type
        if device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
            return tensors
        floating = [t.dtype for t in tensors if t is not None and t.is_floating_point()]
        if floating and OPS[op].autocast is Autocast.WIDEST:
            dtype = functools.reduce(torch.promote_types, floating)
        elif floating and OPS[op].autocast is Autocast.HALF and floating[0] != torch.float64:
            dtype = torch.get_autocast_dtype(device)
        else:
            return tensors
        return tuple(t.to(dtype) if t is not None and t.is_floating_point() else t for t in tensors)

    def vjp(self, function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor) -> Any:
        return _pull_back(lambda *values: (function(*values), ()), inputs, grad)[2]

    def value_and_grad(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(parameters: Any, *args: Any, **kwargs: Any) -> Any:
            outside = []

            def flat(*values: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
                loss, extras = function(with_leaves(parameters, values), *args, **kwargs)
                outside.append(extras)
                return loss, [leaf for leaf in leaves(extras) if isinstance(leaf, Tensor)]

            loss, tensors, gradients = _pull_back(flat, leaves(parameters), None)
            detached = iter(tensors)
            extras = [next(detached) if isinstance(x, Tensor) else x for x in leaves(outside[0])]
            return (loss, with_leaves(outside[0], extras)), with_leaves(parameters, gradients)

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
    if y.requires_grad:
        gradients = list(torch.autograd.grad(y, inputs, grad, materialize_grads=True))
    else:
        gradients = [torch.zeros_like(tensor) for tensor in inputs]
    return y.detach(), [tensor.detach() for tensor in others], gradients
