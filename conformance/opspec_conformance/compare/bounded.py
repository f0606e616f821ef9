"""Hold arrays that another runtime computed against the propagated bound of a trace's graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from opspec.graph.behaviour import holds
from opspec.graph.judging import Judged
from opspec.graph.symbols import Symbol, in_order
from opspec.graph.wording import fault_lines
from opspec.spec.dtypes import FLOATS, Array, round_to
from opspec.trace.bounded import Bounded
from opspec.trace.calls import Link, Node, Stored
from opspec.trace.program import Program
from opspec_conformance.compare.side import Side


@dataclass(frozen=True)
class Held:
    """How one array fared. With a `fault` or a `doubt`, its `share` of the bound proves nothing."""

    share: float
    distance: float
    fault: str | None = None
    doubt: str | None = None


def hold(
    side: Side,
    arrays: Mapping[Link, Array],
    accuracy: Sequence[str],
    dtype: str | None = None,
    given: Mapping[Link, Array] | None = None,
) -> dict[Link, Held]:
    """The graph runs in `dtype` where that is narrower, and goes on from each array and `given`."""
    program, twins = _narrowed(side, dtype)

    def symbols(named: Mapping[Link, Array]) -> dict[Link, Symbol]:
        return {link: program.symbols[Link(twins[link.node], link.output)] for link in named}

    results, others = symbols(arrays), symbols(given or {})
    known = {**(given or {}), **arrays}
    used = {x for symbol in in_order(results.values()) for x in symbol.inputs}
    cuts = {x: known[link] for link, x in (others | results).items() if x in used}
    blind = Bounded(program, results, cuts={x: known[link] for link, x in others.items()}).blind
    # A copy is computed from its inputs, though the value itself is given to later steps.
    bounded = Bounded(
        program, {link: replace(x) if x.op else x for link, x in results.items()}, cuts=cuts
    )
    (judged,) = bounded.judge([arrays], accuracy=accuracy)
    return {link: _held(one, blind.get(link)) for link, one in judged.items()}


def _held(judged: Judged, blind: str | None) -> Held:
    held = Held(judged.share, judged.distance)
    if judged.is_wrong and blind:
        return replace(held, doubt=f"it depends on {blind}, which no bound covers")
    if judged.is_wrong:
        return replace(held, fault="; ".join(fault_lines(judged)))
    is_exact = not judged.expected.bound.any()
    if judged.is_mostly_free or (judged.passes_zeros and not is_exact):
        return replace(held, doubt="its bound is so wide that all zeros would pass")
    return held


def _narrowed(side: Side, dtype: str | None) -> tuple[Program, dict[Node, Node]]:
    """With each node's twin in that program."""
    originals: dict[Stored, Stored] = {}

    def narrow(stored: Stored) -> Stored:
        is_number = stored.dtype == "float64" and not stored.shape
        if dtype is None or stored.dtype not in FLOATS or is_number or holds(dtype, stored.dtype):
            return stored
        originals[twin := replace(stored, dtype=dtype)] = stored
        return twin

    def load(stored: Stored) -> Array:
        array = side.load(originals.get(stored, stored))
        return round_to(array, stored.dtype) if stored in originals else array

    twins: dict[Node, Node] = {}
    for node in side.trace.nodes:
        outputs = {name: narrow(x) for name, x in node.outputs.items()}
        feeds = {name: Link(twins[x.node], x.output) for name, x in node.feeds.items()}
        attrs = node.attrs | ({"dtype": outputs["y"].dtype} if node.op == "cast" else {})
        twins[node] = replace(node, outputs=outputs, feeds=feeds, attrs=attrs)
    return Program(list(twins.values()), load), twins
