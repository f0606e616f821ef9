"""Tests of a whole tensor against its noisy replays, for faults within each element's bound.

docs/judging.md has the derivation.
"""

import copy

import numpy as np

from opspec.graph.propagate import REPLAYS, multiple_of_spread
from opspec.spec.dtypes import FORMATS, Array
from opspec.spec.whole import Excess, Flaw

_SAMPLE = 1 << 16
# A kernel may scale by rounded constants that the graph lacks, such as 1/n and log2(e).
_CONSTANTS = 2


class Averages:
    """Keeps a sample of one tensor from each replay. `u` is the graph's coarsest unit roundoff.

    Any element may be off by `least`.
    """

    def __init__(self, value: Array, dtype: str, u: float, least: float) -> None:
        self._least = least
        self._shape, self._format, self._free_bias = value.shape, FORMATS[dtype], _CONSTANTS * u
        self._places = np.arange(min(value.size, _SAMPLE))
        if value.size > _SAMPLE:  # one from each stretch
            ends = np.linspace(0, value.size, _SAMPLE + 1).astype(np.int64)
            self._places = np.random.default_rng(0).integers(ends[:-1], ends[1:])
        self._value = self._sample(value)
        self._errors: list[Array] = []
        self._replays = REPLAYS

    def observe(self, noisy: Array) -> None:
        with np.errstate(all="ignore"):
            self._errors.append(self._sample(noisy) - self._value)

    def as_after(self, replays: int) -> "Averages":
        """The samples so far, with the limits of so many `replays`."""
        twin = copy.copy(self)
        twin._errors, twin._replays = [*self._errors], replays
        return twin

    def is_noisier(self, actual: Array, bound: Array) -> bool:
        """Whether its error has a larger norm than that of each of the first replays."""
        with np.errstate(all="ignore"):
            errors = np.array([self._sample(actual) - self._value, *self._errors[:REPLAYS]])
            kept = np.isfinite(errors.sum(0) + self._sample(bound))
            own, *replays = np.linalg.norm(errors[:, kept], axis=1)
            last = (
                self._format.u * np.linalg.norm(self._value[kept]) + self._least * kept.sum() ** 0.5
            )
        return bool(own > np.hypot(max(replays), last))

    def excess(self, actual: Array, bound: Array) -> Excess | None:
        """The first test that `actual` fails. Elements that are exact or free have no say."""
        with np.errstate(all="ignore"):
            noise, error = np.array(self._errors), self._sample(actual) - self._value
            last = self._format.u * np.maximum(np.abs(self._value), self._format.tiny) / np.sqrt(3)
            last += self._least
            unit, bound = np.sqrt(np.square(noise).mean(0) + last * last), self._sample(bound)
            kept = np.isfinite(unit + error + bound) & (bound > 0) & (unit > 0)
            kept &= np.abs(self._value) > 2 * self._format.tiny  # which may be flushed to 0
            if not kept.any():
                return None
            value, error, last, noise = (
                x[..., kept] / unit[kept] for x in (self._value, error, last, noise)
            )
            whole = np.zeros(value.size, np.int64)
            if found := self._bias(whole, value, error, last, noise, "on the whole", 1):
                return found
            coordinates = np.unravel_index(self._places[kept], self._shape or (1,))
            for axis, index in enumerate(coordinates if len(self._shape) > 1 else ()):
                where = f"at index {{}} of axis {axis}"
                if found := self._bias(index, value, error, last, noise, where, sum(self._shape)):
                    return found
            bias = np.clip(value @ error / (value @ value), -self._free_bias, self._free_bias)
            return _noise(error - bias * value, noise, self._replays)

    def _bias(
        self,
        part: Array,
        value: Array,
        error: Array,
        last: Array,
        noise: Array,
        where: str,
        tests: int,
    ) -> Excess | None:
        """The factor by which each part exceeds its exact value, by least squares."""
        energy = np.bincount(part, value * value)
        bias = np.bincount(part, value * error) / energy
        variance = np.mean([np.bincount(part, value * one) ** 2 for one in noise], 0)
        spread = np.sqrt(variance + np.bincount(part, (value * last) ** 2)) / energy
        allowed = self._free_bias + multiple_of_spread(self._replays, tests) * spread
        shares = np.nan_to_num(np.abs(bias) / allowed)
        if shares[worst := shares.argmax()] <= 1:
            return None
        side = "large" if bias[worst] > 0 else "small"
        text = (
            f"it is {abs(bias[worst]):.2%} too {side} {where.format(worst)}; rounding explains "
            f"{allowed[worst]:.2%}"
        )
        return Excess(Flaw.BIAS, float(shares[worst]), text)

    def _sample(self, array: Array) -> Array:
        return np.asarray(array.flat[self._places], np.float64)


def _noise(error: Array, noise: Array, replays: int) -> Excess | None:
    """The errors have the variance 1 each. Two replays' product tells how far they move as one."""
    products = (noise @ noise.T)[np.triu_indices(len(noise), 1)]
    largest_variance = max(np.sqrt(np.mean(products**2)), np.sqrt(error.size))
    limit = np.sqrt(error.size) + multiple_of_spread(replays, 1) * np.sqrt(largest_variance)
    if (share := float(np.linalg.norm(error) / limit)) <= 1:
        return None
    text = f"its root mean square error is {share:.2f} times what rounding explains"
    return Excess(Flaw.NOISE, share, text)
