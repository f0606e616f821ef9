"""What each side does between values that the two have in common."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from opspec.graph.symbols import Symbol, in_order
from opspec.spec.dtypes import Array
from opspec_conformance.compare.replayed.casts import fused_or_split
from opspec_conformance.compare.replayed.closeness import gaps
from opspec_conformance.compare.replayed.layouts import Layout, closest
from opspec_conformance.compare.replayed.model import (
    Model,
    NoValue,
    is_view,
    operands,
    run,
    size,
    step,
)


@dataclass(frozen=True, eq=False)
class Edit:
    """A change to one call or leaf, to see what it would do."""

    symbol: Symbol
    attrs: Mapping[str, Any] = field(default_factory=dict)
    # These change the call's inputs, stand in for the call, and change the result.
    before: Callable[[list[Any]], list[Any]] | None = None
    instead: Callable[[list[Any]], Array] | None = None
    after: Callable[[Array], Array] | None = None


class Part:
    """One side of a stretch: all that leads to `end` from shared values, weights and constants."""

    def __init__(
        self,
        model: Model,
        end: Symbol,
        is_shared: Callable[[Symbol], bool],
        value: Callable[[Symbol], Array] | None = None,
    ) -> None:
        self.model, self.end, self.value = model, end, value or model.value
        self.symbols = in_order([end], is_shared)
        self.starts = [x for x in self.symbols if is_shared(x)]
        self.nodes = [x for x in self.symbols if x.op and not is_shared(x)]
        self.leaves = [x for x in self.symbols if not x.op and not is_shared(x)]

    @property
    def calls(self) -> list[Symbol]:
        """The steps that compute with the model's data."""
        return [x for x in self.nodes if not is_view(x) and x in self.model.varying]

    @property
    def length(self) -> float:
        return sum(map(step, self.calls))

    def result(self, edits: Sequence[Edit] = ()) -> Array:
        """Raises `NoValue`."""
        by_symbol: dict[Symbol, list[Edit]] = defaultdict(list)
        for edit in edits:
            by_symbol[edit.symbol].append(edit)
        computed, changed = set(self.nodes), dict[Symbol, Array]()
        last_use = {x: node for node in self.nodes for x in operands(node)}
        for symbol in self.symbols:
            own = by_symbol.get(symbol, ())
            if symbol in computed and (own or not changed.keys().isdisjoint(symbol.inputs)):
                arrays = [
                    x and (changed[x] if x in changed else self.value(x)) for x in symbol.inputs
                ]
                array = _edited(symbol, arrays, own)
                for x in operands(symbol):
                    if last_use[x] is symbol:
                        changed.pop(x, None)
            elif own:
                array = self.value(symbol)
            else:
                continue
            for edit in own:
                array = np.asarray(edit.after(array)) if edit.after else array
            changed[symbol] = array
        return changed[self.end] if self.end in changed else self.value(self.end)


@dataclass(eq=False)
class Stretch:
    a: Part
    b: Part
    layout: Layout
    # On each side, the call that takes the end on the way to the next match.
    users: tuple[Symbol, Symbol] | None = None

    @classmethod
    def in_one_layout(cls, a: Part, b: Part) -> "Stretch":
        return cls(a, b, Layout.plain(b.end.shape))

    @property
    def parts(self) -> tuple[Part, Part]:
        return self.a, self.b

    def other(self, part: Part) -> Part:
        return self.b if part is self.a else self.a

    def results(self, edits: Sequence[Edit] = ()) -> tuple[Array, Array]:
        """Both ends, in B's layout if their sizes allow it. Raises `NoValue`."""
        with np.errstate(all="ignore"):
            a, b = self.a.result(edits), self.b.result(edits)
        if a.size != b.size:
            return a, b
        is_usual = (a.shape, b.shape) == (self.a.end.shape, self.layout.shape)
        return (self.layout if is_usual else closest(a, b)[0])(a), b

    def gaps(self, edits: Sequence[Edit] = ()) -> Array:
        try:
            a, b = self.results(edits)
        except NoValue:
            return np.array([np.inf])
        return gaps(a, b) if a.shape == b.shape else np.array([np.inf])

    @cached_property
    def unshared(self) -> list[tuple[Part, Symbol]]:
        """The weights and constants whose elements the other side does not hold."""
        return [
            (part, x)
            for part in self.parts
            for x in part.leaves
            if x not in part.model.pinned
            and not self.other(part).model.weights_with(part.model.contents(x))
            and (size(x) == 1 or x not in fused_or_split(self.a.model, self.b.model))
        ]


def _edited(symbol: Symbol, arrays: list[Any], edits: Sequence[Edit]) -> Array:
    instead = None
    try:
        for edit in edits:
            symbol = replace(symbol, attrs={**symbol.attrs, **edit.attrs}) if edit.attrs else symbol
            arrays = edit.before(arrays) if edit.before else arrays
            instead = edit.instead or instead
        return np.asarray(instead(arrays)) if instead else run(symbol, arrays)
    except ValueError as error:  # the shapes do not allow the edit
        raise NoValue(symbol) from error
