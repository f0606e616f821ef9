"""What a trace holds for each call, and how that is written in the file's index."""

from dataclasses import dataclass, field
from typing import Any

from opspec.ops import OPS
from opspec.spec.op import Attrs, Op, TensorInfo

FORMAT = 1
INDEX = "trace.json"
# Entries for the tensors that enter and leave the model. They have one output, `y`.
INPUT, OUTPUT = "input", "output"
LOSS = "cross_entropy"


@dataclass(frozen=True)
class Stored:
    """A tensor in a trace. Tensors with the same elements share an `id`, whatever their shapes."""

    id: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def info(self) -> TensorInfo:
        return TensorInfo(self.shape, self.dtype)

    @property
    def member(self) -> str:
        return f"{self.id}.npy"


@dataclass(eq=False)
class Node:
    """One call in a trace, or a tensor that enters or leaves the model."""

    op: str
    # The path of the innermost layer: "" for the model itself, and None outside it.
    layer: str | None
    source: str = ""
    attrs: Attrs = field(default_factory=dict)
    inputs: dict[str, Stored] = field(default_factory=dict)
    # The op's outputs, and `grad_<input>` for each gradient that this call alone produced.
    outputs: dict[str, Stored] = field(default_factory=dict)
    grad: Stored | None = None
    # (function, layer) for the code outside the spec that ran since the entry before.
    after: list[tuple[str, str | None]] = field(default_factory=list)

    @property
    def spec(self) -> Op:
        return OPS[self.op].holding(self.inputs)


@dataclass
class Summary:
    """What a trace says of the whole run."""

    producer: str
    accuracy: list[str] = field(default_factory=list)
    # How often each function outside the spec ran. None where the recorder cannot see them.
    outside: dict[str, int] | None = None
    # Calls of the ops inside a compiled graph, whose data the recorder could not see.
    traced: int = 0


def loss_form(reduction: Any, smoothing: Any, weighted: bool, soft_labels: bool) -> str:
    """The name in `Summary.outside` of a cross-entropy that the spec does not cover."""
    options = {
        f"reduction={reduction}": reduction != "mean",
        f"label_smoothing={float(smoothing):g}": smoothing != 0,
        "weight": weighted,
        "soft labels": soft_labels,
    }
    given = ", ".join(option for option, differs in options.items() if differs)
    return f"{LOSS}({given})" if given else LOSS
