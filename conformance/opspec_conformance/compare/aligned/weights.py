"""Compare the weights, statistics and labels of aligned calls."""

from collections.abc import Iterator

import numpy as np

from opspec.expected import gradient_name
from opspec.ops import OPS
from opspec.spec.dtypes import Array
from opspec_conformance.compare.aligned.pair import Pair
from opspec_conformance.compare.results import Difference
from opspec_conformance.compare.side import held
from opspec_conformance.compare.steps import other_step
from opspec_conformance.compare.values import distance, explain, same_weights


class Weights:
    """Sees the pairs in order, since a later pass starts from what an earlier one left."""

    def __init__(self) -> None:
        self.updates = 0
        self._carried: set[tuple[str | None, str | None]] = set()
        self._last_pass: dict[tuple[str, int], Pair] = {}
        self._gradients_apart: dict[tuple[tuple[str, int], str], float] = {}

    def differences(self, pair: Pair, drift: float) -> Iterator[tuple[str, Difference]]:
        for name in held(pair.a):
            if (message := self._compare(pair, name, drift)) is not None:
                kind = "input" if name in pair.a.spec.indices else "weights"
                yield name, pair.difference(kind, f"{name} {message}")

    def remember(self, pair: Pair) -> None:
        if pair.a.op not in OPS:
            return
        self._last_pass[_layer(pair)] = pair
        for name in pair.a.spec.state:
            if name in pair.a.outputs and name in pair.b.outputs:
                self._carried.add((pair.a.outputs[name].id, pair.b.outputs[name].id))

    def _compare(self, pair: Pair, name: str, drift: float) -> str | None:
        first, second = pair.a.inputs.get(name), pair.b.inputs.get(name)
        if first == second:
            return None
        if first is None or second is None:
            side, stored = (pair.sides[0], first) if first else (pair.sides[1], second)
            value = pair.a.spec.input[name].neutral
            neutral = stored and value is not None and (side.load(stored) == value).all()
            return None if neutral else f"is present only in {side.label}"
        if first.shape == second.shape and (first.id, second.id) in self._carried:
            return None  # statistics that an earlier call made, and was judged on
        a, b = pair.sides[0].load(first), pair.sides[1].load(second)
        if same_weights(a, b):
            return None
        earlier = self._last_pass.get(_layer(pair))
        if earlier and name in pair.a.spec.parameters and _was_updated(earlier, pair, name):
            self.updates += 1
            return self._compare_updates(earlier, pair, name, (a, b), drift)
        for other, stored in pair.a.inputs.items():
            if stored == second and pair.b.inputs.get(other) == first:
                return f"is swapped with {other}"
        return explain(a, b)

    def _compare_updates(
        self, earlier: Pair, pair: Pair, name: str, now: tuple[Array, Array], drift: float
    ) -> str | None:
        """An optimiser ran between two passes. Its steps may differ as the gradients did."""
        steps = [
            new.astype(np.float64) - side.load(call.inputs[name]).astype(np.float64)
            for new, side, call in zip(now, pair.sides, (earlier.a, earlier.b), strict=True)
        ]
        key = (_layer(pair), name)
        gradients = [call.outputs.get(gradient_name(name)) for call in (earlier.a, earlier.b)]
        if gradients[0] and gradients[1]:
            apart = distance(pair.sides[0].load(gradients[0]), pair.sides[1].load(gradients[1]))
            self._gradients_apart[key] = max(self._gradients_apart.get(key, 0.0), apart)
        apart = max(self._gradients_apart.get(key, 0.0), drift)
        return other_step(now, steps, apart)


def _layer(pair: Pair) -> tuple[str, int]:
    return pair.sides[0].turn[pair.a][1:]


def _was_updated(earlier: Pair, pair: Pair, name: str) -> bool:
    before = [call.inputs.get(name) for call in (earlier.a, earlier.b)]
    now = [call.inputs[name] for call in (pair.a, pair.b)]
    shapes = {stored.shape if stored else None for stored in (*before, *now)}
    return len(shapes) == 1 and before != now
