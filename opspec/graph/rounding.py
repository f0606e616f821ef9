"""What one step of a graph adds to the error that it was handed."""

from typing import Any

import numpy as np

from opspec.graph.carry import UNKNOWN, Radius
from opspec.primitives._pointwise import summed_to
from opspec.spec.dtypes import FORMATS, Array, round_to
from opspec.spec.rounding import magnitude

# An implementation may take two steps for each of the graph's, as `x * (1 / y)` does.
_STEPS = 2
# A call's own error is relative to its exact result, and grows with a result that is off.
_GROWTH = 8
_SINGLE = FORMATS["float32"]


class Rounding:
    """A step's error by itself, as `noise`, and with all before it at their worst, as `radius`.

    `own` is the op's bound and `moved` what its inputs' errors do. The value is then rounded to
    the type `held`, if there is one: so many `times`, relative to `scale`, and by `at_most` so
    much. A step that `passes` values on rounds only those that it has added up. The noise takes
    the `typical` part of `own`. If that bound only `counts` roundings, their variances add up.
    """

    def __init__(
        self,
        value: Array,
        own: Any,
        moved: Radius,
        held: str | None,
        scale: Any = None,
        at_most: Any = None,
        passes: bool = False,
        times: Any = None,
        typical: Any = 1.0,
        counts: bool = False,
    ) -> None:
        self.value, self.ceiling = value, None
        self.radius: Any
        own = _specified(own, value)
        noise, grown = own if own is None or np.all(typical == 1) else own * typical, moved
        if held and np.any(rounded := _rounded(value, own, moved, held, passes, times)):
            number, size = FORMATS[held], magnitude(value)
            error = number.u * np.maximum(size if scale is None else scale, number.tiny)
            if at_most is not None:
                error = np.minimum(error, at_most)
            if rounded is not True:
                error = error * rounded
            if size.min() < 2 * number.tiny:  # it may be flushed to 0
                error = error + size * ((size < 2 * number.tiny) & rounded)
            is_counted = counts and noise is not None and np.all(noise <= _GROWTH * error)
            noise = plus(noise, error if times is None else error * np.sqrt(times))
            noise = np.sqrt(noise * error) if is_counted else noise
            own = plus(own, error if times is None else error * times)
            if moved is not None and moved is not UNKNOWN:
                grown = moved * (1 + _GROWTH * number.u)
            if size.max() > number.max / 2:
                self.ceiling = number.max
        # In float64 the replay's own rounding would swallow half of the noise.
        self.noise = 2 * noise if held == "float64" and noise is not None else noise
        if grown is UNKNOWN or (grown is None and own is None):
            self.radius = grown
            return
        self.radius = _spread(plus(grown, None if own is None else _STEPS * own), value)
        if (held and not self.radius.max(initial=0) < FORMATS[held].max / 2) or self.ceiling:
            fits = magnitude(value) + self.radius <= FORMATS[held or "float64"].max
            self.radius = np.where(fits, self.radius, np.nan)


def plus(first: Radius, second: Radius) -> Radius:
    if first is None or second is UNKNOWN:
        return second
    return first if second is None or first is UNKNOWN else np.asarray(first + second)


def share_of_terms(terms: Array, shape: tuple[int, ...]) -> Array:
    """Of the worst case of rounding each term, what their sums to `shape` err by.

    The errors add up as squares, but for a relative error that the terms have in common.
    """
    spread = np.sqrt(summed_to(terms * terms, shape)) + np.abs(summed_to(terms, shape))
    return np.asarray(np.fmin(spread / summed_to(np.abs(terms), shape), 1.0))


def number_error(x: Array, dtype: str, may_round: bool) -> Array | None:
    """How far a given value moves when it is read in `dtype`, where subnormals may be 0."""
    size = np.abs(x)
    if not may_round and not ((size < FORMATS[dtype].tiny) & (size > 0)).any():
        return None
    error = np.where(size < FORMATS[dtype].tiny, size, magnitude(round_to(x, dtype) - x))
    return error if error.any() else None


def amplitude(error: Any, value: Array) -> Array:
    """`error` with the sign of `value`, as float32 if that holds it."""
    error = _spread(error, value)
    if error.size > 1024 and not (error > _SINGLE.max / 16).any():
        narrow = error.astype(np.float32)
        if np.count_nonzero(narrow >= _SINGLE.tiny) == np.count_nonzero(error > 0):
            return np.asarray(np.copysign(narrow, value, dtype=np.float32, casting="same_kind"))
    return np.asarray(np.copysign(error, value))


def _spread(error: Any, value: Array) -> Array:
    error = np.asarray(error, np.float64)
    return error if error.shape == value.shape else np.broadcast_to(error, value.shape)


def _specified(own: Any, value: Array) -> Any:
    """An op's bound with NaN for unspecified, or None if it is 0."""
    if not np.any(own):
        return None
    if np.isfinite(own).all():
        return own
    free = np.isinf(own) | (np.isnan(own) & np.isfinite(value))
    return np.where(free, np.nan, np.nan_to_num(own))


def _rounded(value: Array, own: Any, moved: Radius, held: str, passes: bool, times: Any) -> Any:
    """Which elements may change when they are stored. True stands for all."""
    if not value.size:
        return False
    if times is not None:
        return np.asarray(times > 0)
    if moved is UNKNOWN and not passes:
        return True
    off = np.asarray(False if moved is None else moved != 0)
    rounded = np.asarray(False) if passes else off
    if own is not None:
        rounded = rounded | (own != 0)
    if (rounded | off).all():
        return True if rounded.all() else rounded
    # The reference's own result is rounded too, so in float64 only whole numbers are sure.
    stored = np.rint(value) if held == "float64" else round_to(value, held)
    size = np.abs(value)
    unsafe = (stored != value) | (size * FORMATS["float64"].u > 1 if held == "float64" else False)
    if held == "float64" and passes:
        unsafe = False
    return rounded | (~off & (unsafe | ((size < FORMATS[held].tiny) & (size > 0))))
