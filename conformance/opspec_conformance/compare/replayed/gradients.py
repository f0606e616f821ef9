"""Whether two graphs of one function also have the same gradients.

They do, unless they train other weights, tie them differently, or stop a gradient. Only the last
needs a replay of the backward pass.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import replace

import numpy as np

from opspec.graph.replay import backward, op_of
from opspec.graph.symbols import Symbol, in_order
from opspec.spec.dtypes import Array
from opspec.spec.sharing import sharing
from opspec.trace.calls import INPUT, PARAMETER
from opspec_conformance.compare.replayed.elements import contents
from opspec_conformance.compare.replayed.findings import UNDECIDED, Finding
from opspec_conformance.compare.replayed.goals import Goal
from opspec_conformance.compare.replayed.layouts import Layout
from opspec_conformance.compare.replayed.matching import Matcher
from opspec_conformance.compare.replayed.model import Model, is_floating, is_view, operands
from opspec_conformance.compare.replayed.parameters import Parameters, Use
from opspec_conformance.compare.replayed.store import Store
from opspec_conformance.compare.replayed.wording import listed

# Gradients lose more digits to cancellation than values do, and rounded constants move them more.
_SAME, _PER_GAP = 1e-8, 20
_MOST_LIFTED = 24


def frozen_or_untied(matcher: Matcher, parameters: Parameters) -> Iterator[Finding]:
    models = matcher.a, matcher.b
    partners: dict[tuple[int, Symbol], list[tuple[Use, Use]]] = defaultdict(list)
    for uses in parameters.pairs:
        nodes = [model.node(use.leaf) for model, use in zip(models, uses, strict=True)]
        is_state = any(use.call.op and use.role in use.call.op.state for use in uses)
        for side, (ours, theirs) in enumerate((nodes, nodes[::-1])):
            if ours.op != PARAMETER or not ours.grad or is_state:
                continue
            if theirs.followed:
                partners[side, uses[side].leaf].append(uses)
            elif models[side].side.load(ours.grad).any():
                label = models[1 - side].label
                message = f"{uses[0].role} gets no gradient in {label}, where it is not trained"
                yield Finding("wiring", message, (uses[0].call, uses[1].call), label, backward=True)
    for (side, leaf), pairs in partners.items():
        if len(pairs) > 1 and _copies(models[1 - side], models[side], leaf) > 0:
            names = listed([models[1 - side].name(uses[1 - side].leaf) for uses in pairs])
            message = (
                f"the weights are not tied in {models[1 - side].label}: {names} are one parameter, "
                f"{models[side].name(leaf)}, in {models[side].label}"
            )
            last = max(pairs, key=lambda uses: matcher.a.position[uses[0].call])
            yield Finding("wiring", message, (last[0].call, last[1].call), backward=True)


def _copies(ours: Model, theirs: Model, leaf: Symbol) -> int:
    """How many more parameters with these elements we have. Equal ones may be mispaired."""
    found = (model.weights_with(theirs.contents(leaf)) for model in (ours, theirs))
    counts = [
        sum(m.kind(x) == PARAMETER for x in xs) for m, xs in zip((ours, theirs), found, strict=True)
    ]
    return counts[0] - counts[1]


class Stops:
    """Replays backward from random gradients of the goals, to see which stops only one side has."""

    def __init__(
        self, matcher: Matcher, parameters: Parameters, goals: Sequence[tuple[Goal, Layout]]
    ) -> None:
        self._matcher, self._parameters = matcher, parameters
        self._models = matcher.a, matcher.b
        self._seeds: tuple[dict[Symbol, Array], ...] = {}, {}
        generator = np.random.default_rng(0)
        for goal, layout in goals:
            ends = goal.a, goal.b
            is_followed = all(end.node.followed for end in ends) or any(x.node.grad for x in ends)
            if is_followed and all(is_floating(end.symbol) for end in ends):
                grad = generator.standard_normal(goal.a.symbol.shape)
                for seeds, end, array in zip(self._seeds, ends, (grad, layout(grad)), strict=True):
                    seeds[end.symbol] = seeds.get(end.symbol, 0) + array
        self._tolerance = _SAME + _PER_GAP * max(
            (m.gap for m in matcher.matches.values()), default=0
        )
        self._pairs = [
            uses
            for uses in parameters.pairs
            if all(m.node(use.leaf).followed for m, use in zip(self._models, uses, strict=True))
        ]

    def findings(self) -> Iterator[Finding]:
        stops = [
            (m, x)
            for m, seeds in zip(self._models, self._seeds, strict=True)
            for x in _stops(m, seeds)
        ]
        lifted: set[Symbol] = set()
        wrong, apart = self._compare(lifted) if stops else ([], set())
        tried: set[Symbol] = set()
        while wrong and len(tried) < _MOST_LIFTED:
            near = [(m, x) for m, x in stops if x not in tried and self._behind(m, x) & apart]
            if not near:
                break
            model, stop = max(
                near,
                key=lambda one: max(
                    map(self._matcher.a.position.__getitem__, self._behind(*one) & apart)
                ),
            )
            tried.add(stop)
            still_wrong, still_apart = self._compare(lifted | {stop})
            if mended := self._behind(model, stop) & apart - still_apart:
                yield self._named(model, stop, self._matcher.a.in_order(mended)[-1])
                lifted.add(stop)
                wrong, apart = still_wrong, still_apart
        if wrong:
            # No one stop explains it. Two formulas may also differ in their slope at a tie.
            last = self._matcher.a.in_order(wrong)[-1]
            kind = "wiring" if self._is_cut_off(last) else UNDECIDED
            message = "its gradient differs, though the results agree: look for a detach after it"
            if not lifted or kind != UNDECIDED:
                yield Finding(kind, message, (self._matcher.a.user(last), None), backward=True)

    def _is_cut_off(self, leaf: Symbol) -> bool:
        return self._distances.get(leaf, 0.0) > max(0.01, 10 * self._tolerance)

    def _behind(self, model: Model, stop: Symbol) -> set[Symbol]:
        """A's shared values and weights that a stop keeps the gradient from."""
        matcher = self._matcher
        shared = matcher.of_a if model is matcher.a else matcher.matches
        found = [
            x for x in in_order(operands(stop), shared.__contains__) if x in shared or not x.op
        ]
        if model is matcher.a:
            return set(found)
        weights = {theirs.leaf: ours.leaf for ours, theirs in self._parameters.pairs}
        weights |= {y: ours[0] for ours, theirs in self._parameters.bundles for y in theirs if ours}
        return {matcher.matches[x].a if x in shared else weights.get(x, x) for x in found}

    def _named(self, model: Model, stop: Symbol, source: Symbol) -> Finding:
        a, label = self._matcher.a, model.label
        if op_of(stop).name == "embedding":
            message = f"padding_index {stop.attrs['padding_index']} is set only in {label}"
            ends = (stop, None) if model is a else (a.user(source), stop)
            return Finding(
                "attribute", f"{message}, so that row gets no gradient", ends, label, backward=True
            )
        user = model.user(stop) if is_view(stop) else stop
        where = f"before {model.name(user)}" if user is not stop else f"in {model.name(stop)}"
        what = "its result" if source.op else a.name(source)
        message = f"{what} is detached {where}, only in {label}"
        place = source if source.op or a.kind(source) == INPUT else a.user(source)
        layer, (x,) = model.node(stop).layer, operands(stop)[:1]
        if model.kind(user) == "sub" and operands(user) == [x, stop]:
            # `x - detach(x)` is 0, and carries the gradient of a rule that replaces the true one.
            message = f"{label} has a gradient rule of its own here, which gives another gradient"
            return Finding(
                "wiring",
                message,
                (a.user(source), None if model is a else user),
                label,
                backward=True,
            )
        if layer and layer == model.node(user).layer and source.op:
            # A layer detaches its own input, so that layer is at fault.
            match = self._matcher.matches.get(user)
            place = user if model is a else match.a if match else place
            message = f"its input from {a.name(source)} is detached, only in {label}"
        return Finding(
            "wiring", message, (place, None if model is a else user), label, backward=True
        )

    def _compare(self, lifted: AbstractSet[Symbol]) -> tuple[list[Symbol], set[Symbol]]:
        """A's weights whose gradients differ, and all of its values whose gradients do."""
        matcher, ours, theirs = self._matcher, Store(), Store()
        apart: set[Symbol] = set()

        def keep(symbol: Symbol, grad: Array) -> Array:
            if symbol in matcher.of_a or symbol.op is None:
                ours[symbol] = grad
            return grad

        def check(symbol: Symbol, grad: Array) -> Array:
            theirs[symbol] = grad if symbol.op is None else np.zeros(())
            if (match := matcher.matches.get(symbol)) is None:
                return grad
            other = match.layout(ours[match.a]) if match.a in ours else np.zeros_like(grad)
            if _distance(other, grad, 0.0) <= self._tolerance:
                return other
            apart.add(match.a)
            return grad

        sizes = _flow_back(matcher.a, self._seeds[0], lifted, keep)
        _flow_back(matcher.b, self._seeds[1], lifted, check)
        apart |= {m.a for b, m in matcher.matches.items() if m.a in ours and b not in theirs}
        self._distances = self._of_weights(ours, theirs, sizes)
        wrong = [x for x, distance in self._distances.items() if distance > self._tolerance]
        return wrong, apart | set(wrong)

    def _of_weights(
        self, ours: Store, theirs: Store, sizes: Mapping[Symbol, float]
    ) -> dict[Symbol, float]:
        a, b = self._models
        counts = Counter(use.leaf for uses in self._pairs for use in uses)
        groups = [
            ([x.leaf], [y.leaf]) for x, y in self._pairs if counts[x.leaf] == counts[y.leaf] == 1
        ]
        distances: dict[Symbol, float] = {}
        for first, second in groups + self._parameters.bundles:
            weights = [_joined([m.value(x) for x in xs]) for m, xs in ((a, first), (b, second))]
            if first and contents(weights[0]) == contents(weights[1]):
                grads = [
                    np.sort(_joined([store[x] if x in store else np.zeros(x.shape) for x in xs]))
                    for store, xs in ((ours, first), (theirs, second))
                ]
                floor = max(sizes.get(x, 0.0) for x in first)
                distances |= dict.fromkeys(first, _distance(grads[0], grads[1], floor))
        return distances


