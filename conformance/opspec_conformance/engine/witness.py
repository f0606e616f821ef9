"""Proof that a compiled function ran as a graph."""

from typing import Any

from opspec.runtime.frameworks import is_traced


class GraphWitness:
    """Counts how often a function's Python body runs on real data.

    A graph is traced on symbols or, by a tracer that we do not know, once on the first call's
    data. A body that meets real data again on the second call is running eagerly.
    """

    def __init__(self) -> None:
        self.runs = self.eager_runs = 0  # of the compiled function, and of its body on real data

    def note(self, tensor: Any) -> None:
        if not is_traced(tensor):
            self.eager_runs += 1

    @property
    def fell_back(self) -> bool:
        return self.eager_runs > 1
