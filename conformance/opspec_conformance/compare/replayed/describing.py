"""What each side does in a stretch whose cause is not known, and how the results differ."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from opspec.graph.symbols import Symbol
from opspec_conformance.compare.replayed import layouts
from opspec_conformance.compare.replayed.closeness import are_equal
from opspec_conformance.compare.replayed.findings import Finding
from opspec_conformance.compare.replayed.model import NoValue, is_view, size
from opspec_conformance.compare.replayed.stretch import Part, Stretch
from opspec_conformance.compare.replayed.wording import (
    between,
    call_in_words,
    listed,
    start_in_words,
    use_of,
    value_in_words,
    what_runs,
)
from opspec_conformance.compare.values import explain


def described(stretch: Stretch, starts_of_b: Sequence[Symbol]) -> Finding:
    """`starts_of_b` are the values of A that B's part starts from."""
    a = stretch.a
    working = [part for part in stretch.parts if part.calls]
    other_starts = [value_in_words(a.model, x) for x in starts_of_b if x not in a.starts]
    if not working:
        return _other_operand(stretch, other_starts)
    effect = f"the result {_effect(stretch)}"
    if len(working) == 1 and not other_starts:
        (part,) = working
        message = f"{what_runs(part)} runs only in {part.model.label}, {between(part)}; {effect}"
        ends = (part.calls[-1], None) if part is a else (None, part.calls[-1])
        return Finding("wiring", message, ends, side=part.model.label)
    kinds = [[part.model.kind(x) for x in part.calls] for part in stretch.parts]
    if kinds[0] == kinds[1] and len(kinds[0]) > 1 and (first := _first_apart(stretch)):
        effect = f"the first result to differ is that of {first[0]}, and in the end {effect}"
        return Finding("function", f"{between(a)}, both run the same calls; {effect}", first[1])
    runs = [what_runs(part) for part in stretch.parts]
    work = f"A runs {runs[0]} and B runs {runs[1]}"
    clauses = [f"{between(a)}, {f'both run {runs[0]}' if kinds[0] == kinds[1] else work}"]
    clauses += [f"B takes {listed(other_starts)} there"] * bool(other_starts)
    own = [_own_weights(stretch, part) for part in stretch.parts]
    clauses += [f"A's {own[0]} and B's {own[1]} hold other values"] * all(own)
    lasts = [(part.calls or [part.end])[-1] for part in stretch.parts]
    return Finding("function", "; ".join([*clauses, effect]), lasts)


def _first_apart(stretch: Stretch) -> tuple[str, tuple[Symbol, Symbol]] | None:
    a, b = stretch.parts
    for x, y in zip(a.calls, b.calls, strict=True):
        with suppress(NoValue):
            if layouts.exact(a.value(x), b.value(y)) is None:
                return call_in_words(a.model, x), (x, y)
    return None


def _other_operand(stretch: Stretch, other_starts: list[str]) -> Finding:
    """Neither side computes anything: they only pass on shared values."""
    start, users = start_in_words(stretch.a), list(stretch.users or (stretch.a.end, stretch.b.end))
    is_result = users[0] is stretch.a.end or is_view(users[0])
    ours, theirs = (np.sort(part.result(), axis=None) for part in stretch.parts)
    if ours.shape == theirs.shape and np.allclose(ours, theirs, 1e-9, 0, equal_nan=True):
        message = f"the result of {start} is arranged differently: it {_effect(stretch)}"
        # The layer that rearranges it is at fault, and not the one that takes it.
        if stretch.a.nodes and stretch.a.model.node(stretch.a.end).layer:
            users = [part.end for part in stretch.parts]
    else:
        message = f"it is fed by {start} in A, but by {listed(other_starts)} in B"
    return Finding("wiring", message, users, is_at_a_result=is_result)


def _own_weights(stretch: Stretch, part: Part) -> str:
    leaves = [x for owner, x in stretch.unshared if owner is part and size(x) > 1]
    return listed([use_of(part, x)[1] for x in leaves]) if leaves else ""


def _effect(stretch: Stretch) -> str:
    try:
        ours, theirs = stretch.a.result(), stretch.b.result()
    except NoValue:
        return "cannot be computed on one side"
    if ours.size == theirs.size and stretch.layout.shape == theirs.shape:
        undone = stretch.layout.undo(theirs, ours.shape)
        theirs = theirs if are_equal(ours, undone) else undone
    return explain(ours, theirs)
