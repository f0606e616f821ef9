"""The `torch-native` backend: our kernels on torch tensors."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch._C import _is_any_autocast_enabled

from opspec.spec.op import Attrs
from opspec_native import calls
from opspec_native.calls import Launch
from opspec_native.ops import NativeOps, norm_result
from opspec_torch.backend.adapter import TorchBackend
from opspec_torch.native import autograd as native_autograd
from opspec_torch.native import kernels as native_kernels


class NativeTorchBackend(NativeOps, TorchBackend):
    name = "torch-native"

    def apply(self, call: Launch, *inputs: Tensor | None) -> Sequence[Any]:
        return native_autograd.apply(call, *inputs)

    def by_device(self, x: Tensor, cpu: Callable[[], Any], gpu: Callable[[], Any]) -> Any:
        return gpu() if x.is_cuda else cpu()

    def _fingerprint(self, tensors: tuple[Any, ...], settings: object) -> bytes | None:
        if native_autograd.is_special() or _is_any_autocast_enabled():
            return None
        return native_kernels.fingerprint(tensors, settings)

    def _shortcut(
        self, op: str, tensors: tuple[Any, ...], attrs: Attrs
    ) -> Callable[..., Any] | None:
        # A subclass, or a patched instance, may mean something else by the op.
        if type(self) is not NativeTorchBackend or vars(self).keys() & {op, "apply"}:
            return None
        if op not in vars(NativeOps):
            return None
        call = calls.of_op(op, tensors[0].shape, attrs)
        if (plan := native_kernels.plan_for(call, tensors)) is None:
            return None
        outputs = native_autograd.Eager(call, plan).outputs
        if call.kernel == "norm":
            return lambda *inputs: norm_result(call, inputs, outputs(*inputs))
        return lambda *inputs: outputs(*inputs)[0]
