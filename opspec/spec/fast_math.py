"""What the accuracy "fast-math" adds to the error of each elementary function.

Each figure is the looser of CUDA's limit for its intrinsic and of Vulkan's and WebGPU's for their
built-in. These are float32 instructions: half types go through them, and float64 has none.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

_ULP = 2.0**-23  # at its largest, relative to the value
_LOG_NEAR_ONE = 2.0**-21
_TANH = 2.0**-11
_TANH_BY_EXP = 1e-5
_SINE = 2.0**-11


@dataclass(frozen=True)
class FastMath:
    """Errors to add to those of accurate functions. All are 0 unless `allowed`.

    An argument that is not finite adds nothing, as its result is exact.
    """

    allowed: bool

    @property
    def division(self) -> float:
        """Relative, for a quotient or a reciprocal. A divisor over 2^126 may give 0."""
        return self.allowed * 2.5 * _ULP

    @property
    def rsqrt(self) -> float:
        """Relative. It covers `1 / sqrt(x)` too, where the root is itself `1 / rsqrt(x)`."""
        return self.sqrt + self.division

    @property
    def sqrt(self) -> float:
        """Relative, as the reciprocal of a reciprocal root that is 2 ulp off."""
        return self.allowed * 2 * _ULP + self.division

    def exp(self, x: Any) -> Any:
        """Relative, for `exp(x)`. It grows, as `x * log2(e)` is rounded on the way to `exp2`."""
        return (3 + 2 * _size(x)) * _ULP if self.allowed else 0.0

    def expm1(self, x: Any) -> Any:
        """Absolute. Shading languages have only `exp(x) - 1`."""
        return self.exp(x) * _size(np.exp(x)) if self.allowed else 0.0

    def log(self, x: Any) -> Any:
        """Absolute, for `log(x)`, and so for `log1p(x - 1)`. Near 1 it keeps no digits."""
        return _LOG_NEAR_ONE + 3 * _ULP * _size(np.log(x)) if self.allowed else 0.0

    def power(self, base: Any, exponent: Any) -> Any:
        """Relative, for `exp2(exponent * log2(base))`."""
        if not self.allowed:
            return 0.0
        moved = _size(exponent) * self.log(np.abs(base))
        return np.expm1(np.minimum(moved, 9)) + self.exp(exponent * np.log(np.abs(base)))

    def tanh(self, x: Any) -> Any:
        """Absolute: the error of `tanh.approx`, or of a quotient of exponentials."""
        return np.maximum(_TANH * _size(np.tanh(x)), _TANH_BY_EXP) if self.allowed else 0.0

    @property
    def sigmoid(self) -> float:
        """Absolute, as one half plus a rational function, which loses a small result's digits."""
        return self.allowed * 2 * _ULP

    def sine(self, x: Any) -> Any:
        """Absolute, for `sin(x)` or `cos(x)`. Past pi, the rounding of `x / (2 pi)` joins in."""
        if not self.allowed:
            return 0.0
        return _SINE + 2 * _ULP * np.maximum(_size(x) - math.pi, 0)


def _size(values: Any) -> Any:
    return np.where(np.isfinite(values), np.abs(values), 0.0)
