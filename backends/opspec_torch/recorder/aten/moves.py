"""The operators that only view, copy or fill tensors."""

from functools import partial

from opspec.graph.indexing import assigned, indexed, positions
from opspec.graph.spelling import (
    NotSpelled,
    broadcast,
    cast,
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
from opspec.spec.dtypes import FLOATS
from opspec_torch.recorder.aten.call import Aten, Rule

_REDUCTIONS = {None: None, "add": "add", "sum": "add", "multiply": "mul", "prod": "mul"}
_REDUCTIONS |= {"amax": "max", "amin": "min"}


def _view(a: Aten) -> Symbol:
    if a.x.dtype != a.y.dtype:  # the same bits, read as another type
        raise NotSpelled
    return viewed(a.x, a.y.shape)


def _select(a: Aten) -> Symbol:
    index = a.index % a.x.shape[a.dim]
    return viewed(sliced(a.x, {a.dim: slice(index, index + 1)}), a.y.shape)


def _split(a: Aten) -> list[Symbol]:
    return split(a.x, [part.shape[a.dim] for part in a.results], a.dim)


def _unbind(a: Aten) -> list[Symbol]:
    return [viewed(part, a.y.shape) for part in split(a.x, [1] * len(a.results), a.dim)]


def _copy(a: Aten) -> Symbol:
    source = a.get("src", a.x)
    if not isinstance(source, Symbol):
        return filled(a.y.shape, source, a.y.dtype)
    shape = source.shape[max(source.ndim - len(a.y.shape), 0) :]
    return broadcast(viewed(cast(source, a.y.dtype), shape), a.y.shape)


def _fill(value: float, a: Aten) -> Symbol:
    return filled(a.y.shape, a.get("fill_value", a.get("value", value)), a.y.dtype)


def _cat(a: Aten) -> Symbol:
    # torch skips a tensor of shape (0,), whatever the others' rank.
    parts = [x for x in a.tensors if x.shape != (0,)]
    return joined([cast(x, a.y.dtype) for x in parts], a.dim) if parts else _fill(0, a)


def _stack(a: Aten) -> Symbol:
    shape = list(a.y.shape)
    shape[a.dim] = 1
    return joined([viewed(cast(x, a.y.dtype), shape) for x in a.tensors], a.dim)


def _ranked(x: Symbol) -> Symbol:
    """torch indexes a tensor of rank 0 as one of one element."""
    return viewed(x, x.shape or (1,))


def _index_select(a: Aten) -> Symbol:
    return viewed(apply("take", _ranked(a.x), _ranked(a.index), axis=a.dim), a.y.shape)


def _corner(x: Symbol, index: Symbol, axis: int | None) -> Symbol:
    """As much of `x` as an index reaches, which may be shorter on every axis but `axis`."""
    parts = {other: slice(size) for other, size in enumerate(index.shape)}
    return sliced(x, parts if axis is None else parts | {axis % x.ndim: slice(None)})


def _gather(a: Aten) -> Symbol:
    index = _ranked(a.index)
    return viewed(
        apply("gather", _corner(_ranked(a.x), index, a.dim), index, axis=a.dim), a.y.shape
    )


def _scatter(reduce: str | None, a: Aten) -> Symbol:
    x, index, reduce = _ranked(a.x), _ranked(a.index), a.get("reduce", reduce)
    if reduce not in _REDUCTIONS or not a.get("include_self", True):
        raise NotSpelled
    source = a.get("src")
    values = _corner(_ranked(source), index, None) if source else None
    values = values or filled(index.shape, a.value, x.dtype)
    corner = _corner(x, index, a.dim)
    y = apply("scatter", corner, index, values, axis=a.dim, reduce=_REDUCTIONS[reduce])
    if y.shape != x.shape:
        rest = [(0, whole - part) for whole, part in zip(x.shape, y.shape, strict=True)]
        inside = padded(filled(y.shape, True, "bool"), rest)
        y = apply("where", inside, padded(y, rest), x)
    return viewed(y, a.y.shape)


def _indices(a: Aten) -> list[Symbol | None]:
    """A mask stands for the positions of its true elements, which the dispatcher has counted."""
    found: list[Symbol | None] = []
    for index, count in zip(a.indices, a.get("counts", [None] * len(a.indices)), strict=True):
        if index is None or index.dtype not in ("bool", "uint8"):
            found.append(index)
        elif count is None:
            raise NotSpelled
        else:
            found += positions(cast(index, "bool"), count)
    return found


def _index_put(a: Aten) -> Symbol:
    return assigned(a.x, _indices(a), a.values, "add" if a.accumulate else None)


def _masked_select(a: Aten) -> Symbol:
    both = apply("where", a.mask, a.x, a.x).shape
    x, mask = (_ranked(broadcast(one, both)) for one in (a.x, a.mask))
    return indexed(x, positions(mask, a.y.shape[0]))


def _embedding(a: Aten) -> Symbol:
    if a.scale_grad_by_freq:
        raise NotSpelled
    if a.weight.dtype not in FLOATS:
        return apply("take", a.weight, a.indices, axis=0)
    padding = None if a.padding_idx < 0 else a.padding_idx
    return apply("embedding", a.indices, a.weight, padding_index=padding)


def _pad(mode: str, a: Aten) -> Symbol:
    amounts = a.get("pad", a.get("padding"))
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]  # the last axis is first
    widths = [(0, 0)] * (a.x.ndim - len(pairs)) + pairs
    return (
        padded(a.x, widths, a.value) if mode == "constant" else apply("pad", a.x, widths, mode=mode)
    )


