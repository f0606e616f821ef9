"""What a trace holds: the nodes of a graph, and their tensors."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opspec.primitives import SPEC
from opspec.spec.op import Attrs, Op, TensorInfo

FORMAT = 2
INDEX = "trace.json"
# The nodes that are no op. All but an opaque one have the one output `y`.
INPUT, OUTPUT = "input", "output"  # a tensor that enters or leaves the model
PARAMETER, CONSTANT = "parameter", "constant"  # one that the model holds, or any other
RANDOM, OPAQUE = "random", "opaque"  # a draw, and a function that the spec cannot express
KINDS = (INPUT, OUTPUT, PARAMETER, CONSTANT, RANDOM, OPAQUE)
LOSS = "cross_entropy"


@dataclass(frozen=True)
class Stored:
    """A tensor in a trace. Tensors with the same elements share an `id`, whatever their shapes.

    There is no `id` where the trace lacks the elements, as inside a fused kernel.
    """

    id: str | None
    dtype: str
    shape: tuple[int, ...]

    @property
    def info(self) -> TensorInfo:
        return TensorInfo(self.shape, self.dtype)

    @property
    def member(self) -> str:
        return f"{self.id}.npy"


class Link(NamedTuple):
    """A value of the graph: one output of one node."""

    node: "Node"
    output: str = "y"

    @property
    def stored(self) -> Stored:
        return self.node.outputs[self.output]


@dataclass(eq=False, repr=False)
class Node:
    """An op, a primitive, or one of `KINDS`."""

    op: str
    # The path of the innermost layer: "" for the model itself, and None outside it.
    layer: str | None
    source: str = ""
    attrs: Attrs = field(default_factory=dict)
    # The tensors of `feeds`. Only a trace that was read from a file has them.
    inputs: dict[str, Stored] = field(default_factory=dict)
    # The op's outputs, and `grad_<input>` for each gradient that this call alone produced.
    outputs: dict[str, Stored] = field(default_factory=dict)
    # Of a call, the gradient of `y` in the first backward pass. Of a parameter or an input, its
    # total gradient. Of an output, what arrived from the code that ran after the pass.
    grad: Stored | None = None
    # Where each input comes from. Format 1 does not say.
    feeds: dict[str, Link] = field(default_factory=dict)
    # The framework's function that ran.
    function: str = ""
    # Of a parameter, or of an input or output in its container.
    name: str = ""
    # Whether the framework's autodiff follows the result. Gradients pass only between those.
    followed: bool = False
    # Whether the result was moved into place by the reference, and is no kernel's to be judged.
    derived: bool = False
    # Set on the result of a function that is spelled out in several nodes, whose inner values
    # were never seen: that function's tensors. The gradients in `outputs` are theirs.
    arguments: dict[str, Link] = field(default_factory=dict)
    # (function, layer) for the code that ran since the entry before, in `compare`'s alignment.
    after: list[tuple[str, str | None]] = field(default_factory=list)

    @property
    def spec(self) -> Op:
        return SPEC[self.op].holding(self.inputs or self.feeds)

    @property
    def is_call(self) -> bool:
        """Whether this is a result that the framework computed, and that the spec can judge."""
        return self.op not in KINDS and not self.derived and self.outputs["y"].id is not None

    @property
    def tensors(self) -> list[Stored]:
        return [*self.inputs.values(), *self.outputs.values(), *filter(None, [self.grad])]

    @property
    def title(self) -> str:
        """What a report calls it."""
        return self.function if self.arguments or self.op in (RANDOM, OPAQUE) else self.op

    def __repr__(self) -> str:
        return f"<{self.title} in {self.layer!r}>"


@dataclass
class Summary:
    """What a trace says of the whole run."""

    producer: str
    accuracy: list[str] = field(default_factory=list)
    # How often each function outside the spec ran. None where the recorder cannot see them.
    outside: dict[str, int] | None = None
    # Calls of the ops inside a compiled graph, whose data the recorder could not see.
    traced: int = 0
    # The outputs that could not be seen, and the gradients that could not be followed.
    unseen: list[str] = field(default_factory=list)

    def add_unseen(self, name: str) -> None:
        self.unseen += [name] * (name not in self.unseen)


def loss_form(reduction: Any, smoothing: Any, weighted: bool, soft_labels: bool) -> str:
    """`Node.function` of a cross-entropy, with the options that the op does not have."""
    options = {
        f"reduction={reduction}": reduction != "mean",
        f"label_smoothing={float(smoothing):g}": smoothing != 0,
        "weight": weighted,
        "soft labels": soft_labels,
    }
    given = ", ".join(option for option, differs in options.items() if differs)
    return f"{LOSS}({given})" if given else LOSS
