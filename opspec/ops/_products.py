"""Products of stacks of matrices, and their errors: linear, matmul and attention share them."""

import numpy as np

from opspec.spec import integers
from opspec.spec.dtypes import Array
from opspec.spec.rounding import Precision


def product(left: Array, right: Array) -> Array:
    left, right = integers.narrowed(left.shape[-1], left, right)
    return np.asarray(left @ right, np.float64)


def product_error(p: Precision, left: Array, right: Array, offset: Array | None = None) -> Array:
    """The error of `left @ right + offset`, for operands of rank 2 or more."""
    repeats = np.minimum(p.repeats(left, [left.ndim - 1]), p.repeats(right, [right.ndim - 2]))
    count = left.shape[-1]
    return p.product_error(np.matmul, left, right, count=count, repeats=repeats, offset=offset)


def transposed(stack: Array) -> Array:
    return stack.swapaxes(-1, -2)
