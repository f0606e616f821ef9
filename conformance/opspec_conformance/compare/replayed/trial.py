"""What would match if one of B's values were one of A's."""

from collections.abc import Container

import numpy as np

from opspec.graph.symbols import Symbol
from opspec.spec.dtypes import Array
from opspec_conformance.compare.replayed import layouts
from opspec_conformance.compare.replayed.closeness import is_uniform
from opspec_conformance.compare.replayed.goals import Goal, is_usual
from opspec_conformance.compare.replayed.layouts import Layout
from opspec_conformance.compare.replayed.matching import Match, Matcher
from opspec_conformance.compare.replayed.model import (
    PRODUCT_STEP,
    Model,
    NoValue,
    is_floating,
    is_view,
    operands,
    run,
    step,
)

# How far a trial follows B, and how far past a product with weights.
TRIAL_REACH, _AFTER_WEIGHTS = 4 * PRODUCT_STEP, 8
# After a small mistake every value is near its like, and each such look costs several replays.
_MOST_MISSES = 2


def trial(
    matcher: Matcher, a: Symbol, b: Symbol, layout: Layout, goal: Goal
) -> tuple[dict[Symbol, Match], bool]:
    """The next matches if `b` were `a`, and whether the goal is then met without any."""
    model = matcher.b
    given = np.asarray(layout(matcher.a.value(a)), np.float64 if is_floating(b) else b.dtype)
    values, later, stopped = {b: given}, dict[Symbol, Match](), set[Symbol]()
    last_miss = matcher.misses + _MOST_MISSES
    after_a = set(_following(matcher.a, a, matcher.of_a, 2 * TRIAL_REACH))

    # Where floating steps did not match, a mask or an index that is made of them may by luck.
    unproved = set[Symbol]()

    def value(symbol: Symbol) -> Array:
        return values[symbol] if symbol in values else model.value(symbol)

    for x in _following(model, b, matcher.matches, TRIAL_REACH):
        if not stopped.isdisjoint(x.inputs):
            stopped.add(x)
            continue
        try:
            values[x] = run(x, [y and value(y) for y in x.inputs])
            exactly = matcher.misses >= last_miss
            match = (
                None if is_view(x) else matcher.find(x, values[x], value, (a, b), after_a, exactly)
            )
        except NoValue:
            stopped.add(x)
            continue
        is_unproved = not unproved.isdisjoint(x.inputs)
        if match and _is_news(values[x], given):
            stopped.add(x)
            if is_floating(x) or not is_unproved:
                later[x] = match
        elif is_unproved or (is_floating(x) and not is_view(x) and not match):
            unproved.add(x)
    end = goal.b.symbol
    return later, not later and end in values and _meets(matcher, goal, values[end])


def _is_news(array: Array, given: Array) -> bool:
    """Not the given value once more, nor one that would match whatever went in."""
    return not (array.size > 1 and is_uniform(array)) and not layouts.exact(given, array)


def _meets(matcher: Matcher, goal: Goal, array: Array) -> bool:
    try:
        layout = layouts.exact(matcher.a.value(goal.a.symbol), array)
    except NoValue:
        return False
    return layout is not None and is_usual(matcher, layout, goal)


def _following(
    model: Model, start: Symbol, shared: Container[Symbol], reach: float
) -> list[Symbol]:
    """What is computed from a value within reach on every path, in order."""
    depth, found = {start: 0.0}, []
    last = max(map(model.position.__getitem__, model.consumers[start]), default=0)
    for position in range(model.position[start] + 1, len(model.order)):
        if position > last:
            break
        x = model.order[position]
        before = [depth[y] for y in operands(x) if y in depth]
        if before and x not in shared:
            depth[x] = max(before) + step(x)
            if step(x) >= PRODUCT_STEP and not model.varying.issuperset(operands(x)[:2]):
                # A product with weights has its like on the other side, if a few steps on.
                depth[x] = max(depth[x], reach - _AFTER_WEIGHTS * reach / TRIAL_REACH)
            if depth[x] <= reach:
                found.append(x)
                last = max([last, *map(model.position.__getitem__, model.consumers[x])])
    return found