def _joined(arrays: list[Array]) -> Array:
    return np.concatenate([np.ravel(array) for array in arrays] or [np.zeros(0)])


def _distance(a: Array, b: Array, floor: float) -> float:
    """A gradient that cancels to 0 is measured against `floor`, the size of what it came from."""
    a, b = np.nan_to_num(a, posinf=0, neginf=0), np.nan_to_num(b, posinf=0, neginf=0)
    scale = max(float(np.linalg.norm(a)), float(np.linalg.norm(b)), floor)
    return float(np.linalg.norm(a - b)) / scale if scale else 0.0


def _passes_to(symbol: Symbol) -> list[Symbol]:
    op = op_of(symbol)
    named = zip(op.inputs, symbol.inputs, strict=True)
    wanted = op.inputs if op.name == "detach" else op.differentiable
    return [
        x for name, x in named if x and name in wanted and is_floating(x) and is_floating(symbol)
    ]


def _is_stop(model: Model, symbol: Symbol) -> bool:
    if not symbol.op or not any(model.node(x).followed for x in _passes_to(symbol)):
        return False
    return not model.node(symbol).followed or symbol.attrs.get("padding_index") is not None


def _stops(model: Model, seeds: Mapping[Symbol, Array]) -> list[Symbol]:
    order = in_order(seeds)
    is_result = (model.program.links[x].output == "y" for x in order)
    return [x for x, y in zip(order, is_result, strict=True) if y and _is_stop(model, x)]


