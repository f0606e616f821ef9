"""The `torch-native` backend: our kernels on torch tensors."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from opspec_native.calls import Launch
from opspec_native.ops import NativeOps
from opspec_torch.backend.adapter import TorchBackend
from opspec_torch.native import autograd as native_autograd


class NativeTorchBackend(NativeOps, TorchBackend):
    name = "torch-native"

    def apply(self, call: Launch, *inputs: Tensor | None) -> Sequence[Any]:
        return native_autograd.apply(call, *inputs)

    def by_device(self, x: Tensor, cpu: Callable[[], Any], gpu: Callable[[], Any]) -> Any:
        return gpu() if x.is_cuda else cpu()
