"""Compare the gradients that reach aligned calls. Each call's own kernel is judged elsewhere."""

from collections.abc import Iterator

from opspec.expected import gradient_name
from opspec.ops import OPS
from opspec_conformance.compare.aligned.drift import TOO_WIDE, Drift
from opspec_conformance.compare.aligned.pair import Pair
from opspec_conformance.compare.results import Difference
from opspec_conformance.compare.side import held
from opspec_conformance.compare.values import distance, explain


class Backward:
    def __init__(self, pairs: list[Pair], forward_drift: float) -> None:
        self._pairs = [pair for pair in reversed(pairs) if pair.a.op in OPS]
        self._drift = Drift(forward_drift)
        self.apart: dict[int, float] = {}
        self.compared = self.too_wide = 0

    def first_difference(self) -> Difference | None:
        """Everything upstream of the first one follows from it."""
        found = None
        for pair in self._pairs:
            for message in self._examine(pair, judged=found is None):
                found = found or pair.difference("wiring", message, backward=True)
        return found

    def _examine(self, pair: Pair, *, judged: bool) -> Iterator[str]:
        for name in held(pair.a):
            has = [gradient_name(name) in call.outputs for call in (pair.a, pair.b)]
            if has[0] != has[1] and name in pair.a.inputs and name in pair.b.inputs:
                lacking = "B" if has[0] else "A"
                yield f"{name} gets no gradient in {lacking}: it is frozen, or cut off by a detach"
        if pair.a.grad is None or pair.b.grad is None:
            return
        a, b = pair.load(pair.a.grad, pair.b.grad)
        self.apart[pair.row] = distance(a, b)
        if not judged:
            return
        limit = self._drift.limit(*pair.dtypes)
        self.compared += limit <= TOO_WIDE
        self.too_wide += limit > TOO_WIDE
        # Rounding can put a few elements on the other side of a kink, where the slope jumps.
        spare = a.size // 1000 + (a.size >= 16)
        if self.apart[pair.row] > limit and distance(a, b, spare) > limit:
            yield f"in the backward pass, the gradient that reaches it {explain(a, b)}"
        self._drift.add(self.apart[pair.row])
        for name, name_in_b in pair.names_in_b.items():
            first = pair.a.outputs.get(gradient_name(name))
            second = pair.b.outputs.get(gradient_name(name_in_b))
            if first and second:
                self._drift.add(pair.distance(first, second))
