"""What is concluded of each tensor that two implementations have computed."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from opspec.graph.judging import Judged
from opspec.graph.recomputing import ordinary
from opspec.graph.wording import fault_lines
from opspec.spec.distances import distance, norm, same_bits
from opspec.spec.dtypes import FLOATS, FORMATS, Array, widen

K = TypeVar("K", bound=Hashable)

_MORE_TELLING = "use inputs that are varied and better conditioned, or a wider dtype"
ZEROS_PASS = f"all zeros would pass; {_MORE_TELLING}"
# Correct runs differ by a few times the measured noise. The tail of that ratio is long, so
# passing this margin raises a suspicion and proves nothing.
_MARGIN = 1024
# One flipped ReLU moves a gradient by percents.
_KINK = 1 / 16
# An element with no bound is astray if it is off by so many times the other side's error, plus
# half of itself or this share of the tensor's ordinary elements. An integer gets their range.
_ASTRAY, _ASTRAY_SHARE = 4, 1 / 16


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
    # Those of the undecided that are far off, with how far.
    suspected: dict[K, str] = field(default_factory=dict)
    # The gradients that the recorded side does not compute as its calls would.
    hand_written: set[K] = field(default_factory=set)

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
        if is_astray and is_gradient and not blind:
            self.hand_written.add(key)
        if tested and not is_astray and not (blind and tested.is_wrong):
            if tested.is_wrong:
                self.faults[key] = fault_lines(tested)
            elif reason := _why_vague(tested, is_gradient) or _why_astray(tested, sides.plain):
                self.undecided[key] = reason
            else:
                self.shares[key] = tested.share
        elif same_bits(sides.tested, sides.plain):
            self.shares[key] = 0.0
        else:
            self._add_unbounded(key, sides, in_float64().get(key), blind, is_gradient)

    def _add_unbounded(
        self, key: K, sides: Sides, wide: Array | None, blind: str | None, is_gradient: bool
    ) -> None:
        """`wide` is the plain side in float64."""
        dtype, judged = sides.plain.dtype.name, sides.tested_judged
        reason = "the recorder could not see it"
        if blind:
            reason = f"it depends on {blind}, which no bound covers"
        elif judged:
            reason = (
                "the recorded side does not compute what its calls do, as with a hand-written "
                "gradient"
            )
        if wide is not None and dtype in FORMATS:
            size, gap = norm(wide), distance(sides.tested, sides.plain)
            off = f"it is off by {gap / (size or 1):.2g} of its norm"
            if judged and not blind and not judged.is_wrong and _is_outside_of(judged, wide):
                self.faults[key] = [
                    f"{off}. It follows the recorded calls, and the other side does not, even in "
                    "float64: that may have a hand-written gradient, or act otherwise when it is "
                    "traced"
                ]
                return
            u = max(FORMATS[dtype].u, FORMATS["float32"].u)
            noise = max(distance(sides.plain, wide), u * size)
            if gap > max(_MARGIN * noise, _KINK * size * is_gradient, FORMATS[dtype].tiny):
                self.suspected[key] = off
                reason += f". A fault is likely: {off}, over {_MARGIN} times the other side's error"
        self.undecided[key] = reason


def with_spelled_gradients(attempt: Callable[[bool], Sequence[Findings[K]]]) -> list[Findings[K]]:
    """`attempt(True)` records each hand-written gradient as calls, which runs the user's code.

    So it is made only where one shows, and counts only if its graph then fits the recorded side.
    """
    first = list(attempt(False))
    if not any(found.hand_written for found in first):
        return first
    try:
        second = list(attempt(True))
    except Exception:  # a backward may need what only the framework's autodiff gives it
        return first
    pairs = zip(first, second, strict=True)
    return [new if new.hand_written < old.hand_written else old for old, new in pairs]


def _is_outside(judged: Judged | None, array: Array | None) -> bool:
    if judged is None or array is None:
        return True
    return Judged(judged.expected, array, judged.averages).is_wrong


def _why_vague(judged: Judged, is_gradient: bool) -> str | None:
    """Why a tensor that is within its bound may still be wrong."""
    if judged.is_mostly_free and judged.expected.dtype not in FLOATS:
        return f"most elements are within rounding of a tie or a step; {_MORE_TELLING}"
    if judged.is_mostly_free:
        return f"most elements have no bound, as near a pole or an overflow; {_MORE_TELLING}"
    is_exact = not judged.expected.bound.any()
    is_vague = judged.passes_zeros and not is_exact and not (is_gradient and judged.is_nought)
    return ZEROS_PASS if is_vague else None


def _why_astray(judged: Judged, plain: Array) -> str | None:
    """Anything is within no bound, but what is far from the exact result must not pass."""
    if not judged.has_free_elements:
        return None
    is_float = judged.expected.dtype in FLOATS
    exact, got, other = (x.astype(float) for x in (judged.expected.value, judged.actual, plain))
    with np.errstate(all="ignore"):
        if is_float:
            allowed = np.maximum(np.abs(exact) / 2, _ASTRAY_SHARE * ordinary(exact))
        else:
            allowed = np.ptp(exact) + 1
        allowed = allowed + _ASTRAY * np.abs(other - exact)
        is_near = np.abs(got - exact) <= allowed
    astray = np.isinf(judged.expected.bound) & np.isfinite(allowed) & ~is_near
    if not astray.any():
        return None
    first = tuple(map(int, np.argwhere(astray)[0]))
    near = "a pole or an overflow" if is_float else "a tie or a step"
    return (
        f"{np.count_nonzero(astray):,} of {astray.size:,} elements have no bound, as near {near}, "
        f"and are far off; at {list(first)} it is {got[first]:.9g} for {exact[first]:.9g}"
    )


def _is_outside_of(judged: Judged, centre: Array) -> bool:
    """Of the same bound, around other values."""
    value = judged.expected.value
    with np.errstate(invalid="ignore"):
        shifted = np.where(np.isfinite(value), widen(judged.actual) - widen(centre) + value, value)
    return _is_outside(judged, shifted)
