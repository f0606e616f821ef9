from typing import Any, ClassVar

import numpy as np

from opspec.spec import limits
from opspec.spec.argument_types import Int, TensorT
from opspec.spec.attributes import is_int
from opspec.spec.dtypes import Array
from opspec.spec.inputs import Autocast, Input
from opspec.spec.op import Arguments, Attrs, Op, Shape, TensorInfo, same_size
from opspec.spec.rounding import Precision


class Concat(Op):
    """The tensors joined along `axis`, in order. The result is exact.

    Any of them may be empty. A backend gets `axis` counted from the front.
    """

    name = "concat"
    takes = (Input("xs", "One tensor or more, each as an argument of its own.", variadic=True),)
    moves_data = True
    autocast = Autocast.WIDEST
    attributes: ClassVar = {"axis": "The axis along which they are joined."}
    rules: ClassVar = {
        "axis": "axis is an int that names an axis of the tensors",
        "shapes": "the tensors have the same rank, and the same sizes except along axis",
        **limits.SIZE_RULE,
    }

    def arguments(self, *xs: TensorT, axis: Int = 0) -> Arguments:
        return xs, {"axis": axis}

    def check(self, *xs: TensorInfo, axis: Any) -> Attrs:
        first, rank = xs[0], len(xs[0].shape)
        self.require(is_int(axis) and -rank <= axis < rank, "axis", xs0=first, axis=axis)
        along = int(axis) % rank
        for i, x in enumerate(xs):
            pair = {"xs0": first, f"xs{i}": x}
            self.check_floats(**pair)
            fits = len(x.shape) == rank and all(
                same_size(first.shape[k], x.shape[k]) for k in range(rank) if k != along
            )
            self.require(fits, "shapes", **pair, axis=axis)
        self.require(limits.fits(self.shape(*xs, axis=along)), "too-large", xs0=first, axis=axis)
        return {"axis": along}

    def shape(self, *xs: TensorInfo, axis: int) -> Shape:
        sizes = [x.shape[axis] for x in xs]
        joined = None if any(size is None for size in sizes) else sum(sizes)
        return *xs[0].shape[:axis], joined, *xs[0].shape[axis + 1 :]

    def forward(self, *xs: Array, axis: int) -> Array:
        return np.concatenate(xs, axis)

    def backward(self, grad: Array, *xs: Array, axis: int) -> tuple[Array, ...]:
        ends = np.cumsum([x.shape[axis] for x in xs])
        return tuple(np.split(grad, ends[:-1], axis))

    def forward_error(self, p: Precision, y: Array, *xs: Array, axis: int) -> float:
        return 0.0

    def backward_error(self, p: Precision, grad: Array, *xs: Array, axis: int) -> tuple[float, ...]:
        return (0.0,) * len(xs)


OP = Concat()
