"""Whether two tensors hold the same elements, in whatever order."""

import numpy as np

from opspec.spec.dtypes import Array
from opspec_conformance.compare.replayed.closeness import sample

# A fused weight, such as that of query, key and value, is at most so many times each piece.
PIECES = 16
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def contents(array: Array) -> tuple[int, int]:
    """Equal for arrays with the same elements in any order and any type."""
    with np.errstate(all="ignore"):
        bits = (np.ravel(array, "K").astype(np.float64) + 0.0).view(np.uint64)
    bits ^= bits >> np.uint64(29)
    bits *= _MIXER
    bits ^= bits >> np.uint64(32)
    return array.size, int(bits.sum(dtype=np.uint64))


def is_piece(part: Array, whole: Array) -> bool:
    """Whether `whole` has each element of `part`, as often."""
    if not part.size < whole.size <= PIECES * part.size:
        return False
    part, whole = np.asarray(part, np.float64), np.asarray(whole, np.float64)
    if not np.isin(sample(part, 8), whole).all():
        return False
    values, counts = np.unique(part, return_counts=True)
    ordered = np.sort(whole, axis=None)
    found = np.searchsorted(ordered, values, "right") - np.searchsorted(ordered, values)
    return bool((found >= counts).all())
