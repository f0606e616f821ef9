"""The values that a case's tensors are filled with."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from opspec.spec.dtypes import FORMATS, Array, round_to


@dataclass(frozen=True)
class Source:
    """What a fill draws on."""

    rng: np.random.Generator
    shape: tuple[int, ...]
    dtype: str
    kinks: tuple[float, ...]

    def normal(self) -> Array:
        return np.asarray(self.rng.standard_normal(self.shape))

    def uniform(self, low: float, high: float) -> Array:
        return np.asarray(self.rng.uniform(low, high, self.shape))

    def among(self, *values: float) -> Array:
        return np.asarray(self.rng.choice(np.array(values, np.float64), self.shape))

    def by_dtype(self, float16: float, bfloat16: float, float32: float, float64: float) -> float:
        return dict(zip(FORMATS, (float16, bfloat16, float32, float64), strict=True))[self.dtype]


def _kinks(s: Source) -> Array:
    """Mostly on a kink, and otherwise just beside one."""
    step = 64 * FORMATS[s.dtype].u
    return np.asarray(s.among(*s.kinks) + s.among(0, 0, 0, -step, step, -0.5, 0.5))


def _spiked(s: Source) -> Array:
    """A drift, and a last element that outweighs the rest: dropping any stretch shows."""
    values = s.normal().ravel()
    values += np.linspace(-1, 3, values.size)
    values[-1:] = min(values.size, 1000)
    return values.reshape(s.shape)


def _masked(s: Source) -> Array:
    """One element of each row is left, and the others have attention's usual mask."""
    scores = s.normal()
    left = scores == scores.max(-1, keepdims=True, initial=-np.inf)
    return np.where(left, scores, -1e4)


def _left_padded(s: Source) -> Array:
    """Whole blocks of -inf come first, where a running maximum is still -inf."""
    scores = s.normal()
    scores[..., : scores.shape[-1] * 7 // 8] = -np.inf
    return scores


FILLS: dict[str, Callable[[Source], Array]] = {
    "normal": lambda s: 2 * s.normal(),
    # Every order of summation is exact on these, so they compare bit for bit.
    "integers": lambda s: s.among(-4, -3, -2, -1, 0, 1, 2, 3, 4),
    "positive": lambda s: s.uniform(0.5, 1.5),
    "negative": lambda s: s.uniform(-9, -1),
    "ties": lambda s: s.among(-1, 0, 1, 1),
    "zeros": lambda s: s.among(0),
    "sparse": lambda s: s.normal() * s.among(0, 1),
    "constant": lambda s: s.among(100.1),
    "kinks": _kinks,
    "spiked": _spiked,
    "small": lambda s: s.normal() * 3e-3,
    "tiny": lambda s: s.normal() * s.by_dtype(5e-4, 1e-12, 1e-12, 1e-60),
    "subnormal": lambda s: s.normal() * FORMATS[s.dtype].tiny,
    # Squares and short sums of these overflow float16, but not the type that sums are held in.
    "large": lambda s: s.normal() * s.by_dtype(400, 1e6, 1e6, 1e45),
    "huge": lambda s: s.uniform(0.2, 0.99) * s.among(-1, 1) * FORMATS[s.dtype].max,
    "lowest": lambda s: s.among(-np.inf, -np.inf, -np.inf, -FORMATS[s.dtype].max),
    "wide": lambda s: s.among(-1, 1) * 10 ** s.uniform(-4, 2.1),
    "saturating": lambda s: s.among(-1, 1) * s.uniform(8, s.by_dtype(20, 120, 120, 800)),
    # A mean far above the spread, which one-pass variance and unshifted exponentials lose.
    "offset": lambda s: s.normal() + s.by_dtype(40, 8, 3e3, 1e9),
    "remote": lambda s: s.among(0, 0, 1) + s.by_dtype(1e3, 1e3, 1e7, 1e15),
}
# For the cases that name them. The strata do not go through these.
_AIMED_FILLS: dict[str, Callable[[Source], Array]] = {
    "masked": _masked,
    "left-padded": _left_padded,
    # Every exponential underflows, unless the row's own maximum is taken off.
    "low": lambda s: s.normal() - s.by_dtype(120, 120, 120, 800),
    "mild": lambda s: s.normal() / 2,
    # A variance of 1e-12, whose third power of the inverse root still fits float32.
    "faint": lambda s: s.normal() * s.by_dtype(3e-3, 1e-6, 1e-6, 1e-6),
}

# Where a special value is planted, as indices into the flattened tensor.
PLACES: dict[str, Callable[[int, np.random.Generator], Array]] = {
    "first": lambda size, rng: np.array([0]),
    "body": lambda size, rng: np.array([size // 3]),
    "tail": lambda size, rng: np.array([size - 1]),
    "scattered": lambda size, rng: rng.choice(size, max(size // 5, 1)),
    "all": lambda size, rng: np.arange(size),
}


def fill(name: str, source: Source, plant: tuple[str, str] | None = None) -> Array:
    values = np.array((FILLS | _AIMED_FILLS)[name](source), np.float64)
    if plant is not None and values.size:
        value, place = plant
        values.flat[PLACES[place](values.size, source.rng)] = float(value)
    return round_to(values, source.dtype)
