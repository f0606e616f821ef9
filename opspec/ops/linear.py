import math
from typing import Any, ClassVar

from opspec.ops._products import product, product_error
from opspec.spec import integers, limits
from opspec.spec.argument_types import Tensor, TensorT
from opspec.spec.dtypes import Array
from opspec.spec.inputs import BIAS, Autocast, Input, Role
from opspec.spec.op import Arguments, Attrs, Op, Shape, TensorInfo
from opspec.spec.rounding import Precision


class Linear(Op):
    """`x @ weight.T + bias` over the last axis of `x`. `weight` is `(out, in)`."""

    name = "linear"
    takes = (
        Input("x", "A tensor of rank 1 or more, whose last axis has `in` elements."),
        Input("weight", "The matrix, as (out, in).", Role.PARAMETER),
        BIAS,
    )
    autocast = Autocast.HALF
    sums_terms = True
    rules: ClassVar = {
        "weight": "weight is (out, in), neither of them 0, and in is the last axis of x",
        "bias": "bias is (out,)",
        **limits.SIZE_RULE,
    }

    def arguments(self, x: TensorT, weight: Tensor, bias: Tensor | None = None) -> Arguments:
        return (x, weight, bias), {}

    def check(self, x: TensorInfo, weight: TensorInfo, bias: TensorInfo | None) -> Attrs:
        self.check_floats(x=x, weight=weight, bias=bias)
        sized = len(weight.shape) == 2 and all(size != 0 for size in weight.shape)
        self.require(sized and x.shape[-1:] == weight.shape[1:], "weight", x=x, weight=weight)
        if bias is not None:
            self.require(bias.shape == weight.shape[:1], "bias", weight=weight, bias=bias)
        self.require(limits.fits(self.shape(x, weight, bias)), "too-large", x=x, weight=weight)
        return {}

    def shape(self, x: TensorInfo, weight: TensorInfo, bias: TensorInfo | None) -> Shape:
        return (*x.shape[:-1], weight.shape[0])

    def forward(self, x: Array, weight: Array, bias: Array | None) -> Array:
        y = _product(x, weight.T)
        return y if bias is None else y + bias

    def backward(self, grad: Array, x: Array, weight: Array, bias: Array | None) -> tuple[Any, ...]:
        rows = _rows(grad)
        return (
            _product(grad, weight),
            _product(rows.T, _rows(x)),
            None if bias is None else rows.sum(0),
        )

    def forward_error(
        self, p: Precision, y: Array, x: Array, weight: Array, bias: Array | None
    ) -> Any:
        if integers.are_exact(p, weight.shape[1], x, weight) and integers.is_small(bias):
            return integers.offset_error(p, y, bias)
        return product_error(p, _rows(x), weight.T, bias).reshape(y.shape)

    def backward_error(
        self, p: Precision, grad: Array, x: Array, weight: Array, bias: Array | None
    ) -> tuple[Any, ...]:
        rows = _rows(grad)
        pairs = (len(weight), grad, weight), (len(rows), grad, x)
        if all(integers.are_exact(p, *pair) for pair in pairs):
            return 0.0, 0.0, 0.0
        return (
            product_error(p, rows, weight).reshape(x.shape),
            product_error(p, rows.T, _rows(x)),
            p.exact_sum_error(rows, [0]),
        )


def _rows(array: Array) -> Array:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def _product(left: Array, right: Array) -> Array:
    return product(_rows(left), right).reshape(*left.shape[:-1], right.shape[1])


OP = Linear()
