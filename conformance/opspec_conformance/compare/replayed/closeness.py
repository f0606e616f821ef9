"""How close two replayed values are, where some elements may be a mask's huge numbers."""

import math

import numpy as np

from opspec.spec.dtypes import Array

# Two formulas for one value stay this close in float64. Rounding to float32 is 600 times as much.
EXACT = 1e-10
# Models mask a score with -1e4 or less.
_MASKED = -9e3
_SAMPLE = 4096


def sample(array: Array, count: int = _SAMPLE) -> Array:
    """The same elements of any array of this size."""
    if array.size <= count:
        return np.ravel(array)
    return np.asarray(array.flat[places(array.size, count)])


def places(size: int, count: int) -> Array:
    if size <= count:
        return np.arange(size)
    return np.asarray(np.arange(count) * (math.sqrt(5) - 1) / 2 % 1 * size, np.intp)


def typical(array: Array) -> float:
    """The root mean square of the elements that are no mask."""
    for values in (sample(array), array):
        finite = values[np.isfinite(values)].astype(np.float64)
        for kept in (finite[finite > _MASKED], finite):
            if peak := np.abs(kept).max(initial=0):
                return float(peak * np.sqrt(np.square(kept / peak).mean()))
    return 0.0


def gaps(a: Array, b: Array, scale: float | None = None) -> Array:
    """`b - a`, relative to each element and to `scale`, by default a typical one."""
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    if scale is None:
        scale = typical(a) or typical(b) or 1.0
    with np.errstate(all="ignore"):
        relative = np.asarray((b - a) / (np.abs(a) + scale))
        if np.isfinite(relative).all():
            return relative
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0.0, np.where(np.isfinite(relative), relative, np.inf))


def largest(array: Array) -> float:
    return float(max(array.max(initial=0), -array.min(initial=0)))


def rms(array: Array) -> float:
    with np.errstate(all="ignore"):
        return float(np.sqrt(np.square(array).mean())) if array.size else 0.0


def are_equal(a: Array, b: Array) -> bool:
    if a.shape != b.shape:
        return False
    scale = typical(a) or 1e-300
    parts = ((sample(a, 64), sample(b, 64)), (a, b))
    return all(largest(gaps(first, second, scale)) <= EXACT for first, second in parts)


def is_uniform(array: Array) -> bool:
    if array.size == 0:
        return True
    first = array.flat[0]
    return bool((sample(array, 16) == first).all() and (array == first).all())


def squashed(array: Array) -> Array:
    """Within -1 and 1, so that no element outweighs the rest."""
    with np.errstate(all="ignore"):
        values = np.asarray(array, np.float64)
        result = np.abs(values, out=np.empty_like(values))
        result += 1
        np.divide(values, result, out=result)
        if np.isnan(result.sum()):
            result = np.where(np.isnan(result), np.where(values < 0, -1.0, 1.0), result)
    return result


def fingerprint(array: Array) -> tuple[float, float]:
    """Close for close values, whatever the order of their elements."""
    values = squashed(array).ravel("K")
    count = max(values.size, 1)
    return float(values.sum() / count), math.sqrt(values @ values / count)


def fingerprint_distances(known: Array, new: tuple[float, float]) -> Array:
    return np.asarray(np.abs(known - new).sum(1) / np.maximum(known[:, 1], max(new[1], 1e-300)))
