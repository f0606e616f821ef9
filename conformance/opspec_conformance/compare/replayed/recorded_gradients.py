"""Compare the gradients that the frameworks computed, for what the graphs do not show."""

from collections.abc import Iterator

import numpy as np

from opspec.graph.symbols import Symbol
from opspec.spec.dtypes import Array, widen
from opspec_conformance.compare.replayed import layouts
from opspec_conformance.compare.replayed.closeness import rms
from opspec_conformance.compare.replayed.findings import UNDECIDED, Finding
from opspec_conformance.compare.replayed.flow import surprises
from opspec_conformance.compare.replayed.matching import Matcher
from opspec_conformance.compare.replayed.model import Model
from opspec_conformance.compare.replayed.parameters import Parameters
from opspec_conformance.compare.values import distance, explain, roundoff

# This close, or within one rounding, the two sides' gradients need no explanation.
_AGREE = 1e-5


def gradient_distances(matcher: Matcher, parameters: Parameters) -> dict[Symbol, float]:
    """For each of A's weights that has a recorded gradient on both sides."""
    groups = [([x.leaf], [y.leaf]) for x, y in parameters.pairs] + parameters.bundles
    norms: dict[Symbol, tuple[float, float]] = {}
    for first, second in groups:
        ours, theirs = _gradients(matcher.a, first), _gradients(matcher.b, second)
        if ours is not None and theirs is not None and ours.size == theirs.size:
            is_one = len(first) == len(second) == 1
            ours = layouts.closest(ours, theirs)[0](ours) if is_one else np.sort(ours, axis=None)
            theirs = theirs if is_one else np.sort(theirs, axis=None)
            norms |= dict.fromkeys(first, (rms(ours - theirs), rms(ours)))
    # A gradient that cancels to 0, as that of a bias before a norm does, is all rounding.
    floor = float(np.median([size for _, size in norms.values()] or [0]))
    return {x: gap / (max(size, floor) or 1.0) for x, (gap, size) in norms.items()}


def _gradients(model: Model, leaves: list[Symbol]) -> Array | None:
    grads = [model.node(leaf).grad for leaf in leaves]
    arrays = [widen(model.side.load(grad)) for grad in grads if grad]
    if not grads or not all(grads):
        return None
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis=None)


def unexplained_gradients(matcher: Matcher) -> Iterator[Finding]:
    """Where a side's gradient is not the one that its own graph gives."""
    found = [list(surprises(model)) for model in (matcher.a, matcher.b)]
    partners = [matcher.of_a, {b: match.a for b, match in matcher.matches.items()}]
    for side, model in enumerate((matcher.a, matcher.b)):
        for surprise in found[side][:3]:
            symbol = surprise.symbol
            other = next(
                (x for x in found[1 - side] if x.symbol is partners[side].get(symbol)), None
            )
            if other and surprise.recorded.size == other.recorded.size:
                ours, theirs = (np.sort(x.recorded, axis=None) for x in (surprise, other))
                if distance(ours, theirs) < min(surprise.size, other.size) / 16:
                    continue  # the same rule on both sides, such as a straight-through estimator
            message = (
                f"in {model.label}, its gradient is not the one that the graph gives, as after a "
                f"hook or a custom backward: it {explain(surprise.expected, surprise.recorded)}"
            )
            place = symbol if symbol.op else model.user(symbol)
            ends = (place, None) if side == 0 else (partners[1].get(place), place)
            kind = UNDECIDED if found[1 - side] else "wiring"
            yield Finding(kind, message, ends, model.label, backward=True)


def agree(matcher: Matcher, distances: dict[Symbol, float], within: float = 0.0) -> bool:
    dtypes = {x.dtype for model in (matcher.a, matcher.b) for x in model.varying}
    limit = within or max(roundoff(*dtypes)[0], _AGREE)
    return bool(distances) and all(distance <= limit for distance in distances.values())
