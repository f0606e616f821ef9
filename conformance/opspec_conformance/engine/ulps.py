"""Errors in ulp: the gap between neighbouring numbers of a result's type, at the exact value."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from opspec.expected import Expected
from opspec.spec.dtypes import FORMATS, Array, ulp, widen

# A wider bound means that terms cancel, and the result's own ulp says nothing of the kernel.
_WIDEST_BOUND = {"float16": 32, "bfloat16": 32, "float32": 128, "float64": 256}


@dataclass(frozen=True)
class Ulps:
    """Over so many elements. The bias is the mean error away from zero."""

    largest: float = 0.0
    mean: float = 0.0
    bias: float = 0.0
    elements: int = 0

    @staticmethod
    def of(expected: Expected, actual: Array, all_right: bool) -> "Ulps":
        """Elements that must be exact count only if they are not, as they would thin the mean."""
        if expected.dtype not in FORMATS or (all_right and not expected.bound.any()):
            return Ulps()
        with np.errstate(all="ignore"):
            step = ulp(expected.value, expected.dtype)
            errors = (widen(actual) - expected.value) / step
            counted = (expected.bound <= _WIDEST_BOUND[expected.dtype] * step) & np.isfinite(errors)
            counted &= (expected.value != 0) & ((expected.bound > 0) | (errors != 0))
            errors = (errors * np.sign(expected.value))[counted]
            if not errors.size:
                return Ulps()
            sizes, count = np.abs(errors), errors.size
            return Ulps(
                float(sizes.max()), float(sizes.sum()) / count, float(errors.sum()) / count, count
            )

    @staticmethod
    def together(parts: Iterable["Ulps"]) -> "Ulps":
        """To three digits."""
        measured = [part for part in parts if part.elements]
        if not (count := sum(part.elements for part in measured)):
            return Ulps()
        figures = (
            max(part.largest for part in measured),
            sum(part.mean * (part.elements / count) for part in measured),
            sum(part.bias * (part.elements / count) for part in measured),
        )
        largest, mean, bias = (float(f"{figure:.3g}") for figure in figures)
        return Ulps(largest, mean, bias, count)
