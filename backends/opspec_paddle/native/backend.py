"""The `paddle-native` backend: our kernels on Paddle tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from opspec.spec.op import Attrs
from opspec_native.calls import Launch
from opspec_native.ops import NativeOps
from opspec_paddle.backend.adapter import PaddleBackend
from opspec_paddle.native import autograd as native_autograd
from opspec_paddle.native import kernels as native_kernels


class NativePaddleBackend(NativeOps, PaddleBackend):
    name = "paddle-native"

    def apply(self, call: Launch, *inputs: Any) -> Sequence[Any]:
        outputs: Sequence[Any] = native_autograd.apply(call, *inputs)
        return outputs

    def by_device(self, x: Tensor, cpu: Callable[[], Any], gpu: Callable[[], Any]) -> Any:
        if paddle.in_dynamic_mode():
            return gpu() if x.place.is_gpu_place() else cpu()
        return cpu() if paddle.get_device() == "cpu" else gpu()

    def _fingerprint(self, tensors: tuple[Any, ...], settings: tuple[str, Attrs]) -> bytes | None:
        return native_kernels.fingerprint(tensors, settings)
