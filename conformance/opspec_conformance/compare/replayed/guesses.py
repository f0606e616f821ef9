"""What a port may have done differently, each as an edit that would undo it."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from opspec.errors import SpecError
from opspec.graph.replay import op_of
from opspec.graph.symbols import Symbol
from opspec.ops import OPS
from opspec.spec.dtypes import Array
from opspec.trace.calls import INPUT
from opspec_conformance.causes.normalisation import BIASED, MOMENTUM_REVERSED, UNBIASED
from opspec_conformance.compare.replayed import layouts
from opspec_conformance.compare.replayed.closeness import are_equal
from opspec_conformance.compare.replayed.findings import Finding
from opspec_conformance.compare.replayed.model import is_view, operands, root, size
from opspec_conformance.compare.replayed.stretch import Edit, Part, Stretch
from opspec_conformance.compare.replayed.wording import (
    between,
    counterpart,
    shown,
    slice_in_words,
    step_in_words,
    times,
    use_of,
)
from opspec_conformance.compare.values import explain

_MOST_LAYOUTS, _MOST_GROUPS = 6, 12
# These say where the data lies, which may differ between faithful ports.
_OF_THE_LAYOUT = ("layout", "shape", "dtype")


@dataclass(frozen=True)
class Guess:
    edits: tuple[Edit, ...]
    finding: Callable[[], Finding]


def finding_at(stretch: Stretch, part: Part, symbol: Symbol, kind: str, message: str) -> Finding:
    ends = symbol, counterpart(stretch, part, symbol)
    return Finding(kind, message, ends if part is stretch.a else ends[::-1])


def attribute_finding(stretch: Stretch, part: Part, node: Symbol, attrs: dict[str, Any]) -> Finding:
    """`attrs` are the other side's values."""
    texts, kind = [], "attribute"
    causes: tuple[str, ...] = ()
    for name, value in attrs.items():
        a, b = (node.attrs[name], value)[:: 1 if part is stretch.a else -1]
        text, causes = attribute_in_words(name, a, b)
        kind = "convention" if name == "unbiased" else kind
        texts.append(text)
    found = finding_at(stretch, part, node, kind, ", and ".join(texts))
    return Finding(kind, found.message, found.at, causes=causes * (len(attrs) == 1))


def attribute_in_words(name: str, a: Any, b: Any) -> tuple[str, tuple[str, ...]]:
    """With the ids that accept it."""
    if name == "training":
        modes = ["training" if value else "eval" for value in (a, b)]
        return f"training mode differs: {modes[0]} in A against {modes[1]} in B", ()
    if name == "approximate":
        forms = ["exact" if value == "none" else value for value in (a, b)]
        return f"{forms[0]} GELU against {forms[1]}", ()
    if name == "unbiased":
        sides = "BA" if a else "AB"
        text = f"{sides[0]} stores the biased running variance, and {sides[1]} the unbiased one"
        return f"{text} [{BIASED.id}]", (BIASED.id, UNBIASED.id)
    text = f"{name} {shown(a)} against {shown(b)}"
    if name == "momentum" and abs(a + b - 1) < 1e-6:
        hint = "as the weight of the new value; Paddle's argument weights the old"
        return f"{text} ({hint})", (MOMENTUM_REVERSED.id,)
    if name in ("scale", "divisor") and isinstance(a, float) and isinstance(b, float) and a and b:
        text += f": the scale is {times(b / a if name == 'scale' else a / b)} A's"
    return text, ()


def copied_attributes(stretch: Stretch) -> Iterator[Guess]:
    """Where both sides run one op, each attribute in which they differ."""
    for node in stretch.a.nodes:
        other = counterpart(stretch, stretch.a, node)
        if is_view(node) or other not in stretch.b.nodes or op_of(other).name != op_of(node).name:
            continue
        if op_of(node).name == "slice":
            if other.attrs != node.attrs and other.ndim == node.ndim:
                message = f"it takes {slice_in_words(node)} against {slice_in_words(other)}"
                finding = partial(finding_at, stretch, stretch.a, node, "attribute", message)
                yield Guess((Edit(node, other.attrs),), finding)
            continue
        for name, value in other.attrs.items():
            if name not in _OF_THE_LAYOUT and repr(value) != repr(node.attrs[name]):
                yield _with_attributes(stretch, stretch.a, node, {name: value})


def other_attributes(stretch: Stretch, part: Part) -> Iterator[Guess]:
    for node in part.calls:
        choices = {name: _values(node, name) for name in node.attrs if name not in _OF_THE_LAYOUT}
        changes = [{name: value} for name, values in choices.items() for value in values]
        words = [name for name in choices if isinstance(node.attrs[name], str)]
        for first, second in itertools.combinations(words, 2):
            both = itertools.product(choices[first], choices[second])
            changes += [{first: x, second: y} for x, y in both]
        for change in changes:
            if _is_valid(node, change):
                yield _with_attributes(stretch, part, node, change)


