"""`opspec_torch.Backend`."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

import opspec
from opspec.adapter_kit.autodiff import as_seen
from opspec.adapter_kit.storage import copy_storage
from opspec.errors import no_device
from opspec.spec.dtypes import Array
from opspec.spec.op import TensorInfo
from opspec_torch.backend.arrays import dtype_name, elements


class Backend(opspec.Backend):
    """The base class for kernels on torch tensors. It has no op and no graph mode."""

    framework = "torch"

    def environment(self) -> dict[str, str]:
        gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
        return {"torch": str(torch.__version__), "devices": ", ".join(["cpu", *gpus])}

    def use_device(self, device: str) -> None:
        try:
            kind = torch.device(device).type
            if kind == "lazy":
                _start_lazy_tensors()
            torch.ones(1).to(device).cpu()
        except Exception as error:  # each kind of device has its own way to be absent
            raise no_device(f"torch {torch.__version__}", device, error) from error
        if kind == "cuda":
            tf32 = "tf32" in self.accuracy
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
            if torch.backends.cudnn.is_available():  # which picks among its algorithms
                self.accuracy = (*self.accuracy, "winograd")
        self.device = "cpu" if kind == "cpu" else device

    def is_on_device(self, tensor: Tensor) -> bool:
        wanted, found = torch.device(self.device), tensor.device
        return found.type == wanted.type and wanted.index in (None, found.index or 0)

    def from_numpy(self, array: Array) -> Tensor:
        storage, strides, offset = copy_storage(array)
        if storage.dtype.name == "bfloat16":
            tensor = torch.from_numpy(storage.view(np.int16)).view(torch.bfloat16)
        else:
            tensor = torch.from_numpy(storage)
        tensor = tensor.to(self.device)
        return tensor if strides is None else tensor.as_strided(array.shape, strides, offset)

    def to_numpy(self, tensor: Tensor) -> Array:
        return np.array(elements(tensor))

    def describe(self, tensor: Tensor) -> TensorInfo:
        return TensorInfo(tuple(tensor.shape), dtype_name(tensor))

    def vjp(
        self, function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor
    ) -> Sequence[Tensor | None]:
        with torch.enable_grad():
            inputs = [tensor.detach().requires_grad_() for tensor in inputs]
            y = function(*inputs)
        is_empty = any(tensor.numel() == 0 for tensor in (y, *inputs))
        return as_seen(gradients(y, inputs, grad), inputs, is_empty, torch.zeros_like)


def gradients(y: Tensor, inputs: Sequence[Tensor], grad: Tensor | None) -> Sequence[Tensor | None]:
    """None for an input that autograd does not reach from `y`."""
    if not y.requires_grad:
        return [None] * len(inputs)
    return torch.autograd.grad(y, inputs, grad, allow_unused=True)


@functools.cache
def _start_lazy_tensors() -> None:
    """torch ships this device, but leaves starting it to the user. It can start only once."""
    from torch._lazy import ts_backend

    if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::empty.memory_format", "Lazy"):
        ts_backend.init()
