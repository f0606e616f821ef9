"""What a failure says of a tensor that is outside its propagated bound."""

import numpy as np

from opspec.graph.judging import Judged
from opspec.spec.dtypes import Array

_MOST_LISTED = 4


def fault_lines(judged: Judged) -> list[str]:
    """The worst element, how many are wrong, and where they lie."""
    shares, expected = judged.shares, judged.expected
    worst = tuple(map(int, np.unravel_index(shares.argmax(), shares.shape)))
    got, value, bound = (float(x[worst]) for x in (judged.actual, expected.value, expected.bound))
    at = f"at {list(worst)} " * bool(worst)
    digits = 17 if expected.dtype == "float64" else 9
    element = f"{at}it is {got:.{digits}g} for {value:.{digits}g}, and the bound is {bound:.2g}"
    if not (wrong := shares > 1).any():
        assert judged.excess is not None
        return [judged.excess.text, f"each element alone would pass; at worst, {element}"]
    count = f"{np.count_nonzero(wrong):,} of {wrong.size:,} elements are wrong"
    return [f"{count}, {places(wrong)}" if wrong.size > 1 else count, f"at worst, {element}"]


def places(wrong: Array) -> str:
    """The axes along which the true elements keep to a part."""
    found = []
    for axis, size in enumerate(wrong.shape):
        hit = np.flatnonzero(wrong.any(tuple(a for a in range(wrong.ndim) if a != axis)))
        # A few scattered elements miss most indices by chance.
        by_chance = size * (hit.size / size) ** np.count_nonzero(wrong) > 0.01
        if hit.size < size and (hit.size == 1 or not by_chance) and (part := _part(hit, size)):
            found.append(f"{part} of axis {axis}")
    if not found and wrong.ndim > 1 and wrong.shape[-1] == wrong.shape[-2]:
        rows, columns = np.nonzero(wrong.reshape(-1, *wrong.shape[-2:]).any(0))
        sides = {"on": rows == columns, "above": rows < columns, "below": rows > columns}
        found = [f"{side} the diagonal" for side, x in sides.items() if x.all() and x.size > 3]
    return f"all {' and '.join(found)}" if found else "spread over the whole tensor"


def _part(hit: Array, size: int) -> str | None:
    first, last, steps = int(hit[0]), int(hit[-1]), set(np.diff(hit).tolist())
    if hit.size == 1:
        return f"at the last index ({last})" if last == size - 1 else f"at index {last}"
    if steps == {1}:
        end = "last" if last == size - 1 else "" if first else "first"
        span = f"{first} to {last}"
        return f"in the {end} {hit.size} ({span})" if end else f"at indices {span}"
    if len(steps) == 1 and hit.size > 2:
        return f"at indices {first} to {last} in steps of {steps.pop()}"
    if hit.size <= _MOST_LISTED:
        return f"at indices {', '.join(map(str, hit))}"
    return f"between indices {first} and {last}" if 2 * (last - first) < size else None
