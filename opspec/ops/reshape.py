import math
from typing import Any, ClassVar

from opspec.spec import limits
from opspec.spec.argument_types import Ints, TensorT
from opspec.spec.attributes import is_int, is_sequence, plain
from opspec.spec.dtypes import Array
from opspec.spec.op import Arguments, Attrs, Op, Shape, TensorInfo
from opspec.spec.rounding import Precision


class Reshape(Op):
    """The same elements, in row-major order, under another shape.

    One size may be -1, and 0 is a real size. A backend gets the shape with -1 worked out, unless
    the batch size is unknown. `(x.shape[0], -1)` works then too.
    """

    name = "reshape"
    moves_data = True
    attributes: ClassVar = {"shape": "The new sizes, of which one may be -1."}
    rules: ClassVar = {
        "shape": "shape holds sizes of 0 or more, and at most one -1",
        "size": "shape holds exactly as many elements as x",
        **limits.SIZE_RULE,
    }

    def arguments(self, x: TensorT, shape: Ints) -> Arguments:
        return (x,), {"shape": shape}

    def check(self, x: TensorInfo, *, shape: Any) -> Attrs:
        self.check_floats(x=x)
        sizes = (shape,) if is_int(shape) else plain(shape)
        self.require(is_sequence(sizes) and len(sizes) <= 32, "shape", shape=shape)
        # An unknown batch size reads as -1 or as a symbol, depending on the framework.
        unknown = len(x.shape) > 0 and x.shape[0] is None
        if unknown and len(sizes) > 1 and (not is_int(sizes[0]) or sizes[0] == -1):
            per_item = TensorInfo(x.shape[1:], x.dtype)
            rest = sizes[1:]
            rest = self.check(per_item, shape=rest)["shape"] if -1 in rest else rest
            sizes = (-1, *rest)
        valid = all(is_int(size) and size >= -1 for size in sizes)
        self.require(valid and sum(size == -1 for size in sizes) <= 1, "shape", shape=shape)
        sizes = tuple(size if isinstance(size, int) else int(size) for size in sizes)
        self.require(limits.fits(sizes), "too-large", x=x, shape=shape)
        if any(size is None for size in x.shape):
            return {"shape": sizes}
        count, given = math.prod(x.shape), math.prod([size for size in sizes if size != -1])
        if -1 in sizes:
            self.require(given > 0, "size", x=x, shape=shape)
            sizes = tuple(count // given if size == -1 else size for size in sizes)
        self.require(math.prod(sizes) == count, "size", x=x, shape=shape)
        return {"shape": sizes}

    def shape(self, x: TensorInfo, *, shape: Shape) -> Shape:
        return tuple(None if size == -1 else size for size in shape)

    def forward(self, x: Array, *, shape: Shape) -> Array:
        return x.reshape(shape)

    def backward(self, grad: Array, x: Array, *, shape: Shape) -> tuple[Array]:
        return (grad.reshape(x.shape),)

    def forward_error(self, p: Precision, *arrays: Array, shape: Shape) -> float:
        return 0.0

    def backward_error(self, p: Precision, *arrays: Array, shape: Shape) -> tuple[float]:
        return (0.0,)


OP = Reshape()
