"""The `torch-native` backend: our kernels on torch tensors."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from opspec.spec.op import Attrs
from opspec_native import calls
from opspec_native.calls import Launch
from opspec_native.ops import NativeOps
from opspec_torch.backend.adapter import TorchBackend
from opspec_torch.native import autograd as native_autograd
from opspec_torch.native import repeats


class NativeTorchBackend(NativeOps, TorchBackend):
    name = "torch-native"

    def apply(self, call: Launch, *inputs: Tensor | None) -> Sequence[Any]:
        return native_autograd.apply(call, *inputs)

    def by_device(self, x: Tensor, cpu: Callable[[], Any], gpu: Callable[[], Any]) -> Any:
        return gpu() if x.is_cuda else cpu()

    def _fingerprint(self, tensors: tuple[Any, ...], settings: object) -> bytes | None:
        return None if is_dynamo_compiling() else repeats.fingerprint(tensors, settings)

    def _shortcut(
        self, op: str, tensors: tuple[Any, ...], attrs: Attrs
    ) -> Callable[..., Any] | None:
        # A subclass, or a patched instance, may mean something else by the op.
        if type(self) is not NativeTorchBackend or vars(self).keys() & {op, "apply"}:
            return None
        if op not in vars(NativeOps):
            return None
        return repeats.shortcut(calls.of_op(op, tensors[0].shape, attrs), tensors)
