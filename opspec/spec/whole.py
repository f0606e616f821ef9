"""Tests of a whole half-precision tensor, for faults that each element's bound must let pass.

docs/halves.md has the derivations.
"""

from collections.abc import Callable
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from opspec.spec.dtypes import FORMATS, HALVES, Array, ulp
from opspec.spec.steps import DEVIATIONS, Stepped

# Following the steps is costly, so it is kept for results that show signs of needing it.
_MISROUNDED_SHARE = 1 / 16
_LARGE = 1 << 16
_SAMPLE = 1 << 13
# What truncation must be seen on: see `is_truncated`.
_KINDS_OF_VALUE = 96
_BINADES = 3


class Flaw(StrEnum):
    BIAS = "bias"
    NOISE = "noise"
    TRUNCATION = "truncation"


class Excess(NamedTuple):
    """A test that a tensor fails."""

    flaw: Flaw
    share: float  # of what rounding explains
    text: str


def excess(
    got: Array, value: Array, bound: Array, dtype: str, steps: Callable[[], Stepped | None] | None
) -> Excess | None:
    """The first test that fails, for float64 copies of a result and of the reference's."""
    stride = got.size // _SAMPLE | 1
    some_got, some, limit = (array.flat[::stride] for array in (got, value, bound))
    judged = np.isfinite(some_got + some + limit) & (limit > 0)
    some_got, some = some_got[judged], some[judged]
    error = some_got - some
    # Zeros are right under most faults, so a masked tensor goes by its other elements.
    counted = np.count_nonzero((some != 0) | (error != 0))
    if np.count_nonzero(np.abs(error) > ulp(some, dtype) / 2) <= _MISROUNDED_SHARE * counted:
        return None
    if dtype in HALVES and is_truncated(some_got, some, dtype):
        return Excess(Flaw.TRUNCATION, 2.0, "it is rounded toward zero, not to the nearest value")
    if steps is None or (got.size > _LARGE and _looks_ordinary(error, some, dtype)):
        return None
    stepped = steps()
    return None if stepped is None else _beyond(stepped, got, value, bound)


def _looks_ordinary(error: Array, value: Array, dtype: str) -> bool:
    """Whether the bias is under one rounding, and the whole error under three."""
    u, energy = FORMATS[dtype].u, value @ value
    return bool(abs(error @ value) < u * energy and error @ error < (3 * u) ** 2 * energy)


def _beyond(stepped: Stepped, got: Array, value: Array, bound: Array) -> Excess | None:
    fixed, own, shared = stepped.fixed, stepped.own, DEVIATIONS * stepped.shared
    unit = np.broadcast_to(fixed + own + shared, got.shape)
    known = np.isfinite(got + value + bound + unit) & (unit > 0)
    if not (known & (value != 0)).any():
        return None
    error, value, fixed, own, shared = (
        np.asarray(part / unit)[known] for part in (got - value, value, fixed, own, shared)
    )
    # The factor by which `got` exceeds `value`, by least squares.
    weight = value / (value @ value)
    bias = float(weight @ error)
    allowed = float(np.abs(weight) @ fixed + np.sqrt(got.size) * np.linalg.norm(weight * shared))
    if abs(bias) > allowed:
        side = "large" if bias > 0 else "small"
        text = f"it is {abs(bias):.2%} too {side} on the whole; rounding explains {allowed:.2%}"
        return Excess(Flaw.BIAS, abs(bias) / allowed, text)
    limit = np.linalg.norm(fixed) + np.linalg.norm(own) + np.sqrt(got.size) * shared.max()
    share = float(np.linalg.norm(error) / limit)
    if share > 1:
        text = f"its root mean square error is {share:.2f} times what rounding explains"
        return Excess(Flaw.NOISE, share, text)
    return None


def is_truncated(got: Array, value: Array, dtype: str) -> bool:
    """Whether `got` is `value` rounded toward zero, on values so varied that nothing else fits."""
    if value.size < _KINDS_OF_VALUE:
        return False
    step = ulp(value, dtype)
    steps, phase = np.divmod(np.abs(value) / step, 1)
    # Close to a value of the type, float32's own error decides on which side a result falls.
    clear = (np.abs(phase - 0.5) < 15 / 32) & (np.abs(value) >= FORMATS[dtype].tiny)
    agrees = clear & (got == np.sign(value) * steps * step)
    if np.count_nonzero(agrees) < 0.99 * np.count_nonzero(clear):
        return False
    steps, phase, step = steps[agrees], phase[agrees], step[agrees]
    kinds = np.unique(np.floor(steps * FORMATS[dtype].u * 256) * 16 + np.floor(phase * 16))
    nearer_above = np.count_nonzero(kinds % 16 >= 8)
    if min(nearer_above, len(kinds) - nearer_above) < _KINDS_OF_VALUE / 3:
        return False
    if len(kinds) < _KINDS_OF_VALUE or len(np.unique(step[phase > 0.5])) < _BINADES:
        return False
    return not one_factor_fits(got[agrees], value[agrees], dtype)


def one_factor_fits(got: Array, value: Array, dtype: str) -> bool:
    """Whether `got` is some multiple of `value`, rounded, as with a rounded constant."""
    half, size = ulp(value, dtype) / 2, np.abs(value)
    return bool(((np.abs(got) - half) / size).max() <= ((np.abs(got) + half) / size).min())
