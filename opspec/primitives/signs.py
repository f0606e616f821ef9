"""Signs, and rounding to whole numbers. All are exact."""

from typing import Any

import numpy as np

from opspec.primitives._base import NUMERIC, free_where
from opspec.primitives._pointwise import Pointwise
from opspec.spec.dtypes import Array
from opspec.spec.op import Attrs
from opspec.spec.rounding import Precision


class Neg(Pointwise):
    """`-x`."""

    name, kinds = "neg", NUMERIC
    function = np.negative

    def slopes(self, result: Array, x: Array) -> tuple[float]:
        return (-1.0,)


class Abs(Pointwise):
    """The magnitude of `x`. The slope at 0 is 0, or 1."""

    name = "abs"

    def function(self, x: Array, **choice: Any) -> Any:
        return np.abs(x)

    def slopes(self, result: Array, x: Array, at_zero: float = 0.0) -> tuple[Array]:
        return (np.where(x == 0, at_zero, np.sign(x)),)

    def conventions(self, *arrays: Any) -> list[Attrs]:
        return [{}, {"at_zero": 1.0}]


class _Stepped(Pointwise):
    kinds, selects = NUMERIC, True

    def slope_errors(self, p: Precision, grad: Array, result: Array, x: Array) -> tuple[Any]:
        return (free_where(np.isnan(x), 0.0),)


class Sign(_Stepped):
    """-1, 0 or 1. The sign of NaN is NaN, or 0."""

    name = "sign"

    def function(self, x: Array, drops_nan: bool = False) -> Any:
        return np.sign(np.nan_to_num(x) if drops_nan else x)

    def conventions(self, *arrays: Any) -> list[Attrs]:
        return [{}, {"drops_nan": True}]


class Rounding(_Stepped):
    to_whole: Any

    def function(self, x: Array) -> Any:
        return self.to_whole(x) if x.dtype.kind == "f" else x


DECLARED = (
    Neg(),
    Abs(),
    Sign(),
    Rounding.named("floor", "`x` rounded down.", to_whole=np.floor),
    Rounding.named("ceil", "`x` rounded up.", to_whole=np.ceil),
    Rounding.named("round", "The nearest whole number. A half goes to even.", to_whole=np.rint),
    Rounding.named("trunc", "`x` rounded toward zero.", to_whole=np.trunc),
)
