"""Comparisons, and operations on bits."""

from typing import Any

import numpy as np

from opspec.primitives._base import BITS, INTEGRAL
from opspec.primitives._pointwise import Binary, Pointwise
from opspec.spec.dtypes import Array
from opspec.spec.op import TensorInfo


class Comparison(Binary):
    def result_dtype(self, *infos: TensorInfo) -> str:
        return "bool"


class Bitwise(Binary):
    kinds, commutes = BITS, True


class Shift(Binary):
    kinds = INTEGRAL

    def undefined(self, x: Array, y: Array) -> Any:
        return (y < 0) | (y >= 8 * x.itemsize)


_TOO_FAR = "Unspecified: a negative count, or one of the type's width or more."
DECLARED = (
    Comparison.named("equal", "`x == y`. NaN equals nothing.", function=np.equal, commutes=True),
    Comparison.named("not_equal", "`x != y`.", function=np.not_equal, commutes=True),
    Comparison.named("less", "`x < y`.", function=np.less),
    Comparison.named("less_equal", "`x <= y`.", function=np.less_equal),
    Bitwise.named("bitwise_and", "`x & y`.", function=np.bitwise_and),
    Bitwise.named("bitwise_or", "The bits that are set in `x` or in `y`.", function=np.bitwise_or),
    Bitwise.named("bitwise_xor", "`x ^ y`.", function=np.bitwise_xor),
    Pointwise.named("bitwise_not", "`~x`, logical on booleans.", function=np.invert, kinds=BITS),
    Shift.named("shift_left", f"`x << y`. {_TOO_FAR}", function=np.left_shift),
    Shift.named("shift_right", f"`x >> y`, keeping the sign. {_TOO_FAR}", function=np.right_shift),
)
