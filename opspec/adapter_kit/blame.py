"""Whose code made a wrong tensor at a tap."""

from collections.abc import Callable, Collection, Iterable, Sequence

from opspec.adapter_kit.replica import INPUT_OF, OUTPUT_OF, Kind, Label
from opspec.trace.calls import INPUT, Node


def place_of(label: Label, nodes: Sequence[Node], taps: Sequence[str], odd: Collection[str]) -> str:
    """A wrong value was made by the code before its tap, and a gradient by the code after it.

    `nodes` are the recorded pass with these `taps`. Only one mode has a tap at the `odd` places.
    """
    is_forward, is_input = label.kind is Kind.TAPPED, label.name.startswith(INPUT_OF)
    owner, called = _layer_of(label.name), set(map(_layer_of, taps))
    is_outside = is_forward == is_input
    if is_outside:
        owner = owner.rpartition(".")[0]
        while owner and owner not in called:  # a list of layers has no code of its own
            owner = owner.rpartition(".")[0]
    between = _unwatched(label, nodes, taps) - {owner, *map(_layer_of, odd)}
    if is_forward and not is_outside and not between:
        return str(label)
    layers = " or ".join(f"layer {x}" if x else "the model" for x in (owner, *sorted(between)))
    return f"the {'forward' if is_forward else 'backward'} pass of {layers}, in {label}"


def _layer_of(tap: str) -> str:
    return tap.removeprefix(INPUT_OF).removeprefix(OUTPUT_OF).partition(" (")[0]


def _unwatched(label: Label, nodes: Sequence[Node], taps: Sequence[str]) -> set[str]:
    """The layers with a call between this tap and the next, as a list or a dict passes none."""
    sources = {node: [link.node for link in node.feeds.values()] for node in nodes}
    readers: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for source in sources[node]:
            readers[source].append(node)
    inputs = {node.name: node for node in nodes if node.op == INPUT}
    added = {
        tap: readers.get(inputs[f"1.{n}"], []) for n, tap in enumerate(taps) if f"1.{n}" in inputs
    }
    is_forward, ends = label.kind is Kind.TAPPED, {x for found in added.values() for x in found}
    reached = _reached(
        added.get(label.name, ()),
        (sources if is_forward else readers).__getitem__,
        lambda node: node not in ends and (is_forward or node.followed),
    )
    # What a tap keeps of its tensor is read by nothing.
    paths = (node.layer or "" for node in reached if sources[node] and readers[node])
    return {path.partition(".")[2] for path in paths if path.startswith("model")}


def _reached(
    start: Iterable[Node], after: Callable[[Node], list[Node]], passes: Callable[[Node], bool]
) -> set[Node]:
    found: set[Node] = set()
    pending = list(start)
    while pending:
        new = {node for node in after(pending.pop()) if passes(node)} - found
        found |= new
        pending += new
    return found
