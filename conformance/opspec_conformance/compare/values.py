"""How far apart two tensors are, and what turns one into the other."""

import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from opspec.spec.dtypes import FORMATS, Array, summing_dtype

Axes = tuple[int, ...]


def roundoff(*dtypes: str) -> tuple[float, float]:
    """The unit roundoff of the coarsest type, and of the type that holds its sums."""
    floats = [name for name in dtypes if name in FORMATS]
    return (
        max((FORMATS[name].u for name in floats), default=0.0),
        max((FORMATS[summing_dtype(name)].u for name in floats), default=0.0),
    )


def distance(a: Array, b: Array, spare: int = 0) -> float:
    """The relative L2 difference, leaving out the `spare` elements that differ most."""
    if a.shape != b.shape:
        return math.inf
    with np.errstate(all="ignore"):
        a, b = a.astype(np.float64).ravel(), b.astype(np.float64).ravel()
        odd = ~(np.isfinite(a) & np.isfinite(b))
        if odd.any():
            if not np.array_equal(a[odd], b[odd], equal_nan=True):
                return math.inf
            a[odd] = b[odd] = 0
        peak = max(np.abs(a).max(initial=0), np.abs(b).max(initial=0))
        if peak == 0:
            return 0.0
        a /= peak  # so that no square overflows
        b /= peak
        gaps = a - b
        if 0 < spare < gaps.size:
            gaps = np.partition(np.abs(gaps), -spare)[:-spare]
        return float(np.linalg.norm(gaps) / max(np.linalg.norm(a), np.linalg.norm(b)))


def same_weights(a: Array, b: Array) -> bool:
    """Equal but for a cast, or for the few roundings of a weight that is computed."""
    if a.shape != b.shape:
        return False
    u, sum_u = roundoff(a.dtype.name, b.dtype.name)
    tiny = max((FORMATS[x.dtype.name].tiny for x in (a, b) if x.dtype.name in FORMATS), default=0)
    with np.errstate(all="ignore"):
        a, b = a.astype(np.float64), b.astype(np.float64)
        typical = float(np.median(np.abs(a[np.isfinite(a)]))) if np.isfinite(a).any() else 0.0
        slack = 8 * sum_u * typical + 2 * u * tiny
        return bool(np.allclose(b, a, rtol=2 * u + 6 * sum_u, atol=slack, equal_nan=True))


def explain(a: Array, b: Array, *, images: bool = False) -> str:
    """A clause on how B's tensor relates to A's. With `images`, axis 1 holds channels."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    apart = distance(a, b)

    def fits(guess: Array) -> bool:
        return distance(guess, b) <= min(apart / 50, 0.01)

    with np.errstate(all="ignore"):
        for found in (_rearranged(a, b, fits, images), _rescaled(a, b, fits)):
            if (text := next(found, None)) is not None:
                return text
        if a.shape != b.shape:
            return f"has shape {list(a.shape)} against {list(b.shape)}"
        gaps = np.where((a == b) | np.isnan(a) & np.isnan(b), 0, np.abs(a - b))
    worst = np.unravel_index(np.nan_to_num(gaps, nan=np.inf).argmax(), a.shape)
    size = f"by {apart:.2g} relative" if math.isfinite(apart) else "in its non-finite values"
    return (
        f"differs {size}, in {np.count_nonzero(gaps):,} of {a.size:,} elements; "
        f"{a[worst]:.7g} against {b[worst]:.7g} at {[int(index) for index in worst]}"
    )


def _rearranged(a: Array, b: Array, fits: Callable[[Array], bool], images: bool) -> Iterator[str]:
    if a.size != b.size or a.size < 2:
        return
    for axes in itertools.permutations(range(a.ndim)) if a.ndim <= 5 else ():
        if fits(a.transpose(axes)):
            yield "is transposed" + (f" by the axes {list(axes)}" if a.ndim > 2 else "")
    if a.shape != b.shape:
        if fits(a.reshape(b.shape)):
            yield f"is reshaped from {list(a.shape)} to {list(b.shape)}"
    else:
        for axis in range(a.ndim):
            if fits(np.flip(a, axis)):
                colours = images and a.ndim > 2 and a.shape[axis] == 3 and axis in (1, a.ndim - 1)
                hint = ": its channels are in reverse order, as RGB against BGR" if colours else ""
                yield f"is permuted, reversed along axis {axis}{hint}"
        if a.ndim > 2 and fits(np.flip(a, (-2, -1))):
            yield "is flipped along its last two axes"
        for axis in range(a.ndim):
            order = np.empty(a.shape[axis], np.intp)
            order[_slice_order(b, axis)] = _slice_order(a, axis)
            if fits(a.take(order, axis)):
                shown = f", in the order {order.tolist()}" if len(order) <= 8 else ""
                yield f"is permuted along axis {axis}{shown}"
    # Any two samples of one distribution are close once sorted, so this must be near exact.
    if distance(np.sort(a, axis=None), np.sort(b, axis=None)) < 1e-5 < distance(a, b) / 1000:
        yield "is permuted: it holds the same values in another order"


def _slice_order(array: Array, axis: int) -> Array:
    rows = _slices(array, axis)
    return np.argsort(rows @ np.random.default_rng(0).uniform(1, 2, rows.shape[1]))


def _slices(array: Array, axis: int) -> Array:
    return np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)


def _rescaled(a: Array, b: Array, fits: Callable[[Array], bool]) -> Iterator[str]:
    if a.shape != b.shape or a.size < 3:
        return
    for words, value in (("zeros", 0), ("ones", 1)):
        for label, array in zip("AB", (a, b), strict=True):
            if (array == value).all():
                yield f"is all {words} in {label}"
    if (b == b.flat[0]).all() and not (a == a.flat[0]).all():
        yield f"is {b.flat[0]:.6g} throughout in B"
    scale = np.vdot(a, b) / np.vdot(a, a)
    if fits(a * scale):
        yield f"is scaled by {scale:.6g}" + (f" (1/{1 / scale:.6g})" if 0 < scale < 0.5 else "")
    if fits(a + (shift := (b - a).mean())):
        yield f"is shifted by {shift:.6g}"
    scales, shifts = _fit_lines(a.reshape(1, -1), b.reshape(1, -1))
    if fits(a * scales.item() + shifts.item()):
        yield f"is scaled by {scales.item():.6g} and shifted by {shifts.item():.6g}"
    for axis in range(a.ndim):
        if a.size >= 4 * a.shape[axis]:
            shape = [-1 if other == axis else 1 for other in range(a.ndim)]
            scales, shifts = _fit_lines(_slices(a, axis), _slices(b, axis))
            if fits(a * scales.reshape(shape)):
                yield f"is scaled by a factor for each index of axis {axis}"
            if fits(a * scales.reshape(shape) + shifts.reshape(shape)):
                yield f"is scaled and shifted for each index of axis {axis}, as by a normalisation"


def _fit_lines(a: Array, b: Array) -> tuple[Array, Array]:
    """For each row, the least-squares scale and shift from `a` to `b`."""
    centred = a - a.mean(1, keepdims=True)
    scales = np.nan_to_num((centred * b).sum(1) / np.square(centred).sum(1))
    return scales, b.mean(1) - scales * a.mean(1)


def channels_moved(rank: int) -> tuple[Axes, Axes]:
    """The transpositions that bring the channels first, and that put them last."""
    return (0, rank - 1, *range(1, rank - 1)), (0, *range(2, rank), 1)