def _with_attributes(stretch: Stretch, part: Part, node: Symbol, attrs: dict[str, Any]) -> Guess:
    return Guess((Edit(node, attrs),), partial(attribute_finding, stretch, part, node, attrs))


def _is_valid(node: Symbol, change: dict[str, Any]) -> bool:
    try:
        checked = op_of(node).check(*(x and x.info for x in node.inputs), **node.attrs | change)
    except SpecError:
        return False
    return all(checked[name] == value != node.attrs[name] for name, value in change.items())


def _values(node: Symbol, name: str) -> Sequence[Any]:
    value, x, op = node.attrs[name], operands(node)[0], op_of(node)
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, str):
        return list(dict.fromkeys(re.findall(r"\w+", op.rules.get(name, ""))))
    if name == "groups":
        channels = x.shape[-1 if node.attrs.get("layout") == "NHWC" else 1]
        divisors = [n for n in range(1, channels + 1) if channels % n == 0]
        return divisors[:_MOST_GROUPS] + divisors[_MOST_GROUPS:][-1:]
    if name in ("axis", "axes"):
        return [axis if name == "axis" else (axis,) for axis in range(x.ndim)]
    if name == "correction":
        return [type(value)(0), type(value)(1)]
    if name in ("padding", "widths") and value:
        splits = [[(n, sum(pair) - n) for n in range(min(sum(pair), 6) + 1)] for pair in value]
        even = [((n, n),) * 2 for n in range(4)] + [((0, 1),) * 2] if name == "padding" else []
        # With a stride, more padding at the end may change nothing, so the least comes first.
        return sorted([*itertools.islice(itertools.product(*splits), 50), *even], key=np.sum)
    return [(n, n) for n in (1, 2, 3)] if name in ("stride", "dilation", "kernel") else ()


def copied_weights(stretch: Stretch, made: bool = False) -> Iterator[list[Guess]]:
    """For each of A's weights, B's of its size in each layout, the closest first.

    With `made`, so are the tables and masks that a side makes of its weights.
    """
    a, b = stretch.parts
    for ours in _given(a, made):
        found: list[tuple[Any, Guess]] = []
        for theirs in (x for x in _given(b, made) if not made or x.op or ours.op):
            is_alike = (ours in a.model.varying) == (theirs in b.model.varying)
            if size(ours) == size(theirs) and is_alike:
                found += _copies(stretch, ours, theirs)
        yield [guess for _, guess in sorted(found, key=lambda one: one[0])]


def _given(part: Part, made: bool) -> list[Symbol]:
    model = part.model
    taken = {root(x) for node in part.nodes if _takes_data(part, node) for x in operands(node)}
    tables = [x for x in part.nodes if made and x in taken and x not in model.varying]
    return [x for x in (*part.leaves, *tables) if size(x) > 1 or x in model.varying]


def _takes_data(part: Part, node: Symbol) -> bool:
    return not is_view(node) and (node in part.model.varying or op_of(node).name == "embedding")


def _copies(stretch: Stretch, ours: Symbol, theirs: Symbol) -> Iterator[tuple[Any, Guess]]:
    first, second = stretch.a.value(ours), stretch.b.value(theirs)
    closest, alike = layouts.closest(second, first)
    fitting = layouts.fitting(theirs.shape, ours.shape)[:_MOST_LAYOUTS]
    merged = itertools.islice(layouts.possible(theirs.shape, ours.shape), 2 * _MOST_LAYOUTS)
    options = [*[closest] * (alike > 0.9), *fitting, *(merged if ours.ndim != theirs.ndim else ())]
    is_other_role = use_of(stretch.a, ours)[1] != use_of(stretch.b, theirs)[1]
    for rank, layout in enumerate(options):
        array = np.asarray(layout(second), first.dtype)
        edit = Edit(ours, after=partial(_constant, array))
        edits = () if are_equal(first, array) else (edit,)
        guess = Guess(edits, partial(_weight_finding, stretch, ours, first, array))
        yield (is_other_role, -round(alike, 1), rank), guess


def _constant(array: Array, _: Array) -> Array:
    return array


