"""What an audit or a comparison found."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from opspec_conformance.causes.catalogue import unused
from opspec_conformance.engine.outcome import Verdict
from opspec_conformance.reporting.accepted import accepted_layers

# The verdict's first words, by kind of difference.
KINDS = {
    "attribute": "an attribute",
    "convention": "a convention",
    "weights": "the weights",
    "input": "the input",
    "kernel": "a kernel outside its bound",
    "overflow": "a value past the range of one side's dtype",
    "wiring": "the wiring",
    "result": "an array outside its bound",
    "function": "the function that is computed",
    "outside": "code outside the spec",
}


@dataclass
class Difference:
    kind: str
    layer: str
    message: str
    # The layer's name in the second trace, and the line of each model that made the call.
    other_layer: str | None = None
    sources: list[str] = field(default_factory=list)
    # "A" or "B" where only one side is at fault.
    side: str | None = None
    # The position in `CompareReport.rows`.
    row: int = 0
    backward: bool = False

    def __str__(self) -> str:
        alias = f" ({self.other_layer} in B)" if self.other_layer not in (None, self.layer) else ""
        return f"{self.layer}{alias}: {self.message}"


@dataclass
class Row:
    """One call, or one pair of calls. A value is None where there is nothing to measure."""

    op: str
    layers: list[str | None]
    shares: list[float | None]
    # Relative L2 differences between the two sides.
    difference: float | None = None
    gradient_difference: float | None = None

    @property
    def name(self) -> str:
        return next(layer for layer in self.layers if layer is not None)


@dataclass
class CompareReport:
    sides: list[str]
    rows: list[Row]
    differences: list[Difference]
    checked: list[str]
    unchecked: list[str]
    notes: list[str] = field(default_factory=list)
    # The layers that needed each accepted cause, by its id.
    accepted: dict[str, list[str]] = field(default_factory=dict)
    # What could not be judged, each with what would settle it.
    undecided: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.in_order()

    def in_order(self) -> Self:
        """As they happened: the forward pass in order, then the backward pass in reverse."""
        self.differences.sort(key=lambda d: (d.backward, -d.row if d.backward else d.row))
        return self

    def accepting(self, asked: Sequence[str], uses: Sequence[tuple[str, str]]) -> Self:
        for cause, layer in dict.fromkeys(uses):
            self.accepted.setdefault(cause, []).append(layer)
        self.notes[:0] = accepted_layers(self.accepted) + unused(asked, self.accepted)
        return self

    @property
    def largest_share(self) -> tuple[float, str] | None:
        """The largest share of a bound that a call used, and where."""
        shares = [
            (share, f"{layer} in {'AB'[side]}" if len(self.sides) > 1 else str(layer))
            for row in self.rows
            for side, (layer, share) in enumerate(zip(row.layers, row.shares, strict=True))
            if share is not None
        ]
        return max(shares, key=lambda item: item[0], default=None)

    @property
    def verdict(self) -> Verdict:
        if self.differences:
            return Verdict.FAULT
        is_open = self.undecided or self.largest_share is None
        return Verdict.UNDECIDED if is_open else Verdict.CONFORMS
