"""How far apart two whole tensors are."""

import math

import numpy as np

from opspec.spec.dtypes import Array


def same_bits(first: Array, second: Array) -> bool:
    if first.dtype != second.dtype or first.shape != second.shape:
        return False
    if first.itemsize > 8:
        return first.tobytes() == second.tobytes()
    return np.array_equal(first.view(f"u{first.itemsize}"), second.view(f"u{first.itemsize}"))


def norm(array: Array) -> float:
    """The L2 norm of the finite elements."""
    wide = np.asarray(array, np.float64).ravel()
    total = float(np.linalg.norm(wide))
    return total if math.isfinite(total) else float(np.linalg.norm(wide[np.isfinite(wide)]))


def distance(first: Array, second: Array) -> float:
    """The L2 distance, which is infinite between other shapes or other non-finite values."""
    if first.shape != second.shape:
        return math.inf
    with np.errstate(all="ignore"):
        gap = np.asarray(first, np.float64) - np.asarray(second, np.float64)
        if not np.isfinite(gap).all():
            agree = (first == second) | (np.isnan(first) & np.isnan(second))
            gap = np.where(agree, 0.0, np.where(np.isnan(gap), np.inf, gap))
        return float(np.linalg.norm(gap.ravel()))