def _weight_finding(stretch: Stretch, leaf: Symbol, ours: Array, theirs: Array) -> Finding:
    part = stretch.a
    user, role = use_of(part, leaf)
    if part.model.kind(leaf) == INPUT:
        return input_finding(stretch, leaf, ours, theirs)
    if leaf.op and op_of(leaf).name == "embedding":
        return finding_at(stretch, part, leaf, "weights", f"the result {explain(ours, theirs)}")
    is_index = user.op is not None and role in user.op.indices
    message = f"{role} {explain(ours, theirs)}"
    return finding_at(stretch, part, user, "input" if is_index else "weights", message)


def input_finding(stretch: Stretch, leaf: Symbol, ours: Array, theirs: Array) -> Finding:
    model = stretch.a.model
    name = model.node(leaf).name
    several = sum(model.kind(x) == INPUT for x in model.order) > 1
    how = explain(ours, theirs, images=True)
    is_binary = ours.shape == theirs.shape and np.isin(ours, (0, 1)).all()
    how = "is inverted" if is_binary and np.array_equal(ours == 0, theirs == 1) else how
    message = f"the model's input {f'{name} ' * (several and bool(name))}{how}"
    return Finding("input", message, (model.user(leaf), stretch.b.model.user(stretch.b.end)))


def swapped_weights(stretch: Stretch) -> Iterator[Guess]:
    part = stretch.a
    for x, y in itertools.combinations(part.leaves, 2):
        if x.shape == y.shape and size(x) > 1:
            edits = [Edit(p, after=partial(_constant, part.value(q))) for p, q in ((x, y), (y, x))]
            (user, first), (_, second) = use_of(part, x), use_of(part, y)
            message = f"{first} is swapped with {second}"
            yield Guess(tuple(edits), partial(finding_at, stretch, part, user, "weights", message))


def other_operands(stretch: Stretch, part: Part) -> Iterator[Guess]:
    """An input of one call left out, inverted, or in the place of another."""
    for node in part.calls:
        op = op_of(node)
        present = [
            (n, name, x)
            for n, (name, x) in enumerate(zip(op.inputs, node.inputs, strict=True))
            if x
        ]

        def guess(change: dict[int, Any], kind: str, message: str, node: Symbol = node) -> Guess:
            edit = Edit(node, before=partial(_changed, change))
            return Guess((edit,), partial(finding_at, stretch, part, node, kind, message))

        for number, name, x in present:
            kind = "weights" if name in op.parameters else "wiring"
            if op.name in OPS and name in op.optional and name not in op.state:
                message = f"{name} is present only in {part.model.label}"
                yield guess({number: lambda _: None}, kind, message)
            if x.dtype == "bool":
                mask = "the mask" if name in ("mask", "condition") else name
                yield guess({number: lambda xs, n=number: ~xs[n]}, kind, f"{mask} is inverted")
        for (first, one, x), (second, other, y) in itertools.combinations(present[:4], 2):
            are_data = x in part.model.varying and y in part.model.varying
            if are_data and not op.commutes and (x.shape == y.shape or "axis" in node.attrs):
                swap = {first: lambda xs, n=second: xs[n], second: lambda xs, n=first: xs[n]}
                named = f"{one} and {other} are swapped" if one.isalpha() and one != "x" else ""
                order = f"{op.name} takes its inputs in another order"
                yield guess(swap, "wiring", named or order)


def _changed(change: dict[int, Any], arrays: list[Any]) -> list[Any]:
    return [change[n](arrays) if n in change else array for n, array in enumerate(arrays)]


def skipped_calls(stretch: Stretch, part: Part) -> Iterator[Guess]:
    for node in part.calls:
        for number, x in enumerate(node.inputs):
            if x is not None and x in part.model.varying and x.info == node.info:
                edit = Edit(node, instead=lambda arrays, n=number: arrays[n])  # type: ignore[misc]
                yield Guess((edit,), partial(lone_call, stretch, part, node))


def lone_call(stretch: Stretch, part: Part, node: Symbol) -> Finding:
    model, label = part.model, part.model.label
    others = [root(x) for x in operands(node) if x not in model.varying]
    kind, message = "wiring", f"{step_in_words(part, node)} runs only in {label}"
    if len(others) == 1 and (op_of(node).name not in OPS or op_of(node).name == "add"):
        values = np.unique(part.value(others[0]))
        if len(values) == 1 and op_of(node).name in ("mul", "div"):
            ratio = float(values[0]) ** ((op_of(node).name == "mul") == (label == "B") or -1)
            kind, message = "attribute", f"{message}: the scale is {times(ratio)} A's"
        elif model.node(others[0]).name:
            kind, message = "weights", f"{model.node(others[0]).name} is present only in {label}"
    message = message.replace(f"only in {label}", f"only in {label}, {between(part)}")
    ends = (node, None) if part is stretch.a else (None, node)
    return Finding(kind, message, ends, side=label)
