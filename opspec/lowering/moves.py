"""The functions that only view, copy or fill tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opspec.graph.indexing import assigned, indexed, positions
from opspec.graph.spelling import (
    NotSpelled,
    broadcast,
    cast,
    chosen,
    filled,
    joined,
    padded,
    sliced,
    split,
    swapped,
    transposed,
    viewed,
)
from opspec.graph.symbols import Symbol, apply, constant
from opspec.lowering.given import Given, Rule
from opspec.spec.dtypes import FLOATS

_REDUCTIONS = {
    None: None,
    "assign": None,
    "add": "add",
    "sum": "add",
    "multiply": "mul",
    "mul": "mul",
}
_REDUCTIONS |= {"amax": "max", "amin": "min"}
_NEUTRAL = {"add": 0.0, "mul": 1.0, "max": -np.inf, "min": np.inf}


def _view(a: Given) -> Symbol:
    if a.x.dtype != a.y.dtype:  # the same bits, read as another type
        raise NotSpelled
    return viewed(a.x, a.y.shape)


def _select(a: Given) -> Symbol:
    index = a.index % a.x.shape[a.dim]
    return viewed(sliced(a.x, {a.dim: slice(index, index + 1)}), a.y.shape)


def _split(a: Given) -> list[Symbol]:
    return split(a.x, [part.shape[a.dim] for part in a.results], a.dim)


def _unbind(a: Given) -> list[Symbol]:
    return [viewed(part, a.y.shape) for part in split(a.x, [1] * len(a.results), a.dim)]


def _copy(a: Given) -> Symbol:
    source = a.get("src", a.x)
    if not isinstance(source, Symbol):
        return filled(a.y.shape, source, a.y.dtype)
    shape = source.shape[max(source.ndim - len(a.y.shape), 0) :]
    return broadcast(viewed(cast(source, a.y.dtype), shape), a.y.shape)


def _fill(value: float, a: Given) -> Symbol:
    number = a.get("fill_value", a.get("value", value))
    if (
        isinstance(number, float)
        and a.y.dtype in FLOATS
        and constant(number, a.y.dtype).array != np.float64(number)
    ):
        number = constant(number, "float64")  # a replay ignores the cast, and so keeps its digits
    return filled(a.y.shape, number, a.y.dtype)


def _cat(a: Given) -> Symbol:
    # A tensor of shape (0,) is skipped, whatever the others' rank.
    parts = [x for x in a.tensors if x.shape != (0,)]
    return joined([cast(x, a.y.dtype) for x in parts], a.dim) if parts else _fill(0, a)


def _stack(a: Given) -> Symbol:
    shape = list(a.y.shape)
    shape[a.dim] = 1
    return joined([viewed(cast(x, a.y.dtype), shape) for x in a.tensors], a.dim)


def _ranked(x: Symbol) -> Symbol:
    """A tensor of rank 0 is indexed as one of one element."""
    return viewed(x, x.shape or (1,))


def _index_select(a: Given) -> Symbol:
    return viewed(apply("take", _ranked(a.x), _ranked(a.index), axis=a.dim), a.y.shape)


def _corner(x: Symbol, index: Symbol, axis: int | None) -> Symbol:
    """As much of `x` as an index reaches, which may be shorter on every axis but `axis`."""
    parts = {other: slice(size) for other, size in enumerate(index.shape)}
    return sliced(x, parts if axis is None else parts | {axis % x.ndim: slice(None)})


def _gather(a: Given) -> Symbol:
    index = _ranked(a.index)
    return viewed(
        apply("gather", _corner(_ranked(a.x), index, a.dim), index, axis=a.dim), a.y.shape
    )


def _scattered(
    x: Symbol, index: Symbol, values: Symbol, axis: int, reduce: str | None, include_self: bool
) -> Symbol:
    def scatter(into: Symbol, what: Symbol | float, how: str | None) -> Symbol:
        spread = filled(index.shape, what, into.dtype)
        return apply("scatter", into, index, spread, axis=axis, reduce=how)

    how = "add" if reduce == "mean" else _REDUCTIONS[reduce]
    if x.dtype not in FLOATS and (reduce == "mean" or not include_self):
        raise NotSpelled
    y = scatter(x if include_self or not how else scatter(x, _NEUTRAL[how], None), values, how)
    if reduce != "mean":
        return y
    counts = scatter(filled(x.shape, include_self, "int64"), 1, "add")
    return apply("div", y, cast(apply("maximum", counts, 1), x.dtype))


def _scatter(reduce: str | None, a: Given) -> Symbol:
    x, index, reduce = _ranked(a.x), _ranked(a.index), a.get("reduce", reduce)
    source = a.get("src")
    values = _corner(_ranked(source), index, None) if source else None
    values = values or filled(index.shape, a.value, x.dtype)
    corner = _corner(x, index, a.dim)
    y = _scattered(corner, index, values, a.dim, reduce, a.get("include_self", True))
    if y.shape != x.shape:
        rest = [(0, whole - part) for whole, part in zip(x.shape, y.shape, strict=True)]
        inside = padded(filled(y.shape, True, "bool"), rest)
        y = apply("where", inside, padded(y, rest), x)
    return viewed(y, a.y.shape)


def _indices(a: Given) -> list[Symbol | None]:
    """A mask stands for the positions of its true elements, which the recorder has counted."""
    found: list[Symbol | None] = []
    for index, count in zip(a.indices, a.get("counts", [None] * len(a.indices)), strict=True):
        if index is None or index.dtype not in ("bool", "uint8"):
            found.append(index)
        elif count is None:
            raise NotSpelled
        else:
            found += positions(cast(index, "bool"), count)
    return found


def _index_put(a: Given) -> Symbol:
    return assigned(a.x, _indices(a), a.values, "add" if a.accumulate else None)


def _masked_select(a: Given) -> Symbol:
    both = apply("where", a.mask, a.x, a.x).shape
    x, mask = (_ranked(broadcast(one, both)) for one in (a.x, a.mask))
    return indexed(x, positions(mask, a.y.shape[0]))


def _masked_scatter(a: Given) -> Symbol:
    mask = viewed(broadcast(cast(a.mask, "bool"), a.y.shape), (-1,))
    if 0 in a.source.shape:
        return broadcast(a.x, a.y.shape)
    turns = apply("sub", apply("cumsum", cast(mask, "int64"), axis=0), 1)
    values = apply("take", viewed(a.source, (-1,)), turns, axis=0)
    return apply("where", viewed(mask, a.y.shape), viewed(values, a.y.shape), a.x)


def _embedding(a: Given) -> Symbol:
    if a.scale_grad_by_freq:
        raise NotSpelled
    if a.weight.dtype not in FLOATS:
        return apply("take", a.weight, a.indices, axis=0)
    padding = None if a.padding_idx < 0 else a.padding_idx
    return apply("embedding", a.indices, a.weight, padding_index=padding)


def _pad(mode: str, a: Given) -> Symbol:
    amounts = a.get("pad", a.get("padding"))
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]  # the last axis is first
    widths = [(0, 0)] * (a.x.ndim - len(pairs)) + pairs
    return (
        padded(a.x, widths, a.value) if mode == "constant" else apply("pad", a.x, widths, mode=mode)
    )


def _repeat(a: Given) -> Symbol:
    sizes = (1,) * (len(a.repeats) - a.x.ndim) + a.x.shape
    pairs = list(zip(a.repeats, sizes, strict=True))
    spaced = viewed(a.x, [n for _, size in pairs for n in (1, size)])
    return viewed(broadcast(spaced, [n for pair in pairs for n in pair]), a.y.shape)


def repeated_indices(a: Given) -> Symbol:
    ends, places = apply("cumsum", cast(a.repeats, "int64"), axis=0), range(a.y.shape[0])
    passed = apply("less_equal", ends, viewed(constant(places, "int64"), (-1, 1)))
    return apply("sum", cast(passed, "int64"), axes=(1,))


def _roll(a: Given) -> Symbol:
    y = a.x if a.dims else viewed(a.x, (-1,))
    for shift, axis in zip(a.shifts, a.dims or [0], strict=True):
        cut = -shift % max(y.shape[axis], 1)
        y = joined([sliced(y, {axis: slice(cut, None)}), sliced(y, {axis: slice(cut)})], axis)
    return viewed(y, a.y.shape)


def _triangle(keep: Callable[..., Any], a: Given) -> Symbol:
    kept = keep(np.ones(a.x.shape[-2:], bool), a.get("diagonal", 0))
    return chosen(constant(kept), a.x, 0, a.x.dtype)


# Their results share the first argument's memory, or are a plain copy of it.
VIEWS: dict[str, Rule] = {
    "view": _view,
    "split": _split,
    "detach": lambda a: apply("detach", a.x) if a.x.dtype in FLOATS else a.x,
    "transpose": lambda a: swapped(a.x, a.get("dim0", 0), a.get("dim1", -1)),
    "permute": lambda a: transposed(a.x, a.dims),
    "expand": lambda a: broadcast(a.x, a.y.shape),
    "slice": lambda a: sliced(a.x, {a.dim: slice(a.start, a.end, a.step)}),
    "select": _select,
    "unbind": _unbind,
}
# They read no element of their first argument.
FILLS: dict[str, Rule] = {"ones": partial(_fill, 1), "full": partial(_fill, 0), "copy": _copy}
RULES: dict[str, Rule] = {
    **VIEWS,
    **FILLS,
    **{f"{mode}_pad": partial(_pad, mode) for mode in ("constant", "reflect", "replicate")},
    "index": lambda a: indexed(a.x, _indices(a)),
    "index_put": _index_put,
    "scatter": partial(_scatter, None),
    "scatter_add": partial(_scatter, "add"),
    "cast": _copy,
    "cat": _cat,
    "stack": _stack,
    "flip": lambda a: sliced(a.x, dict.fromkeys(a.dims if a.x.ndim else (), slice(None, None, -1))),
    "roll": _roll,
    "tril": partial(_triangle, np.tril),
    "triu": partial(_triangle, np.triu),
    "repeat": _repeat,
    "repeat_interleave": repeated_indices,
    "index_select": _index_select,
    "gather": _gather,
    "masked_select": _masked_select,
    "masked_scatter": _masked_scatter,
    "nonzero": lambda a: apply("nonzero", cast(a.x, "bool"), count=a.y.shape[0]),
    "embedding": _embedding,
}
