"""Where one side holds a cast of the other's weights or inputs, both take the narrower."""

from collections.abc import Sequence

import numpy as np

from opspec.graph.behaviour import holds
from opspec.graph.symbols import Symbol
from opspec.spec.dtypes import round_to
from opspec.trace.calls import CONSTANT, INPUT, PARAMETER
from opspec_conformance.compare.replayed.elements import contents, fusions
from opspec_conformance.compare.replayed.model import Model, is_floating, size


def share_casts(a: Model, b: Model) -> None:
    leaves = {model: _leaves(model) for model in (a, b)}
    for wide, narrow in ((a, b), (b, a)):
        for dtype in sorted({x.dtype for x in leaves[narrow]}):
            wider = [x for x in leaves[wide] if not holds(dtype, x.dtype)]
            if wider:
                _round(wide, wider, narrow, leaves[narrow], dtype)


def _leaves(model: Model) -> list[Symbol]:
    """A constant number is left as it is: it may be equal to another's cast by chance."""
    return [
        x
        for x in model.order
        if is_floating(x)
        and (model.kind(x) in (INPUT, PARAMETER) or (model.kind(x) == CONSTANT and size(x) > 1))
    ]


def _round(
    wide: Model, wider: Sequence[Symbol], narrow: Model, theirs: Sequence[Symbol], dtype: str
) -> None:
    as_they_are = {narrow.program.links[x].stored.id for x in theirs}
    wider = [x for x in wider if wide.program.links[x].stored.id not in as_they_are]
    if not wider:
        return
    known = {x: contents(narrow.stored(x)) for x in theirs}
    casts = {key for x, key in known.items() if x.dtype == dtype}
    others = set(known.values()) - casts
    taken, rest = set(), {}
    for x in wider:
        array = wide.stored(x)
        if (key := contents(array)) not in others:
            cast = round_to(array, dtype)
            if np.isfinite(cast).sum() != np.isfinite(array).sum():
                continue
            if (key := contents(cast)) not in casts:
                rest[x] = key
                continue
            wide.rounded_to[x] = dtype
        taken.add(key)
    free = {x: known[x] for x in theirs if x.dtype == dtype and known[x] not in taken}
    for group in (*fusions(rest, free), *fusions(free, rest)):
        wide.rounded_to |= dict.fromkeys(rest.keys() & group, dtype)


def fused_or_split(a: Model, b: Model) -> set[Symbol]:
    """The weights that the other side holds too, but as pieces or as part of one."""
    if a is b:
        return set()
    if a.fused is None:
        a.fused = b.fused = _fused_or_split(a, b)
    return a.fused


def _fused_or_split(a: Model, b: Model) -> set[Symbol]:
    ours, theirs = (
        {
            x: m.contents(x)
            for x in m.order
            if m.is_weight(x)
            and size(x) > 1
            and x not in m.pinned
            and not other.weights_with(m.contents(x))
        }
        for m, other in ((a, b), (b, a))
    )
    return {x for group in (*fusions(ours, theirs), *fusions(theirs, ours)) for x in group}
