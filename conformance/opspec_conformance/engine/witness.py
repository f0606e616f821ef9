"""Proof that a compiled function ran as a graph."""

from typing import Any

from opspec.runtime.frameworks import is_traced


class GraphWitness:
    """Counts how often a function's Python body runs on real data.

    A graph is traced on symbols or, by a tracer that we do not know, once on the first call's
    data. A body that meets real data again on the second call is running eagerly.
    """

    def __init__(self) -> None:
        self.eager_runs = 0
        self._signatures: set[str] = set()

    def meets_new(self, signature: str) -> bool:
        """Whether these shapes are new to the function, which may then trace again."""
        is_new = signature not in self._signatures
        self._signatures.add(signature)
        return is_new

    def note(self, tensor: Any) -> None:
        if not is_traced(tensor):
            self.eager_runs += 1

    @property
    def fell_back(self) -> bool:
        return self.eager_runs > max(len(self._signatures), 1)
