from typing import Any, ClassVar

import numpy as np

from opspec.ops._elementwise import Elementwise
from opspec.spec.argument_types import TensorT
from opspec.spec.attributes import finite_number
from opspec.spec.dtypes import Array
from opspec.spec.op import Arguments, Attrs, TensorInfo
from opspec.spec.rounding import UNSPECIFIED, Precision, magnitude


class HardSigmoid(Elementwise):
    """`clip(slope * x + offset, 0, 1)`, for any rank.

    The defaults give `relu6(x + 3) / 6`. Within rounding of a kink either slope is right.
    Unspecified: the slope at NaN, and the value at the infinities when `slope` is 0.
    """

    name = "hardsigmoid"
    attributes: ClassVar = {
        "slope": "The slope between the kinks. ONNX and Keras 2 default to 0.2.",
        "offset": "The value at 0, before clipping.",
    }
    rules: ClassVar = {"slope": "slope is a finite number", "offset": "offset is a finite number"}

    def arguments(self, x: TensorT, *, slope: float = 1 / 6, offset: float = 0.5) -> Arguments:
        return (x,), {"slope": slope, "offset": offset}

    def check(self, x: TensorInfo, **attrs: Any) -> Attrs:
        self.check_floats(x=x)
        return {name: finite_number(self, name, attrs[name]) for name in self.attributes}

    def forward(self, x: Array, *, slope: float, offset: float) -> Array:
        return np.asarray(np.clip(slope * x + offset, 0, 1))

    def slope(self, x: Array, *, slope: float, offset: float) -> Array:
        line = slope * x + offset
        return np.where((line > 0) & (line < 1), slope, 0.0)

    def forward_error(
        self, p: Precision, y: Array, x: Array, *, slope: float, offset: float
    ) -> Array:
        line, error = slope * x + offset, _line_error(p, x, slope, offset)
        # Past the upper kink a kernel may still multiply 6 by its rounded sixth.
        error = np.where(line - error > 1, _factor_error(p), np.where(line + error < 0, 0.0, error))
        return np.where(np.isinf(x) & np.isnan(y), UNSPECIFIED, error)

    def slope_error(self, p: Precision, x: Array, *, slope: float, offset: float) -> Array:
        line = slope * x + offset
        # A backward pass may tell the side from the stored output.
        reach = _line_error(p, x, slope, offset) + p.saved_u * magnitude(line) + p.tiny
        at_kink = np.minimum(np.abs(line), np.abs(line - 1)) <= reach
        inside = at_kink | (line > 0) & (line < 1)
        error = abs(slope) * (at_kink + inside * _factor_error(p))
        return np.where(np.isnan(line), UNSPECIFIED, error)


def _factor_error(p: Precision) -> float:
    """The slope may be rounded, or be written with seven digits, as 0.1666667 is."""
    return p.u + 3 * p.sum_u + p.fast.division


def _line_error(p: Precision, x: Array, slope: float, offset: float) -> Array:
    """That of `slope * x + offset` or of `(x + offset / slope) * slope`."""
    terms = magnitude(slope * x) + abs(offset)
    return np.asarray((_factor_error(p) + 2 * p.u) * terms + abs(slope) * p.flushed(x))


OP = HardSigmoid()
