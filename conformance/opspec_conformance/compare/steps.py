"""Whether two optimisers took the same step."""

import math
from collections.abc import Sequence

import numpy as np

from opspec.spec.dtypes import Array
from opspec_conformance.compare.values import explain, roundoff

# Noise in so many elements does not lie this close to the weights' own direction by chance.
_LEAST_FOR_DECAY, _PARALLEL = 16, 0.95


def other_step(now: Sequence[Array], steps: Sequence[Array], apart: float) -> str | None:
    """How the steps that led to the weights `now` differ, by more than gradients so far `apart`."""
    u, _ = roundoff(*(array.dtype.name for array in now))
    weights, extra = now[0].astype(np.float64), steps[1] - steps[0]
    size, gap, step = map(np.linalg.norm, (weights, extra, steps[0]))
    along = float(np.vdot(extra, weights))
    parallel = weights.size >= _LEAST_FOR_DECAY and abs(along) > _PARALLEL * gap * size
    # Weights that began at 0 lie along the steps, so there another rate would look the same.
    if parallel and size > 10 * step and gap > 16 * apart * step + 4 * u * size:
        return (
            f"was updated differently after the pass before: {'AB'[along < 0]}'s step takes "
            f"{abs(along) / size**2:.2g} more of it away, as weight decay does"
        )
    # The root admits Adam, which turns each gradient that changes sign into a whole step.
    if gap <= 4 * math.sqrt(apart) * step + 4 * u * size:
        return None
    return f"was updated differently after the pass before: the step {explain(*steps)}"
