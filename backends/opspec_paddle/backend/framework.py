"""What the core asks of a Paddle tensor."""

from collections.abc import Callable

import paddle
from paddle import Tensor

import opspec
from opspec.runtime.frameworks import READABLE, Framework, Memory
from opspec.runtime.functions import Functions
from opspec.spec.dtypes import Array

# The default `to_static` may be what imports this. It simulates each function that it meets, and
# crashes on a search of the entry points, but leaves a module's own statements alone.
_translator = paddle.framework.core.set_eval_frame(None)
try:
    from opspec_paddle.backend.arrays import dtype_name, elements

    _OPS = opspec.load("paddle")
finally:
    paddle.framework.core.set_eval_frame(_translator)


class _Paddle(Framework[Tensor]):
    name = "paddle"
    tensor_types = (Tensor, paddle.pir.Value)
    ops = _OPS
    eager_mode = "dygraph"
    distributions = ("paddlepaddle", "paddlepaddle-gpu")

    def is_traced(self, tensor: Tensor) -> bool:
        return isinstance(tensor, paddle.pir.Value)

    def is_followed(self, tensor: Tensor) -> bool:
        return bool(paddle.is_grad_enabled() and not tensor.stop_gradient)

    def read(self, tensor: Tensor) -> Array | None:
        plain = not self.is_traced(tensor) and dtype_name(tensor) in READABLE and tensor.is_dense()
        return (
            elements(tensor) if plain and (tensor._is_initialized() or 0 in tensor.shape) else None
        )

    def memory(self, tensor: Tensor) -> Memory | None:
        if self.is_traced(tensor) or not (tensor.is_dense() and tensor._is_initialized()):
            return None
        start, shape = tensor.offset, tuple(tensor.shape)  # in bytes
        block = tensor.data_ptr() - start
        return Memory(block, start // tensor.element_size(), shape, tuple(tensor.strides))

    def constant(self, value: float, like: Tensor) -> Tensor:
        # A static Program rounds Python numbers to float32, and divides by multiplying.
        return paddle.full([], value, like.dtype)

    def alias(self, tensor: Tensor, copy: bool) -> Tensor:
        return tensor.clone() if self.is_followed(tensor) else tensor

    def functions(self) -> Functions:
        from opspec_paddle.backend.functions import PaddleFunctions  # which loads the recorder

        return PaddleFunctions()

    def tapped(self, tensor: Tensor, listener: Callable[[Tensor], None]) -> Tensor:
        if self.is_followed(tensor):
            tensor.register_hook(listener)
        return tensor


FRAMEWORK = _Paddle()
