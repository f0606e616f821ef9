from typing import ClassVar

import numpy as np

from opspec.spec.argument_types import Tensor, TensorT
from opspec.spec.dtypes import Array
from opspec.spec.inputs import ANY_RANK, Autocast, Input
from opspec.spec.op import Arguments, Attrs, Op, TensorInfo, same_size
from opspec.spec.rounding import Precision


class Add(Op):
    """`x + y`, correctly rounded. There is no broadcasting."""

    name = "add"
    takes = (ANY_RANK, Input("y", "A tensor of the same shape."))
    commutes = True
    autocast = Autocast.WIDEST
    rules: ClassVar = {"shapes": "x and y have the same shape"}

    def arguments(self, x: TensorT, y: Tensor) -> Arguments:
        return (x, y), {}

    def check(self, x: TensorInfo, y: TensorInfo) -> Attrs:
        self.check_floats(x=x, y=y)
        equal = len(x.shape) == len(y.shape) and all(map(same_size, x.shape, y.shape))
        self.require(equal, "shapes", x=x, y=y)
        return {}

    def forward(self, x: Array, y: Array) -> Array:
        return np.asarray(x + y)

    def backward(self, grad: Array, x: Array, y: Array) -> tuple[Array, Array]:
        return grad, grad

    def forward_error(self, p: Precision, total: Array, x: Array, y: Array) -> Array:
        return np.asarray(p.flushed(x) + p.flushed(y))

    def backward_error(self, p: Precision, *arrays: Array) -> tuple[float, float]:
        return 0.0, 0.0


OP = Add()
