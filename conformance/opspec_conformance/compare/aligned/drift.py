"""How far rounding has moved the two sides apart, and how much further other code may move them.

Code outside the spec has no bound, so this is the one place where a verdict rests on a rule of
thumb. docs/replay.md states it.
"""

from collections import deque

from opspec_conformance.compare.values import roundoff

_GROWTH = 16
_WINDOW = 32
# A limit above this would let a plain mistake through, so passing it proves little.
TOO_WIDE = 0.05


class Drift:
    def __init__(self, floor: float = 0.0) -> None:
        self._floor = floor
        self._recent: deque[float] = deque(maxlen=_WINDOW)

    def add(self, apart: float) -> None:
        self._recent.append(min(apart, 2.0))

    @property
    def level(self) -> float:
        return max((self._floor, *self._recent))

    def limit(self, *dtypes: str) -> float:
        """The relative difference that rounding explains after code outside the spec."""
        u, sum_u = roundoff(*dtypes)
        return _GROWTH * self.level + 2 * u + 64 * sum_u
