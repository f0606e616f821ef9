"""`opspec_paddle.Backend`."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import paddle
from paddle import Tensor

import opspec
from opspec.adapter_kit.autodiff import as_seen
from opspec.adapter_kit.storage import copy_storage
from opspec.errors import no_device
from opspec.spec.dtypes import Array
from opspec.spec.op import TensorInfo
from opspec_paddle.backend.arrays import PADDLE, describe, elements


@functools.cache
def _place(device: str) -> object:
    return paddle.device._convert_to_place(device.replace("cuda", "gpu"))


class Backend(opspec.Backend):
    """The base class for kernels on Paddle tensors. It has no op and no graph mode."""

    framework = "paddle"

    def environment(self) -> dict[str, str]:
        devices = dict.fromkeys(["cpu", *paddle.device.get_available_device()])
        return {"paddle": paddle.__version__, "devices": ", ".join(devices)}

    def use_device(self, device: str) -> None:
        """Any but the CPU becomes Paddle's default, which is where an op makes its constants."""
        name = device.replace("cuda", "gpu")
        kind = name.partition(":")[0]
        try:
            if name != "cpu":
                paddle.set_device(name)
        except Exception as error:  # each kind of device has its own way to be absent
            raise no_device(f"paddle {paddle.__version__}", device, error) from error
        if kind == "gpu":
            paddle.base.core.set_cudnn_switch("tf32" in self.accuracy)
            paddle.base.core.set_cublas_switch("tf32" in self.accuracy)
            self.accuracy = (*self.accuracy, "winograd")  # cuDNN picks among its algorithms
        elif kind != "cpu":  # or a kernel that the device lacks would silently run on the CPU
            paddle.set_flags({"FLAGS_enable_api_kernel_fallback": False})
        self.device = device

    def is_on_device(self, tensor: Tensor) -> bool:
        return bool(tensor.place._equals(_place(self.device)))

    def from_numpy(self, array: Array) -> Tensor:
        storage, strides, offset = copy_storage(array)
        if storage.dtype.name == "bfloat16":
            storage = storage.view(np.uint16)  # which Paddle reads as bfloat16
        elif storage.dtype.kind == "u" and storage.itemsize > 1:
            storage = storage.astype(np.int64)
        tensor = paddle.to_tensor(storage, place=_place(self.device))
        if strides is None:
            return tensor
        return paddle.as_strided(tensor, array.shape, strides, offset * storage.itemsize)

    def to_numpy(self, tensor: Tensor) -> Array:
        return np.array(elements(tensor.detach()))

    def describe(self, tensor: Tensor) -> TensorInfo:
        return describe(tensor)

    def vjp(
        self, function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor
    ) -> Sequence[Tensor | None]:
        with paddle.set_grad_enabled(True):
            inputs = [differentiable(tensor) for tensor in inputs]
            y = function(*inputs)
            is_empty = any(0 in tensor.shape for tensor in (y, *inputs))
            return as_seen(gradients(y, inputs, grad), inputs, is_empty, paddle.zeros_like)


def differentiable(tensor: Tensor) -> Tensor:
    tensor = PADDLE.detach(tensor)
    tensor.stop_gradient = False
    return tensor


def gradients(y: Tensor, inputs: list[Tensor], grad: Tensor | None) -> list[Tensor | None]:
    """None for an input that autograd does not reach from `y`."""
    grads = None if grad is None else [grad]
    if y.stop_gradient:
        return [None] * len(inputs)
    if paddle.in_dynamic_mode():
        return list(paddle.grad([y], inputs, grads, allow_unused=True))
    return list(paddle.static.gradients([y], inputs, grads))
