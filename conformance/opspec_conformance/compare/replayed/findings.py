"""A difference between two graphs, before it has its place in a report."""

from collections.abc import Sequence
from dataclasses import dataclass

from opspec.graph.symbols import Symbol

# Kinds beside those of a report's differences.
UNDECIDED, NOTE = "undecided", "note"


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str
    # Where it is on each side. It is named after A's, if there is one.
    at: Sequence[Symbol | None] = (None, None)
    # "A" or "B" where only one side has what is named.
    side: str | None = None
    # The ids that accept it.
    causes: tuple[str, ...] = ()
    backward: bool = False
    layer: str | None = None
    # Whether nothing but the model's result takes the value.
    is_at_a_result: bool = False
