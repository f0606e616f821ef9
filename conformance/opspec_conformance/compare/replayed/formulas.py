"""Well-known formulas that a port takes for one another, to be recognised when spelled out."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opspec.graph.replay import op_of
from opspec.graph.symbols import Symbol
from opspec.ops import OPS
from opspec.spec.dtypes import Array
from opspec_conformance.compare.replayed.findings import Finding
from opspec_conformance.compare.replayed.guesses import Guess, finding_at
from opspec_conformance.compare.replayed.model import operands, root, run, size
from opspec_conformance.compare.replayed.slack import Slack
from opspec_conformance.compare.replayed.stretch import Edit, Part, Stretch


def _op(name: str, **attrs: Any) -> Callable[[Array], Array]:
    return partial(OPS[name].forward, **attrs)


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "exact GELU": _op("gelu", approximate="none"),
    "tanh GELU": _op("gelu", approximate="tanh"),
    "quick GELU": lambda x: x * _op("sigmoid")(x * float(np.float32(1.702))),
    "silu": _op("silu"),
    "relu": _op("relu"),
    "relu6": lambda x: np.clip(x, 0, 6),
    "squared relu": lambda x: np.square(np.maximum(x, 0)),
    "hswish": _op("hswish"),
    "sigmoid": _op("sigmoid"),
    "tanh": np.tanh,
    "softplus": lambda x: np.logaddexp(x, 0),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
}


def other_activation(stretch: Stretch, slack: Slack) -> Finding | None:
    """Where each side is one known function of one shared value."""
    if not all(len(part.starts) == 1 and part.calls for part in stretch.parts):
        return None
    names = [_recognised(part, slack) for part in stretch.parts]
    if not names[0] or not names[1] or names[0] == names[1]:
        return None
    both_gelu = all("GELU" in name for name in names if name)
    message = f"{names[0]} against {names[1].removesuffix(' GELU' * both_gelu)}"
    kind = "attribute" if both_gelu else "wiring"
    return Finding(kind, message, (stretch.a.calls[-1], stretch.b.calls[-1]))


def _recognised(part: Part, slack: Slack) -> str | None:
    (start,), last = part.starts, part.calls[-1]
    takes = [x for x in part.calls[0].inputs if x is not None and x in part.model.varying]
    if size(start) != size(last) or len(set(takes)) > 1 or takes[0].shape != last.shape:
        return None
    ours = Part(part.model, last, lambda x: x is start, part.value)
    for name, function in _ACTIVATIONS.items():
        with np.errstate(all="ignore"):
            result = function(part.value(takes[0]))
        known = Part(part.model, last, lambda x: x is last, partial(_given, result))
        if slack.explains(Stretch.in_one_layout(known, ours)):
            return name
    return None


def _given(array: Array, _: Symbol) -> Array:
    return array


def other_norms(stretch: Stretch, part: Part) -> Iterator[Guess]:
    label = stretch.other(part).model.label
    for node in part.calls:
        name = op_of(node).name
        if name not in ("layer_norm", "rms_norm", "group_norm"):
            continue
        centres = name != "rms_norm"
        centred = "group norm" if name == "group_norm" else "layer norm"
        names = (centred, "RMS norm")[:: 1 if centres == (part is stretch.a) else -1]
        variants: dict[str, dict[str, bool]] = {
            f"{names[0]} against {names[1]}": {"centres": not centres},
            f"{label} divides by the unbiased variance": {"unbiased": True},
            f"{label} adds eps outside the square root": {"outside": True},
            f"{label} divides by the unbiased deviation, plus eps": {
                "unbiased": True,
                "outside": True,
            },
            f"{label} scales by 1 + weight": {"offset": True},
        }
        for message, options in variants.items():
            edit = Edit(node, instead=partial(_norm, node, {"centres": centres} | options))
            yield Guess((edit,), partial(finding_at, stretch, part, node, "attribute", message))


def _norm(node: Symbol, options: dict[str, bool], arrays: list[Any]) -> Array:
    x, weight, bias = arrays[0], arrays[1], arrays[2] if len(arrays) > 2 else None
    if op_of(node).name == "group_norm":
        channels = -1 if node.attrs["layout"] == "NHWC" else 1
        x = np.moveaxis(x, channels, 1)
        rows = x.reshape(len(x), node.attrs["groups"], -1)
        unit = _standardised(rows, 2, node.attrs["eps"], options).reshape(x.shape)
        y = np.moveaxis(unit, 1, -1)
    else:
        channels = -1
        y = _standardised(x, node.attrs["axis"] % x.ndim, node.attrs["eps"], options)
    y = y if weight is None else y * (weight + options.get("offset", False))
    return np.moveaxis(y if bias is None else y + bias, -1, channels)


def _standardised(x: Array, first: int, eps: float, options: dict[str, bool]) -> Array:
    """Over the axes from `first` on."""
    centres, unbiased, outside = (options.get(k, False) for k in ("centres", "unbiased", "outside"))
    axes = tuple(range(first, x.ndim))
    x = x - x.mean(axes, keepdims=True) if centres else x
    count = math.prod(x.shape[first:]) - unbiased
    variance = np.square(x).sum(axes, keepdims=True) / max(count, 1)
    return np.asarray(x / (np.sqrt(variance) + eps if outside else np.sqrt(variance + eps)))


def other_convolutions(stretch: Stretch, part: Part) -> Iterator[Guess]:
    for node in part.calls:
        if op_of(node).name not in ("conv2d", "conv_transpose2d"):
            continue
        flipped = Edit(node, before=lambda xs: [xs[0], np.flip(xs[1], (2, 3)), *xs[2:]])
        message = "weight is flipped along its last two axes"
        yield Guess((flipped,), partial(finding_at, stretch, part, node, "weights", message))
        for mode in ("reflect", "edge", "wrap") if op_of(node).name == "conv2d" else ():
            modes = ("zeros", "circular" if mode == "wrap" else mode)[
                :: 1 if part is stretch.a else -1
            ]
            edit = Edit(node, {"padding": ((0, 0), (0, 0))}, partial(_padded, node, mode))
            message = f"padding mode {modes[0]} against {modes[1]}"
            yield Guess((edit,), partial(finding_at, stretch, part, node, "attribute", message))


def _padded(node: Symbol, mode: Any, arrays: list[Any]) -> list[Any]:
    widths = [(0, 0), *node.attrs["padding"]]
    widths.insert(1 if node.attrs["layout"] == "NCHW" else 3, (0, 0))
    return [np.pad(arrays[0], widths, mode), *arrays[1:]]


def other_heads(stretch: Stretch, part: Part) -> Iterator[Guess]:
    for node in part.calls:
        if op_of(node).name != "attention" or node.ndim != 4:
            continue
        heads, width = node.shape[1], node.shape[1] * node.shape[3]
        for count in (n for n in range(1, min(width, 64) + 1) if width % n == 0 and n != heads):
            counts = (heads, count)[:: 1 if part is stretch.a else -1]
            message = f"heads {counts[0]} against {counts[1]}"
            edit = Edit(node, instead=partial(_with_heads, node, count))
            yield Guess((edit,), partial(finding_at, stretch, part, node, "attribute", message))


def _with_heads(node: Symbol, count: int, arrays: list[Any]) -> Array:
    def regrouped(x: Array, heads: int) -> Array:
        return x.swapaxes(1, 2).reshape(len(x), x.shape[2], heads, -1).swapaxes(1, 2)

    heads = node.shape[1]
    scale = node.attrs["scale"] * math.sqrt(count / heads)
    masks = [x[..., :1, :, :] if x is not None and x.ndim > 2 else x for x in arrays[3:]]
    inputs = [*(regrouped(x, count) for x in arrays[:3]), *masks]
    return regrouped(run(replace(node, attrs=node.attrs | {"scale": scale}), inputs), heads)


def other_rotation(stretch: Stretch) -> Iterator[Guess]:
    """A rotary embedding pairs neighbours or halves. Reordering each head turns them round."""
    part = stretch.a
    cuts = [(x, operands(x)[0]) for x in part.calls if op_of(x).name == "slice"]
    heads = [
        (x, whole)
        for x, whole in cuts
        if x.shape[:-1] == whole.shape[:-1] and 2 * x.shape[-1] == whole.shape[-1]
    ]
    if not heads or not any(op_of(x).name in ("attention", "matmul") for x in part.calls):
        return
    first, whole = heads[0]
    width = whole.shape[-1] if whole.shape[-1] > 2 else 2 * whole.shape[-2]
    orders = {
        ("neighbours", "halves"): (-1, 2, width // 2),
        ("halves", "neighbours"): (-1, width // 2, 2),
    }
    for (ours, theirs), split in orders.items():
        sources = {root(whole) for _, whole in heads}
        edits = tuple(Edit(x, after=partial(_transposed, split)) for x in sources)
        message = f"the rotary embedding pairs {ours} in A, and {theirs} in B"
        yield Guess(edits, partial(finding_at, stretch, part, first, "attribute", message))


def _transposed(split: tuple[int, ...], array: Array) -> Array:
    return (
        array.reshape(split).swapaxes(1, 2).reshape(array.shape)
        if array.size % math.prod(split[1:]) == 0
        else array
    )