def _repeat(a: Aten) -> Symbol:
    sizes = (1,) * (len(a.repeats) - a.x.ndim) + a.x.shape
    pairs = list(zip(a.repeats, sizes, strict=True))
    spaced = viewed(a.x, [n for _, size in pairs for n in (1, size)])
    return viewed(broadcast(spaced, [n for pair in pairs for n in pair]), a.y.shape)


def _repeated_indices(a: Aten) -> Symbol:
    ends, places = apply("cumsum", cast(a.repeats, "int64"), axis=0), range(a.y.shape[0])
    passed = apply("less_equal", ends, viewed(constant(places, "int64"), (-1, 1)))
    return apply("sum", cast(passed, "int64"), axes=(1,))


# Their results share the first argument's memory, or are a plain copy of it.
VIEWS: dict[str, Rule] = {
    **dict.fromkeys(("view", "unsafe_view", "reshape_alias", "squeeze", "unsqueeze"), _view),
    **dict.fromkeys(("alias", "clone", "lift_fresh", "lift_fresh_copy"), _view),
    **dict.fromkeys(
        ("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"), _split
    ),
    "detach": lambda a: apply("detach", a.x) if a.x.dtype in FLOATS else a.x,
    "t": lambda a: swapped(a.x, 0, -1),
    "transpose": lambda a: swapped(a.x, a.dim0, a.dim1),
    "permute": lambda a: transposed(a.x, a.dims),
    "expand": lambda a: broadcast(a.x, a.y.shape),
    "slice": lambda a: sliced(a.x, {a.dim: slice(a.start, a.end, a.step)}),
    "select": _select,
    "unbind": _unbind,
}
# They read no element of their first argument. An empty tensor stands as zeros until it is written.
FILLS: dict[str, Rule] = {
    **dict.fromkeys(("ones", "ones_like", "new_ones"), partial(_fill, 1)),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), partial(_fill, 0)),
    **dict.fromkeys(("full", "full_like", "new_full", "fill"), partial(_fill, 0)),
    **dict.fromkeys(("empty", "empty_like", "new_empty", "empty_permuted"), partial(_fill, 0)),
    **dict.fromkeys(("empty_strided", "new_empty_strided"), partial(_fill, 0)),
    "copy": _copy,
}
RULES: dict[str, Rule] = {
    **VIEWS,
    **FILLS,
    **{f"reflection_pad{n}d": partial(_pad, "reflect") for n in (1, 2, 3)},
    **{f"replication_pad{n}d": partial(_pad, "replicate") for n in (1, 2, 3)},
    **dict.fromkeys(("index", "unsafe_index"), lambda a: indexed(a.x, _indices(a))),
    **dict.fromkeys(("index_put", "index_put_impl", "unsafe_index_put"), _index_put),
    **dict.fromkeys(("scatter", "scatter_reduce"), partial(_scatter, None)),
    "scatter_add": partial(_scatter, "add"),
    "constant_pad_nd": partial(_pad, "constant"),
    "to_copy": _copy,
    "cat": _cat,
    "stack": _stack,
    "flip": lambda a: sliced(a.x, dict.fromkeys(a.dims if a.x.ndim else (), slice(None, None, -1))),
    "repeat": _repeat,
    "repeat_interleave": _repeated_indices,
    "index_select": _index_select,
    "gather": _gather,
    "masked_select": _masked_select,
    "nonzero": lambda a: apply("nonzero", cast(a.x, "bool"), count=a.y.shape[0]),
    "embedding": _embedding,
}
