import math
from typing import Any, ClassVar

import numpy as np

from opspec.ops._products import product, product_error, transposed
from opspec.spec import integers, limits
from opspec.spec.argument_types import Tensor, TensorT
from opspec.spec.dtypes import Array
from opspec.spec.inputs import Autocast, Input
from opspec.spec.op import Arguments, Attrs, Op, Shape, TensorInfo, same_size
from opspec.spec.rounding import UNSPECIFIED, Precision, finite

_PARTIAL_ELEMENTS = 1 << 22  # held at a time


class Matmul(Op):
    """`x @ y` as in NumPy: a product of matrices over the last two axes.

    The axes before those broadcast, and a gradient is summed over the ones that its input lacks.
    A vector counts as one row of `x` or one column of `y`, and that axis is then dropped. A sum
    of no terms is 0.
    """

    name = "matmul"
    takes = (
        Input("x", "Matrices as (..., rows, depth), or one vector as (depth,)."),
        Input("y", "Matrices as (..., depth, columns), or one vector as (depth,)."),
    )
    autocast = Autocast.HALF
    sums_terms = True
    rules: ClassVar = {
        "depth": "x is (..., rows, depth) or (depth,), and y is (..., depth, columns) or (depth,)",
        "batch": "the axes before the last two broadcast: from the end, they are equal or one is 1",
        **limits.SIZE_RULE,
    }

    def arguments(self, x: TensorT, y: Tensor) -> Arguments:
        return (x, y), {}

    def check(self, x: TensorInfo, y: TensorInfo) -> Attrs:
        self.check_floats(x=x, y=y)
        ranked = len(x.shape) > 0 and len(y.shape) > 0
        self.require(ranked and same_size(x.shape[-1], y.shape[-2:][0]), "depth", x=x, y=y)
        for first, second in _batch_pairs(x.shape, y.shape):
            self.require(first == 1 or second == 1 or same_size(first, second), "batch", x=x, y=y)
        self.require(limits.fits(self.shape(x, y)), "too-large", x=x, y=y)
        return {}

    def shape(self, x: TensorInfo, y: TensorInfo) -> Shape:
        pairs = _batch_pairs(x.shape, y.shape)
        batch = [b if a == 1 or (a is None and b != 1) else a for a, b in pairs]
        return (*batch, *x.shape[-2:-1], *(y.shape[-1:] if len(y.shape) > 1 else ()))

    def forward(self, x: Array, y: Array) -> Array:
        shape = self.shape(TensorInfo(x.shape, ""), TensorInfo(y.shape, ""))
        return product(*as_stacks(x, y)).reshape(shape)

    def backward(self, grad: Array, x: Array, y: Array) -> tuple[Array, ...]:
        return tuple(
            product(*joined(*factors)).reshape(own.shape)
            for own, factors in zip((x, y), gradient_factors(grad, x, y), strict=True)
        )

    def forward_error(self, p: Precision, result: Array, x: Array, y: Array) -> Any:
        if integers.are_exact(p, x.shape[-1], x, y):
            return 0.0
        return product_error(p, *as_stacks(x, y)).reshape(result.shape)

    def backward_error(self, p: Precision, grad: Array, x: Array, y: Array) -> tuple[Array, ...]:
        return tuple(
            _gradient_error(p, *factors).reshape(own.shape)
            for own, factors in zip((x, y), gradient_factors(grad, x, y), strict=True)
        )


def _batch_pairs(first: Shape, second: Shape) -> list[tuple[Any, Any]]:
    rank = max(len(first), len(second), 2)
    padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in (first, second)]
    return [(padded[0][axis], padded[1][axis]) for axis in range(rank - 2)]


def as_stacks(x: Array, y: Array) -> tuple[Array, Array]:
    """Both operands at one rank, which is 2 or more."""
    y = y[:, None] if y.ndim == 1 else y
    rank = max(x.ndim, y.ndim)
    return x[(None,) * (rank - x.ndim)], y[(None,) * (rank - y.ndim)]


def gradient_factors(grad: Array, x: Array, y: Array) -> list[tuple[Array, Array]]:
    """For each input, two stacks of (..., copies, rows, columns).

    Its gradient is their product, summed over the copies that broadcasting made of it.
    """
    x, y = as_stacks(x, y)
    batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    grad = grad.reshape(*batch, x.shape[-2], y.shape[-1])

    def by_copy(stack: Array, own: Array) -> Array:
        copied = [axis for axis, size in enumerate(batch) if own.shape[axis] != size]
        kept = [axis for axis in range(len(batch)) if axis not in copied]
        shape = [batch[axis] for axis in kept], math.prod(batch[axis] for axis in copied)
        whole = np.broadcast_to(stack, batch + stack.shape[-2:]).transpose(*kept, *copied, -2, -1)
        return whole.reshape(*shape[0], shape[1], *stack.shape[-2:])

    return [
        (by_copy(grad, x), by_copy(transposed(y), x)),
        (by_copy(transposed(x), y), by_copy(grad, y)),
    ]


def joined(left: Array, right: Array) -> tuple[Array, Array]:
    """The copies side by side, so that one product sums over them too."""
    *batch, copies, rows, depth = left.shape
    return (
        left.swapaxes(-3, -2).reshape(*batch, rows, copies * depth),
        right.reshape(*batch, copies * depth, right.shape[-1]),
    )


def _gradient_error(p: Precision, left: Array, right: Array) -> Array:
    first, second = joined(left, right)
    if integers.are_exact(p, first.shape[-1], first, second):
        error = np.zeros(first.shape[:-1] + second.shape[-1:])
    else:
        error = product_error(p, first, second)
    copies = left.shape[-3]
    if copies > 1 and p.u > p.sum_u:
        # Autodiff stores each copy's gradient in the half type before it adds them up.
        step = max(_PARTIAL_ELEMENTS // max(error.size, 1), 1)
        for start in range(0, copies, step):
            some = np.s_[..., start : start + step, :, :]
            parts = finite(left[some]) @ finite(right[some])
            lost = p.stored(parts) + p.flushed(parts)
            error = error + np.where(np.abs(parts) > p.max, UNSPECIFIED, lost).sum(-3)
    return error


OP = Matmul()
