"""Functions outside the spec. A replay goes on from their recorded results."""

from collections import defaultdict
from collections.abc import Iterator

from opspec.graph.symbols import Symbol
from opspec.spec.dtypes import Array
from opspec.trace.calls import OPAQUE, Link, Node
from opspec_conformance.compare.audit import Auditor
from opspec_conformance.compare.bounded import Held, hold
from opspec_conformance.compare.replayed.findings import NOTE, UNDECIDED, Finding
from opspec_conformance.compare.replayed.goals import End, Goal
from opspec_conformance.compare.replayed.layouts import Layout
from opspec_conformance.compare.replayed.matching import Match, Matcher
from opspec_conformance.compare.replayed.model import Model, root
from opspec_conformance.compare.values import distance, roundoff

# How much a function may magnify the rounding of its arguments, and still be seen to be the same.
_GROWTH = 16
_PROVES_NOTHING = 0.1


def same_functions(a: Model, b: Model) -> list[tuple[Node, Node]]:
    """The calls of a function that both sides run equally often, on tensors of the same shapes."""
    calls: dict[object, tuple[list[Node], list[Node]]] = defaultdict(lambda: ([], []))
    for side, model in enumerate((a, b)):
        for node in model.side.trace.nodes:
            if node.op == OPAQUE and node.outputs and node.feeds:
                tensors = [(name, x.shape) for name, x in (node.inputs | node.outputs).items()]
                calls[node.function, *tensors][side].append(node)
    counted = (nodes for nodes in calls.values() if len(nodes[0]) == len(nodes[1]))
    return [pair for nodes in counted for pair in zip(*nodes, strict=True)]


def arguments(a: Model, b: Model, calls: list[tuple[Node, Node]]) -> Iterator[Goal]:
    for first, second in calls:
        for name in first.feeds:
            title = f"the argument {name} of {first.function}"
            sides = (a, first), (b, second)
            yield Goal(
                *(End(m.program.symbols[x.feeds[name]], x, title, (0, "")) for m, x in sides)
            )


def go_on_from_results(matcher: Matcher, calls: list[tuple[Node, Node]]) -> Iterator[Finding]:
    a, b = matcher.a, matcher.b
    for first, second in calls:
        for name, stored in second.outputs.items():
            ours, theirs = (
                a.program.symbols[Link(first, name)],
                b.program.symbols[Link(second, name)],
            )
            matcher.accept(theirs, Match(ours, Layout.plain(stored.shape)))
        before, after = (
            max(distance(a.side.load(x[name]), b.side.load(y[name])) for name in x)
            for x, y in ((first.inputs, second.inputs), (first.outputs, second.outputs))
        )
        u = roundoff(*(x.dtype for node in (first, second) for x in node.tensors))[0]
        names = [name for name in first.attrs if first.attrs[name] != second.attrs.get(name)]
        if names and after > 0:
            texts = [
                f"{name} {first.attrs[name]} against {second.attrs.get(name)}" for name in names
            ]
            kind = "attribute" if after > _GROWTH * (before + u) else UNDECIDED
            yield Finding(kind, f"{first.function}: {', '.join(texts)}", (ours, theirs))
        elif after <= min(_GROWTH * (before + u), _PROVES_NOTHING):
            message = f"both run {first.function}, which is outside the spec"
            yield Finding(NOTE, f"{message}; the replay goes on from A's results", (ours, theirs))
        else:
            message = (
                f"both run {first.function}, which is outside the spec, and its results are "
                f"{after:.2g} apart: give it the same arguments, bit for bit"
            )
            yield Finding(UNDECIDED, message, (ours, theirs))


def lone_arguments(model: Model, calls: list[tuple[Node, Node]]) -> list[Symbol]:
    paired = {node for pair in calls for node in pair}
    nodes = (x for x in model.side.trace.nodes if x.op == OPAQUE and x not in paired)
    return [model.program.symbols[link] for node in nodes for link in node.feeds.values()]


def lone_results(
    matcher: Matcher, calls: list[tuple[Node, Node]], auditor: Auditor
) -> Iterator[Finding]:
    """An opaque result is judged by the bound of what the other side runs in its place."""
    paired = {node for pair in calls for node in pair}
    for b, match in matcher.matches.items():
        sides = (matcher.a, match.a), (matcher.b, b)
        lone = [(m, x) for m, x in sides if m.kind(x) == OPAQUE and m.node(x) not in paired]
        if not lone:
            continue
        model, symbol = lone[0]
        message = f"{model.label} runs {model.node(symbol).function}, which is outside the spec"
        held = _held(matcher, model, symbol, b, auditor) if len(lone) == 1 else None
        if held and held.fault:
            yield Finding(
                "outside", f"{message}, and its result is wrong: {held.fault}", (match.a, b)
            )
        elif held and not held.doubt:
            outcome = "its result is within the bound of what the other side runs there"
            yield Finding(NOTE, f"{message}; {outcome}", (match.a, b))
        else:
            outcome = "no bound covers it: write it in simpler functions, or use assert_matches"
            yield Finding(UNDECIDED, f"{message}, and {outcome}", (match.a, b))


def _held(
    matcher: Matcher, model: Model, result: Symbol, in_b: Symbol, auditor: Auditor
) -> Held | None:
    """None if the other side lacks one of the arguments, or nothing shows that they are used."""
    other = matcher.b if model is matcher.a else matcher.a

    def carried(b: Symbol, array: Array) -> tuple[Link, Array]:
        match = matcher.matches[b]
        if model is matcher.a:
            return other.program.links[b], match.layout(array)
        return other.program.links[match.a], match.layout.undo(array, match.a.shape)

    given: dict[Link, Array] = {}
    symbols = [model.program.symbols[link] for link in model.node(result).feeds.values()]
    for x in (root(x) for x in symbols if x in model.varying):
        b = matcher.of_a.get(x) if model is matcher.a else x
        if b not in matcher.matches or b is None or model.program.recorded(x) is None:
            return None
        given.update([carried(b, model.stored(x))])
    if not given:
        return None
    link, array = carried(in_b, model.stored(result))
    if link in given:
        return None
    return hold(other.side, {link: array}, auditor.accuracy_of(model.side), result.dtype, given)[
        link
    ]


def passes_gradients(model: Model) -> list[Node]:
    return [x for x in model.side.trace.nodes if x.op == OPAQUE and x.followed and x.outputs]
