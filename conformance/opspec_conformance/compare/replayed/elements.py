"""Whether two tensors hold the same elements, in whatever order."""

from collections.abc import Iterator, Mapping

import numpy as np

from opspec.graph.symbols import Symbol
from opspec.spec.dtypes import Array

# The number of elements, and the sum of their hashes. Those of pieces add up to the whole's.
Contents = tuple[int, int]
_MOST_PIECES, _MODULUS = 256, 1 << 64
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def contents(array: Array) -> Contents:
    """Equal for arrays with the same elements in any order and any type."""
    with np.errstate(all="ignore"):
        bits = (np.ravel(array, "K").astype(np.float64) + 0.0).view(np.uint64)
    bits ^= bits >> np.uint64(29)
    bits *= _MIXER
    bits ^= bits >> np.uint64(32)
    return array.size, int(bits.sum(dtype=np.uint64))


def fusions(
    wholes: Mapping[Symbol, Contents], pieces: Mapping[Symbol, Contents]
) -> Iterator[list[Symbol]]:
    """Each weight that is several of the other side's together, followed by those.

    The pieces, such as query, key and value, come one after another or at even steps.
    """
    for whole, (count, total) in wholes.items():
        alike = [x for x, (n, _) in pieces.items() if 1 < n < count <= _MOST_PIECES * n]
        alike = [x for x in alike if (x.ndim > 1) == (whole.ndim > 1) or whole.ndim == x.ndim + 1]
        by_rank = ([x for x in alike if (x.ndim > 1) == is_matrix] for is_matrix in (True, False))
        runs = (xs[first::step] for xs in by_rank for step in (1, 2, 3) for first in range(step))
        for run in runs:
            ends, sums = {(0, 0): 0}, (0, 0)
            for end, x in enumerate(run, 1):
                sums = sums[0] + pieces[x][0], (sums[1] + pieces[x][1]) % _MODULUS
                ends[sums] = end
                if (start := ends.get((sums[0] - count, (sums[1] - total) % _MODULUS))) is not None:
                    yield [whole, *run[start:end]]