def _flow_back(
    model: Model,
    seeds: Mapping[Symbol, Array],
    lifted: AbstractSet[Symbol],
    on_total: Callable[[Symbol, Array], Array],
) -> dict[Symbol, float]:
    """Returns, for each leaf, the norm of the largest gradient that its own was made from."""
    wanted: set[Symbol] = set()
    for symbol in model.order:
        is_trained = model.node(symbol).followed and symbol.op is None
        if is_trained or (symbol.op and not wanted.isdisjoint(_passes_to(symbol))):
            wanted.add(symbol)
    sums, sizes = dict(seeds), dict[Symbol, float]()
    for symbol in reversed(model.order):
        if symbol not in sums or symbol not in wanted:
            continue
        grad = on_total(symbol, sums.pop(symbol))
        if symbol.op is None or model.program.links[symbol].output != "y":
            continue
        call = symbol
        if symbol in lifted and "padding_index" in symbol.attrs:
            call = replace(symbol, attrs=symbol.attrs | {"padding_index": None})
        elif symbol not in lifted and _is_stop(model, symbol) and not model.node(symbol).followed:
            continue
        if symbol.op.name in ("detach", "cast"):
            terms: Sequence[Array | None] = [grad]
        else:
            with np.errstate(all="ignore"), sharing():
                terms = backward(call, grad, [x and model.value(x) for x in symbol.inputs])
        size = max(float(np.linalg.norm(np.nan_to_num(grad))), sizes.get(symbol, 0.0))
        for x, term in zip(symbol.inputs, terms, strict=True):
            if x in wanted and x is not None and term is not None:
                sums[x] = sums[x] + term if x in sums else np.asarray(term)
                if x not in model.varying:
                    sizes[x] = max(sizes.get(x, 0.0), size)
    return sizes
