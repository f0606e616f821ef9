"""The values on which two models must agree: their outputs, and the losses made of those."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from opspec.graph.symbols import Symbol, in_order
from opspec.trace.calls import INPUT, LOSS, OPAQUE, OUTPUT, Link, Node
from opspec_conformance.compare.replayed import layouts
from opspec_conformance.compare.replayed.closeness import rms
from opspec_conformance.compare.replayed.layouts import Layout
from opspec_conformance.compare.replayed.matching import Matcher
from opspec_conformance.compare.replayed.model import (
    Model,
    NoValue,
    is_floating,
    operands,
    root,
    size,
)
from opspec_conformance.compare.replayed.slack import is_lost_in_float64

THE_LOSS = "the loss"


@dataclass(frozen=True, eq=False)
class End:
    symbol: Symbol
    node: Node
    title: str
    # Its pass through the model, and its name in that pass's result.
    key: tuple[int, str]


@dataclass(frozen=True, eq=False)
class Goal:
    a: End
    b: End


def outputs_of(model: Model) -> list[End]:
    nodes = [(turn, node) for turn, node in _by_pass(model) if node.op == OUTPUT]
    passes = len({turn for turn, _ in nodes})
    ends = []
    for turn, node in nodes:
        title = f"output {node.name}" if node.name and len(nodes) > passes else "the output"
        title += f" of pass {turn + 1}" * (passes > 1)
        ends.append(End(model.program.symbols[Link(node)], node, title, (turn, node.name)))
    return ends


def losses_of(model: Model) -> list[End]:
    """After each pass, the number that backward started from, or else a loss function's."""
    started, named = dict[int, End](), dict[int, End]()
    for turn, node in _by_pass(model):
        symbol = model.program.symbols.get(Link(node))
        if node.layer is None and node.is_call and symbol and size(symbol) == 1:
            end = End(symbol, node, THE_LOSS, (turn, ""))
            if node.grad is not None:
                started[turn] = end
            elif not model.consumers[symbol] and (LOSS in node.function or "loss" in node.function):
                named[turn] = end
    return [end for _, end in sorted((named | started).items()) if end.symbol in model.varying]


def _by_pass(model: Model) -> list[tuple[int, Node]]:
    turn, has_ended, found = 0, False, []
    for node in model.side.trace.nodes:
        if node.op == INPUT and has_ended:
            turn, has_ended = turn + 1, False
        has_ended |= node.op == OUTPUT
        found.append((turn, node))
    return found


def paired(matcher: Matcher, ours: list[End], theirs: list[End]) -> list[Goal]:
    """By name where both have it, then in order. Lists of unequal length go by their values."""
    named = defaultdict(list)
    for end in (*ours, *theirs):
        if any(not part.isdigit() for part in end.key[1].split(".") if part):
            named[end.key].append(end)
    goals = [Goal(*ends) for ends in named.values() if len(ends) == 2 and ends[1] in theirs]
    taken = {end for goal in goals for end in (goal.a, goal.b)}
    ours, theirs = ([end for end in ends if end not in taken] for ends in (ours, theirs))
    if len(ours) == len(theirs):
        goals += map(Goal, ours, theirs)
    else:
        fewer, more = sorted((ours, theirs), key=len)
        for end in fewer:
            options = [Goal(end, x) if fewer is ours else Goal(x, end) for x in more]
            sized = [goal for goal in options if size(goal.a.symbol) == size(goal.b.symbol)]
            if goal := next((x for x in sized if agreement(matcher, x)), sized and sized[0]):
                goals.append(goal)
                more = more[options.index(goal) + 1 :]
    return sorted(goals, key=lambda goal: matcher.b.position[goal.b.symbol])


def with_statistics(matcher: Matcher, model: Model, ends: list[End]) -> Iterator[Goal]:
    """A model with no state returns the running statistics that the other side's norms update."""
    other = matcher.b if model is matcher.a else matcher.a
    shared = matcher.of_a if model is matcher.a else {b: x.a for b, x in matcher.matches.items()}
    free = [x for x in other.order if other.is_statistic(x)]
    for end in ends if free else ():
        inputs = {shared[x] for x in in_order([end.symbol], shared.__contains__) if x in shared}
        options = [
            x for x in free if size(x) == size(end.symbol) and root(operands(x)[0]) in inputs
        ]
        if options:
            returned = model.value(end.symbol).ravel()
            nearest = min(options, key=lambda x: rms(other.value(x).ravel() - returned))
            free.remove(nearest)
            twin = End(nearest, end.node, end.title, end.key)
            yield Goal(end, twin) if model is matcher.a else Goal(twin, end)


def agreement(matcher: Matcher, goal: Goal) -> Layout | None:
    """The layout in which the two are the same value, if a port may return it so."""
    a, b = goal.a.symbol, goal.b.symbol
    if matcher.are_the_same(a, b):
        return Layout.plain(b.shape)
    try:
        ours, theirs = matcher.a.value(a), matcher.b.value(b)
    except NoValue:
        return None
    if ours.size != theirs.size:
        return None
    if (layout := layouts.exact(ours, theirs)) is None:
        if not (is_floating(a) and is_floating(b)):
            return None
        layout = layouts.closest(ours, theirs)[0]
        stretch = matcher.stretch(a, b, layout)
        if is_lost_in_float64(stretch):
            return layouts.fitting(a.shape, b.shape)[0]
        if matcher.is_in_doubt(stretch) or not matcher.slack.explains(stretch):
            return None
    return layout if is_usual(matcher, layout, goal) else None


def is_usual(matcher: Matcher, layout: Layout, goal: Goal) -> bool:
    """Channels may be first or last. Any other order must be one that the inputs have too."""
    a, b = goal.a.symbol, goal.b.symbol
    if layout.keeps_order or goal.a.node.op not in (OUTPUT, OPAQUE):
        return True
    inputs = (match for x, match in matcher.matches.items() if matcher.b.kind(x) == INPUT)
    has_other_inputs = any(not match.layout.keeps_order for match in inputs)
    if layout.moves_channels(a.shape) and a.ndim > 3:
        return has_other_inputs or a.shape != b.shape
    return has_other_inputs and a.shape != b.shape and layout.transposes(a.shape)


def is_computed_by_both(matcher: Matcher, model: Model, end: End) -> bool:
    """Whether the other side has this value too, if not as a result."""
    symbol = root(end.symbol)
    return symbol in (matcher.of_a if model is matcher.a else matcher.matches)
