"""What is concluded of each tensor that two implementations have computed."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from opspec.graph.judging import Judged
from opspec.graph.wording import fault_lines
from opspec.spec.distances import distance, norm, same_bits
from opspec.spec.dtypes import FORMATS, Array, widen

K = TypeVar("K", bound=Hashable)

_MORE_TELLING = "use inputs that are varied and better conditioned, or a wider dtype"
ZEROS_PASS = f"all zeros would pass; {_MORE_TELLING}"
# Correct runs differ by a few times the measured noise; the tail of that ratio is long.
_MARGIN = 1024
# One flipped ReLU moves a gradient by percents.
_KINK = 1 / 16


class Sides(NamedTuple):
    """One tensor from the side under test and from the `plain` one, which was recorded.

    Each is also held against the bound, unless the recording lacks the tensor.
    """

    tested: Array
    plain: Array
    tested_judged: Judged | None
    plain_judged: Judged | None


@dataclass
class Findings(Generic[K]):
    """Each tensor is in one of these: with the share of its bound that it used, or with words."""

    shares: dict[K, float] = field(default_factory=dict)
    faults: dict[K, list[str]] = field(default_factory=dict)
    undecided: dict[K, str] = field(default_factory=dict)

    def add(
        self,
        key: K,
        sides: Sides,
        in_float64: Callable[[], Mapping[K, Array]],
        blind: str | None,
        is_gradient: bool,
    ) -> None:
        """`in_float64` runs the plain side so. `blind` is a function that the bound leaves out."""
        tested, plain = sides.tested_judged, sides.plain_judged
        # A plain side that is outside the bound may only round poorly, which float64 would mend.
        is_astray = bool(plain and plain.is_wrong) and (
            bool(blind) or _is_outside(plain, in_float64().get(key))
        )
        if tested and not is_astray and not (blind and tested.is_wrong):
            if tested.is_wrong:
                self.faults[key] = fault_lines(tested)
            elif reason := _why_vague(tested, is_gradient):
                self.undecided[key] = reason
            else:
                self.shares[key] = tested.share
        elif same_bits(sides.tested, sides.plain):
            self.shares[key] = 0.0
        elif text := _unbounded_fault(sides, in_float64().get(key), bool(blind), is_gradient):
            self.faults[key] = [text]
        elif blind:
            self.undecided[key] = f"it depends on {blind}, which no bound covers"
        elif tested:
            self.undecided[key] = (
                "the recorded side does not compute what its calls do, as with a hand-written "
                "gradient"
            )
        else:
            self.undecided[key] = "the recorder could not see it"


def _is_outside(judged: Judged | None, array: Array | None) -> bool:
    if judged is None or array is None:
        return True
    return Judged(judged.expected, array, judged.averages).is_wrong


def _why_vague(judged: Judged, is_gradient: bool) -> str | None:
    """Why a tensor that is within its bound may still be wrong."""
    if judged.is_mostly_free:
        return f"most elements have no bound, as near a pole or an overflow; {_MORE_TELLING}"
    is_exact = not judged.expected.bound.any()
    is_vague = judged.passes_zeros and not is_exact and not (is_gradient and judged.is_nought)
    return ZEROS_PASS if is_vague else None


def _unbounded_fault(
    sides: Sides, wide: Array | None, blind: bool, is_gradient: bool
) -> str | None:
    """`wide` is the plain side in float64."""
    dtype, judged = sides.plain.dtype.name, sides.tested_judged
    if wide is None or dtype not in FORMATS:
        return None
    size, gap = norm(wide), distance(sides.tested, sides.plain)
    off = f"it is off by {gap / (size or 1):.2g} of its norm"
    if judged and not blind and not judged.is_wrong:
        with np.errstate(invalid="ignore"):  # the same bound, around the plain side's values
            value = judged.expected.value
            shifted = np.where(np.isfinite(value), widen(sides.tested) - widen(wide) + value, value)
        if _is_outside(judged, shifted):
            return (
                f"{off}. It follows the recorded calls, and the other side does not, even in "
                "float64: that may have a hand-written gradient, or act otherwise when it is traced"
            )
    noise = max(distance(sides.plain, wide), max(FORMATS[dtype].u, FORMATS["float32"].u) * size)
    if gap > max(_MARGIN * noise, _KINK * size * is_gradient, FORMATS[dtype].tiny):
        return f"no bound covers it, but {off}: over {_MARGIN} times the other side's own error"
    return None
