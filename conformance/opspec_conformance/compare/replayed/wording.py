"""The words for what a stretch holds."""

import math
from typing import Any

from opspec.graph.symbols import Symbol
from opspec.ops import OPS
from opspec.trace.calls import INPUT
from opspec_conformance.compare.replayed.model import Model, is_view, operands, root
from opspec_conformance.compare.replayed.stretch import Part, Stretch

_LISTED = 6
_ADDITIONS = ("add", "broadcast_add", "sub")
_TIMES = {2.0: "twice", 0.5: "half of", -1.0: "the negative of"}


def shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return str(value)


def times(ratio: float) -> str:
    """As in "the scale is twice A's"."""
    return _TIMES.get(float(f"{ratio:.4g}"), f"{ratio:.5g} times") if math.isfinite(ratio) else ""


def listed(items: list[str]) -> str:
    return ", ".join(items[:_LISTED] + ["..."] * (len(items) > _LISTED)) or "nothing"


def what_runs(part: Part) -> str:
    steps = part.calls or [x for x in part.nodes if part.model.kind(x) not in ("cast", "detach")]
    owners = dict.fromkeys(part.model.owner(x) for x in steps)
    begun = {part.model.owner(x) for x in part.starts if x.op}
    return listed(["the rest of " * (x in begun) + call_in_words(part.model, x) for x in owners])


def call_in_words(model: Model, symbol: Symbol) -> str:
    node = model.node(symbol)
    title = "add" if node.title == "broadcast_add" else node.title
    return f"{title} ({node.layer})" if node.layer else title


def step_in_words(part: Part, symbol: Symbol) -> str:
    """Its call, or if the sides share a value inside that call, which step of it this is."""
    model, owner = part.model, part.model.owner(symbol)
    is_inside = owner not in part.nodes or any(
        x.op and model.owner(x) is owner for x in part.starts
    )
    return f"{model.kind(symbol)} inside " * is_inside + call_in_words(model, owner)


def start_in_words(part: Part) -> str:
    starts = part.starts or [x for x in part.leaves if part.model.kind(x) == INPUT]
    latest = part.model.in_order(starts)[-1:]
    return value_in_words(part.model, latest[0]) if latest else "the start"


def between(part: Part) -> str:
    user = part.model.user(part.end)
    is_used = user is not part.end and not is_view(user) and part.model.node(user).layer is not None
    return (
        f"between {start_in_words(part)} and {part.model.name(user) if is_used else 'the output'}"
    )


def use_of(part: Part, leaf: Symbol) -> tuple[Symbol, str]:
    """The call that takes a weight, and what it takes it as."""
    model = part.model
    for node in part.nodes:
        if not is_view(node) and node.op:
            for name, x in zip(node.op.inputs, node.inputs, strict=True):
                if x is not None and root(x) is leaf:
                    is_named = node.op.name in OPS and name not in node.op.activations
                    return node, name if is_named else model.node(leaf).name or "a constant"
    return part.end, model.node(leaf).name or "a constant"


def meaning_of(part: Part, number: Symbol) -> str:
    """What a constant of a spelled-out formula stands for."""
    model, user = part.model, number
    while (following := model.user(user)) is not user:
        user = following
        if user in model.varying:
            break
    kind, after = model.kind(user), model.user(user)
    is_root = model.kind(after) in ("sqrt", "rsqrt", "pow") and after is not user
    if model.user(number) is not user:
        return "base" if model.kind(model.user(number)) == "pow" else "a constant"
    if kind in _ADDITIONS:
        return "eps" if is_root else "offset"
    if kind == "div":
        return "divisor" if root(operands(user)[1]) is number else "scale"
    names = {"mul": "scale", "pow": "exponent", "where": "fill value"}
    return "limit" if kind in ("clip", "maximum", "minimum") else names.get(kind, "a constant")


def counterpart(stretch: Stretch, part: Part, symbol: Symbol) -> Symbol:
    """The other side's call that does this one's work, as far as can be said."""
    other, kind = stretch.other(part), part.model.kind(symbol)
    ours = [x for x in part.nodes if part.model.kind(x) == kind]
    theirs = [x for x in other.nodes if other.model.kind(x) == kind]
    if symbol in ours and len(ours) == len(theirs):
        return theirs[ours.index(symbol)]
    layer = part.model.node(symbol).layer
    alike = [x for x in other.calls if layer and other.model.node(x).layer == layer]
    return (alike or other.calls or [other.model.user(other.end)])[-1]


def slice_in_words(symbol: Symbol) -> str:
    """As in `[:, 8:16]`."""
    parts = []
    named = (symbol.attrs[name] for name in ("starts", "stops", "steps"))
    for size, start, stop, step in zip(operands(symbol)[0].shape, *named, strict=True):
        is_whole = range(size)[start:stop:step] == range(size)
        parts.append(":" if is_whole else f"{start}:{stop}" + f":{step}" * (step != 1))
    return f"[{', '.join(parts)}]"


def value_in_words(model: Model, symbol: Symbol) -> str:
    if model.kind(symbol) != "slice":
        return model.name(symbol)
    return f"{slice_in_words(symbol)} of {model.name(root(operands(symbol)[0]))}"
