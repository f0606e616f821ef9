"""Compare two calls of one op whose results match, for what those results cannot show."""

from collections.abc import Iterator

import numpy as np

from opspec.graph.behaviour import ADDITIONS
from opspec.graph.replay import op_of
from opspec.graph.symbols import Symbol
from opspec.trace.calls import PARAMETER
from opspec_conformance.compare.replayed.closeness import typical
from opspec_conformance.compare.replayed.findings import NOTE, Finding
from opspec_conformance.compare.replayed.goals import End, Goal
from opspec_conformance.compare.replayed.guesses import attribute_in_words
from opspec_conformance.compare.replayed.matching import Matcher
from opspec_conformance.compare.replayed.model import Model, operands, root, size, users
from opspec_conformance.compare.values import explain, same_weights

_FAINT = 1e-3
_NUMBERS_AND_STATE = ("eps", "momentum", "unbiased")


def _same_calls(matcher: Matcher) -> Iterator[tuple[Symbol, Symbol]]:
    for b, match in list(matcher.matches.items()):
        is_result = matcher.b.program.links[b].output == "y"
        if b.op and is_result and matcher.a.kind(match.a) == matcher.b.kind(b):
            yield match.a, b


def hidden_by_results(matcher: Matcher) -> Iterator[Finding]:
    """An eps too small to show, and how running statistics are kept."""
    for a, b in _same_calls(matcher):
        updates = bool(a.attrs.get("training") and b.attrs.get("training")) and all(
            len(model.node(x).outputs.keys() & set(op_of(x).state)) == len(op_of(x).state)
            for model, x in ((matcher.a, a), (matcher.b, b))
        )
        for name in _NUMBERS_AND_STATE:
            ours, theirs = a.attrs.get(name, 0), b.attrs.get(name, 0)
            slack = 2.0**-23 * (1 if name == "momentum" else 4 * abs(ours))
            if abs(ours - theirs) <= slack or (name == "unbiased" and not updates):
                continue
            text, causes = attribute_in_words(name, ours, theirs)
            if name != "eps" and updates:
                kind = "convention" if name == "unbiased" else "attribute"
                yield Finding(kind, text, (a, b), causes=causes)
            elif not matcher.matches[b].forced:
                yield Finding(NOTE, f"{text}, which changes nothing in this run", (a, b))
        for name in op_of(a).state if updates else ():
            ours, theirs = (root(_input(x, name)) for x in (a, b))
            if matcher.a.is_weight(ours) and matcher.b.is_weight(theirs):
                arrays = matcher.a.stored(ours), matcher.b.stored(theirs)
                if not same_weights(*map(np.ravel, arrays)):
                    yield Finding("weights", f"{name} {explain(*arrays)}", (a, b))


def hidden_by_zeros(matcher: Matcher, seen: set[Symbol]) -> Iterator[Goal]:
    """Weights that start at 0 make any input give the same result, so the inputs must match."""
    for a, b in _same_calls(matcher):
        ours = [x for x in operands(a) if x in matcher.a.varying]
        theirs = [x for x in operands(b) if x in matcher.b.varying]
        if b in seen or len(ours) != 1 or len(theirs) != 1:
            continue
        seen.add(b)
        match = matcher.matches.get(root(theirs[0]))
        same = (match.a, *match.twins) if match else ()
        if root(ours[0]) in same or size(ours[0]) != size(theirs[0]):
            continue
        # Results of all zeros match each other, so `a` may be another call than `b`'s own.
        others = (user for x in same for user in users(matcher.a, x))
        if _is_muted(matcher.b, b) and _is_muted(matcher.a, a):
            if any(_is_muted(matcher.a, user) for user in others):
                continue
            yield _inputs_of(matcher, a, ours[0], theirs[0])


def hidden_by_sums(matcher: Matcher, seen: set[Symbol]) -> Iterator[Goal]:
    """A branch that starts at 1e-6 of the value that it is added to must match by itself."""
    for a, b in _same_calls(matcher):
        if matcher.b.kind(b) not in ADDITIONS or matcher.matches[b].gap or b in seen:
            continue
        seen.add(b)
        shared = [x for x in operands(b) if root(x) in matcher.matches]
        if len(shared) != 1 or matcher.matches[b].forced:
            continue
        match = matcher.matches[root(shared[0])]
        ours = [x for x in operands(a) if root(x) not in (match.a, *match.twins)]
        theirs = [x for x in operands(b) if x not in shared and x in matcher.b.varying]
        is_pair = len(ours) == len(theirs) == 1 and size(ours[0]) == size(theirs[0])
        if is_pair and 0 < typical(matcher.a.value(ours[0])) < _FAINT * typical(matcher.a.value(a)):
            yield _inputs_of(matcher, a, ours[0], theirs[0])


def _inputs_of(matcher: Matcher, call: Symbol, a: Symbol, b: Symbol) -> Goal:
    title = f"the input of {matcher.a.name(call)}"
    return Goal(
        End(a, matcher.a.node(a), title, (0, "")), End(b, matcher.b.node(b), title, (0, ""))
    )


def _is_muted(model: Model, call: Symbol) -> bool:
    op = op_of(call)
    names = op.inputs if op.name in ("mul", "matmul") else op.parameters[:1]
    weights = [x for name, x in zip(op.inputs, call.inputs, strict=True) if x and name in names]
    # A state that starts at 0 is no weight, and it is not 0 for long.
    if op.name in ("mul", "matmul"):
        weights = [x for x in weights if model.kind(root(x)) == PARAMETER]
    return any(x not in model.varying and not model.value(x).any() for x in weights)


def _input(call: Symbol, name: str) -> Symbol:
    found = call.inputs[op_of(call).inputs.index(name)]
    assert found is not None
    return found
