"""Compare the gradients that the frameworks computed, for what the graphs do not show."""

from collections.abc import Iterator

import numpy as np

from opspec.graph.symbols import Symbol
from opspec_conformance.compare.replayed.findings import UNDECIDED, Finding
from opspec_conformance.compare.replayed.flow import surprises
from opspec_conformance.compare.replayed.matching import Matcher
from opspec_conformance.compare.replayed.model import Model
from opspec_conformance.compare.replayed.parameters import Parameters
from opspec_conformance.compare.values import distance, explain, roundoff

# Below so many roundings, the two sides' gradients agree and need no explanation.
_AGREE = 4
# A surprise this large, and so far beyond rounding, is no slope at a tie.
_PLAIN, _PLAIN_SHARE = 0.05, 2.0


def gradient_distances(matcher: Matcher, parameters: Parameters) -> dict[Symbol, float]:
    """For each of A's weights that has a recorded gradient on both sides."""
    groups = [([x.leaf], [y.leaf]) for x, y in parameters.pairs] + parameters.bundles
    distances = {}
    for first, second in groups:
        ours, theirs = _gradients(matcher.a, first), _gradients(matcher.b, second)
        if ours is not None and theirs is not None and ours.size == theirs.size:
            distances |= dict.fromkeys(first, distance(ours, theirs))
    return distances


def _gradients(model: Model, leaves: list[Symbol]) -> np.ndarray | None:
    """In no layout: a sum that ties each element to its weight would serve no better."""
    grads = [model.node(leaf).grad for leaf in leaves]
    if not grads or not all(grads):
        return None
    arrays = [model.side.load(grad).astype(np.float32).ravel() for grad in grads if grad]
    return np.sort(np.concatenate(arrays))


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
                sorted_ = [np.sort(x.recorded, axis=None) for x in (surprise, other)]
                if distance(*sorted_) < min(surprise.size, other.size) / 16:
                    continue  # the same rule on both sides, such as a straight-through estimator
            is_plain = surprise.size > _PLAIN and surprise.share > _PLAIN_SHARE
            message = (
                f"in {model.label}, its gradient is not the one that the graph gives, as after a "
                f"hook or a custom backward: it {explain(surprise.expected, surprise.recorded)}"
            )
            place = symbol if symbol.op else model.user(symbol)
            ends = (place, None) if side == 0 else (partners[1].get(place), place)
            kind = "wiring" if is_plain and not found[1 - side] else UNDECIDED
            yield Finding(kind, message, *ends, model.label, backward=True)


def agree(matcher: Matcher, distances: dict[Symbol, float]) -> bool:
    dtypes = {x.dtype for model in (matcher.a, matcher.b) for x in model.varying}
    return bool(distances) and max(distances.values()) <= _AGREE * roundoff(*dtypes)[0]
