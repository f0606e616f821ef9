"""What the core asks of a torch tensor."""

from collections.abc import Callable

import torch
from torch import Tensor

from opspec.runtime.frameworks import READABLE, Framework, Memory
from opspec.runtime.functions import Functions
from opspec.spec.dtypes import Array
from opspec_torch.backend.arrays import dtype_name, elements


class _Torch(Framework[Tensor]):
    name = "torch"
    tensor_types = (Tensor,)

    def is_traced(self, tensor: Tensor) -> bool:
        return bool(
            torch.compiler.is_compiling()
            or tensor.is_meta
            or torch._subclasses.fake_tensor.is_fake(tensor)
            or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        )

    def is_followed(self, tensor: Tensor) -> bool:
        return bool(torch.is_grad_enabled() and tensor.requires_grad)

    def read(self, tensor: Tensor) -> Array | None:
        return elements(tensor) if self._is_plain(tensor) else None

    def memory(self, tensor: Tensor) -> Memory | None:
        if not self._is_plain(tensor) or not (block := tensor.untyped_storage().data_ptr()):
            return None
        return Memory(block, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    def _is_plain(self, tensor: Tensor) -> bool:
        plain = not self.is_traced(tensor) and tensor.layout == torch.strided
        wraps = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
        return plain and not (wraps or tensor.is_nested) and dtype_name(tensor) in READABLE

    def alias(self, tensor: Tensor, copy: bool) -> Tensor:
        if not self.is_followed(tensor):
            return tensor
        return tensor.clone() if copy else tensor.view_as(tensor)

    def functions(self) -> Functions:
        from opspec_torch.backend.functions import TorchFunctions  # which loads the recorder

        return TorchFunctions()

    def tapped(self, tensor: Tensor, listener: Callable[[Tensor], None]) -> Tensor:
        if self.is_followed(tensor):
            tensor.register_hook(listener)
        return tensor


FRAMEWORK = _Torch()
