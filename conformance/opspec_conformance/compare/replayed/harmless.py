"""Kernels outside their bound whose error moves no result further than rounding does."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from opspec.expected import is_gradient
from opspec.graph.symbols import Symbol, in_order
from opspec.spec.dtypes import FORMATS, Array, widen
from opspec.trace.calls import Link, Node
from opspec_conformance.compare.replayed.closeness import largest, typical
from opspec_conformance.compare.replayed.model import Model, NoValue, is_floating, operands, run
from opspec_conformance.compare.replayed.sums import is_within_its_terms
from opspec_conformance.engine.judge import expected_for
from opspec_conformance.engine.outcome import Kind, Outcome

_MOST_KINDS = 4


def harmless(
    model: Model, outcomes: Mapping[Node, Outcome], ends: Sequence[Symbol], accuracy: Sequence[str]
) -> set[Node]:
    """Calls of one op are tried together, as their errors add up."""
    by_op: dict[str, list[Node]] = defaultdict(list)
    found: set[Node] = set()
    for node, outcome in outcomes.items():
        if outcome.is_bad and is_within_its_terms(model, node, outcome, accuracy):
            found.add(node)
        elif outcome.is_bad:
            by_op[node.title].append(node)
    for nodes in list(by_op.values())[:_MOST_KINDS] if ends else ():
        errors = {}
        for node in nodes:
            if (error := _error(model, node, outcomes[node], accuracy)) is None:
                break
            errors[model.program.symbols[Link(node)]] = error
        else:
            found |= set(nodes) if _moves_nothing(model, errors, ends) else set()
    return found


def _error(model: Model, node: Node, outcome: Outcome, accuracy: Sequence[str]) -> Array | None:
    """The part of the result's error that is outside the bound. None if that is not all."""
    faults = outcome.faults
    if not faults or any(f.kind is not Kind.VALUE or not _is_followed(f.tensor) for f in faults):
        return None
    actual = {
        name: model.side.load(x) for name, x in node.outputs.items() if node.grad or name == "y"
    }
    expected = expected_for(model.side.trace.call(node), actual, accuracy)
    error = np.zeros(node.outputs["y"].shape)
    for fault in faults:
        right, got = expected[fault.tensor], actual[fault.tensor]
        if got.dtype.name not in FORMATS:
            return None
        with np.errstate(all="ignore"):
            off = np.where(right.share_of_bound(got) > 1, widen(got) - right.value, 0.0)
        limit = FORMATS[got.dtype.name].u * typical(right.value)
        # The gradients are not replayed with the error, so there it must be under one rounding.
        if not np.isfinite(off).all() or (node.grad and largest(off) > limit):
            return None
        error = off if fault.tensor == "y" else error
    return error


def _is_followed(tensor: str) -> bool:
    return tensor == "y" or is_gradient(tensor)


def _moves_nothing(model: Model, errors: Mapping[Symbol, Array], ends: Sequence[Symbol]) -> bool:
    try:
        right, moved = (_results(model, errors, ends, share) for share in (0.0, 1.0))
    except NoValue:
        return False
    for end in right:
        u = FORMATS[end.dtype].u if is_floating(end) else 0.0
        slack = u * typical(right[end])
        if not np.allclose(moved[end], right[end], u, slack, equal_nan=True):
            return False
    return True


def _results(
    model: Model, errors: Mapping[Symbol, Array], ends: Sequence[Symbol], share: float
) -> dict[Symbol, Array]:
    order, values = in_order(ends), dict[Symbol, Array]()
    last_use = {x: symbol for symbol in order for x in operands(symbol) if x not in ends}
    for symbol in order:
        if not values.keys().isdisjoint(symbol.inputs):
            arrays = [x and (values[x] if x in values else model.value(x)) for x in symbol.inputs]
            values[symbol] = run(symbol, arrays)
        if symbol in errors:
            array = values[symbol] if symbol in values else model.value(symbol)
            values[symbol] = array + share * errors[symbol]
        for x in operands(symbol):
            if last_use.get(x) is symbol:
                values.pop(x, None)
    return {end: values[end] for end in ends if end in values}
