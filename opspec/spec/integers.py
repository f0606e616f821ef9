"""Sums of products of small integers, which float32 holds exactly in any order.

They need no bound, and the reference may use float32's faster BLAS. That makes large cases cheap.
"""

import math
from typing import Any

import numpy as np

from opspec.spec.dtypes import FORMATS, Array
from opspec.spec.rounding import TRANSFORMS, Precision
from opspec.spec.sharing import once

# TF32 holds every integer up to this.
_LARGEST = 1024
# A product of fewer elements gains nothing from being narrowed.
_FEWEST_TO_NARROW = 4096


def are_exact(p: Precision, count: int, left: Array, right: Array) -> bool:
    """Whether `p` computes each sum of `count` products, and one more such integer, exactly."""
    first = once(_peak, left)
    if first > _LARGEST or any(name in p.accuracy for name in TRANSFORMS):
        return False
    total = count * first * once(_peak, right) + _LARGEST
    return total * max(p.sum_u, FORMATS["float32"].u) <= 1


def is_small(values: Array | None) -> bool:
    return values is None or once(_peak, values) <= _LARGEST


def narrowed(count: int, left: Array, right: Array) -> tuple[Array, Array]:
    """The operands of sums of `count` products, in float32 if that changes no result."""
    large = left.size + right.size >= _FEWEST_TO_NARROW
    if large and are_exact(Precision("float32"), count, left, right):
        return once(_float32, left), once(_float32, right)
    return left, right


def offset_error(p: Precision, y: Array, offset: Array | None) -> Any:
    """All that is left of `Precision.product_error` for exact sums: a rounding before the bias."""
    return p.stored(y - offset) if offset is not None and p.u > p.sum_u else 0.0


def _float32(values: Array) -> Array:
    return values.astype(np.float32)


def _peak(values: Array) -> float:
    """The largest magnitude, or infinity unless all are small integers."""
    if values.size and not float(values.flat[0]).is_integer():
        return math.inf
    peak = max(values.max(initial=1), -values.min(initial=0))
    return float(peak) if peak <= _LARGEST and (np.rint(values) == values).all() else math.inf
