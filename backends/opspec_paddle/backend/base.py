"""Paddle's tensors, autodiff and graph modes, as a backend with no ops yet."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import paddle

from opspec import Backend, BackendError
from opspec.adapter_kit.adapting import copy_storage
from opspec.runtime.frameworks import framework_of
from opspec.runtime.trees import leaves, tree_map, with_leaves
from opspec.spec.dtypes import FLOATS, Array, numpy_dtype
from opspec.spec.op import TensorInfo
from opspec_paddle.backend import graphs
from opspec_paddle.backend.arrays import PADDLE, dtype_name

graphs.trace_without_rewriting()


class PaddleRuntime(Backend):
    dtypes: tuple[str, ...] = FLOATS
    framework = "paddle"
    graph_modes = ("static", "to_static")

    def environment(self) -> dict[str, str]:
        devices = dict.fromkeys(["cpu", *paddle.device.get_available_device()])
        return {"paddle": paddle.__version__, "devices": ", ".join(devices)}

    def use_device(self, device: str) -> None:
        if device != "cpu":
            if not paddle.is_compiled_with_cuda() or paddle.device.cuda.device_count() == 0:
                raise BackendError(f"paddle {paddle.__version__} finds no CUDA device")
            paddle.base.core.set_cudnn_switch("tf32" in self.accuracy)
            paddle.base.core.set_cublas_switch("tf32" in self.accuracy)
            self.accuracy = (*self.accuracy, "winograd")  # cuDNN picks among its algorithms
        self.device = device

    def from_numpy(self, array: Array) -> Any:
        storage, strides, offset = copy_storage(array)
        if storage.dtype.name == "bfloat16":
            storage = storage.view(np.uint16)  # which Paddle reads as bfloat16
        elif storage.dtype.kind == "u" and storage.itemsize > 1:
            storage = storage.astype(np.int64)
        tensor = paddle.to_tensor(storage, place="cpu" if self.device == "cpu" else "gpu")
        if strides is None:
            return tensor
        return paddle.as_strided(tensor, array.shape, strides, offset * storage.itemsize)

    def to_numpy(self, tensor: Any) -> Array:
        array: Array = np.array(tensor.detach().numpy())
        return array.view(numpy_dtype("bfloat16")) if dtype_name(tensor) == "bfloat16" else array

    def describe(self, tensor: Any) -> TensorInfo:
        return TensorInfo(tuple(None if n == -1 else n for n in tensor.shape), dtype_name(tensor))

    def autocast(self, op: str, tensors: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(graphs.captured(tensor) for tensor in tensors)

    def vjp(self, function: Callable[..., Any], inputs: Sequence[Any], grad: Any) -> Any:
        with paddle.set_grad_enabled(True):
            inputs = [_differentiable(tensor) for tensor in inputs]
            return _gradients(function(*inputs), inputs, grad)

    def value_and_grad(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(parameters: Any, *args: Any, **kwargs: Any) -> Any:
            with paddle.set_grad_enabled(True):
                parameters = tree_map(_differentiable, parameters)
                result = function(parameters, *args, **kwargs)
                gradients = _gradients(result[0], leaves(parameters), None)
            return tree_map(_constant, result), with_leaves(parameters, gradients)

        return run

    def compile(
        self, function: Callable[..., Any], mode: str = "static", batched: Sequence[int] = ()
    ) -> Callable[..., Any]:
        """The tensors in the arguments at the `batched` positions get the batch size -1."""
        return graphs.compiled(function, mode, batched)


def _differentiable(tensor: Any) -> Any:
    tensor = PADDLE.detach(graphs.captured(tensor))
    tensor.stop_gradient = False
    return tensor


def _constant(leaf: Any) -> Any:
    tracked = framework_of(leaf) == "paddle" and not leaf.stop_gradient
    return PADDLE.detach(leaf) if tracked else leaf


def _gradients(y: Any, inputs: list[Any], grad: Any) -> list[Any]:
    grads = None if grad is None else [grad]
    if y.stop_gradient:
        found = [None] * len(inputs)
    elif paddle.in_dynamic_mode():
        found = paddle.grad([y], inputs, grads, allow_unused=True)
    else:
        found = paddle.static.gradients([y], inputs, grads)
    pairs = zip(found, inputs, strict=True)
    return [
        _constant(paddle.zeros_like(tensor) if item is None else item) for item, tensor in pairs
    ]
