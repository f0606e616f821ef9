"""What is concluded of each tensor that two implementations have computed."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from opspec.graph.judging import Judged
from opspec.spec.distances import distance, norm
from opspec.spec.dtypes import FORMATS, Array, widen

K = TypeVar("K", bound=Hashable)

MORE_TELLING = "use inputs that are varied and better conditioned, or a wider dtype"
# Correct runs differ by a few times the measured noise; the tail of that ratio is long.
_MARGIN = 1024
# One flipped ReLU moves a gradient by percents.
_KINK = 1 / 16


@dataclass
class Findings(Generic[K]):
    """Each tensor is in one of these: with the share of its bound that it used, or with words."""

    shares: dict[K, float] = field(default_factory=dict)
    faults: dict[K, list[str]] = field(default_factory=dict)
    undecided: dict[K, str] = field(default_factory=dict)


def why_vague(judged: Judged, is_gradient: bool) -> str | None:
    """Why a tensor that is within its bound may still be wrong."""
    if judged.is_mostly_free:
        return f"most elements have no bound, as near a pole or an overflow; {MORE_TELLING}"
    is_exact = not judged.expected.bound.any()
    if judged.passes_zeros and not is_exact and not (is_gradient and judged.is_nought):
        return f"all zeros would pass; {MORE_TELLING}"
    return None


def apart(judged: Judged | None, wide: Array | None) -> str | None:
    """A tensor may follow the recorded calls where the other side, even in float64, does not."""
    if judged is None or wide is None or judged.is_wrong or judged.expected.dtype not in FORMATS:
        return None
    with np.errstate(invalid="ignore"):
        shifted = widen(judged.actual) - widen(wide) + judged.expected.value
    shifted = np.where(np.isfinite(judged.expected.value), shifted, judged.expected.value)
    if not Judged(judged.expected, shifted, judged.averages).is_wrong:
        return None
    return (
        f"it is off by {distance(judged.actual, wide) / (norm(wide) or 1):.2g} of its norm. It "
        "follows the recorded calls, and the other side does not, even in float64: that may have "
        "a hand-written gradient, or act otherwise when it is traced"
    )


def beyond_noise(actual: Array, plain: Array, wide: Array | None, is_gradient: bool) -> str | None:
    """Where there is no bound, a gross fault still shows beside the `plain` side's own error.

    `wide` is that side's result in float64.
    """
    if wide is None or plain.dtype.name not in FORMATS:
        return None
    size, gap = norm(wide), distance(actual, plain)
    noise = max(
        distance(plain, wide), max(FORMATS[plain.dtype.name].u, FORMATS["float32"].u) * size
    )
    if not gap > max(_MARGIN * noise, _KINK * size * is_gradient, FORMATS[plain.dtype.name].tiny):
        return None
    return (
        f"no bound covers it, but it is off by {gap / (size or 1):.2g} of its norm, which is over "
        f"{_MARGIN} times the other side's distance from float64"
    )
