"""The kernels that view, copy, pick or fill."""

from typing import Any

import numpy as np

from opspec.graph.indexing import assigned, indexed, overwritten, positions, subscripted
from opspec.graph.spelling import (
    NotSpelled,
    arithmetic,
    broadcast,
    cast,
    filled,
    joined,
    padded,
    sliced,
    split,
    tensor,
    viewed,
    with_axis,
    without_axis,
)
from opspec.graph.symbols import Symbol, apply, constant
from opspec.lowering import RULES
from opspec.lowering.given import Given, by_rule
from opspec.lowering.moves import repeated_indices
from opspec.spec.op import TensorInfo
from opspec_paddle.recorder.kernels.kernel import Kernel

_RESHAPES = ("reshape", "flatten", "squeeze", "unsqueeze", "view_shape", "assign", "clone")
_REARRANGING: tuple[str, ...] = ("pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "crop")
_REARRANGING += ("temporal_shift", "unfold", "tensor_unfold", "diag_embed", "nearest_interp")


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, (list, tuple)) else [value]


def _slice(a: Given) -> Symbol:
    steps = a.get("steps", [1] * len(a.axes))
    ends = zip(a.axes, a.starts, a.ends, steps, strict=True)
    return viewed(sliced(a.x, {axis: slice(*part) for axis, *part in ends}), a.y.shape)


def _items(a: Given) -> list[Any]:
    """A mask stands for the positions of its true elements, which the recorder has counted."""
    found: list[Any] = []
    counts = iter(a.get("counts", ()))
    for item in a.indices if isinstance(a.indices, tuple) else (a.indices,):
        if isinstance(item, bool):
            raise NotSpelled
        if isinstance(item, (list, range, np.ndarray)):
            array = np.asarray(item)
            if array.dtype.kind not in "biu":
                raise NotSpelled
            found += map(constant, array.nonzero() if array.dtype == bool else [array])
        elif isinstance(item, Symbol):
            count = next(counts)
            found += positions(item, count) if item.dtype == "bool" else [item]
        else:
            found.append(int(item) if isinstance(item, np.integer) else item)
    return found


def _set_item(a: Given) -> Symbol:
    return overwritten(a.x, _items(a), tensor(a.values, a.x.dtype))


def _components(index: Symbol) -> list[Symbol]:
    return [without_axis(part, -1) for part in split(index, [1] * index.shape[-1], -1)]


def _take(a: Given) -> Symbol:
    index = viewed(a.index, (-1,)) if a.index.ndim > 1 else a.index
    return apply("take", a.x, index, axis=a.get("dim", 0))


def _scatter_rows(a: Given) -> Symbol:
    """Without `overwrite`, the rows are cleared and then added to."""
    index = viewed(a.index, (-1,))
    values = sliced(viewed(a.values, (-1, *a.x.shape[1:])), {0: slice(index.shape[0])})
    if a.overwrite:
        return assigned(a.x, [index], values)
    return assigned(assigned(a.x, [index], filled((), 0, a.x.dtype)), [index], values, "add")


def _tile(a: Given) -> list[Symbol]:
    repeats = [1] * (a.x.ndim - len(a.repeats)) + list(a.repeats)
    return by_rule(RULES["repeat"], a.changed(repeats=repeats))


def _repeat_each(a: Given) -> Symbol:
    count = TensorInfo((a.y.shape[a.dim],), "int64")
    repeats = broadcast(tensor(a.repeats, "int64"), (a.x.shape[a.dim],))
    return apply("take", a.x, repeated_indices(a.changed(count, repeats=repeats)), axis=a.dim)


def _roll(a: Given) -> list[Symbol]:
    return by_rule(RULES["roll"], a.changed(shifts=_listed(a.shifts), dims=_listed(a.dim)))


def _one_hot(a: Given) -> Symbol:
    classes = constant(np.arange(a.y.shape[-1]))
    return cast(arithmetic("equal", "int64", with_axis(a.x, -1), classes), a.y.dtype)


def _mesh(a: Given) -> list[Symbol]:
    shapes = 1 - 2 * np.eye(len(a.x), dtype=int)
    return [broadcast(viewed(x, shape), a.y.shape) for x, shape in zip(a.x, shapes, strict=True)]


def as_shown(a: Given) -> Symbol:
    """The recorder has found each result's place in `x`, counted from 1. A zero has the place 0."""
    x, places = viewed(a.x, (-1,)), a.places.array
    x = x if places.all() else joined([filled((1,), 0, x.dtype), x], 0)
    return apply("take", x, constant(places - places.all()), axis=0)


def _sequence_mask(a: Given) -> Symbol:
    steps = constant(np.arange(a.y.shape[-1]))
    return cast(arithmetic("less", "int64", steps, with_axis(a.x, -1)), a.y.dtype)


def _unpool(a: Given) -> Symbol:
    x, index = (viewed(one, (*one.shape[:2], -1)) for one in (a.x, a.index))
    planes = viewed(filled(a.y.shape, 0, x.dtype), (*x.shape[:2], -1))
    return viewed(apply("scatter", planes, index, x, axis=2), a.y.shape)


KERNELS = {
    **{name: Kernel("x shape!", "view") for name in (*_RESHAPES, "contiguous", "_copy_to")},
    **{name: Kernel("x sections! dim!", "split") for name in ("split", "split_with_num")},
    **{name: Kernel("x dim", "unbind") for name in ("unbind", "unstack")},
    **{name: Kernel("x shape!", "expand") for name in ("expand", "expand_as")},
    **{name: Kernel("x! value", "full") for name in ("full_like", "fill")},
    **{name: Kernel("x diagonal", name) for name in ("tril", "triu")},
    **{name: Kernel("x index dim!", _take) for name in ("gather", "index_select")},
    **{
        name: Kernel("x repeats dim", _repeat_each)
        for name in ("repeat_interleave", "repeat_interleave_with_tensor_index")
    },
    "detach": Kernel("x", "detach"),
    "transpose": Kernel("x dims", "permute"),
    "slice": Kernel("x axes starts! ends!", _slice, is_view=True),
    "strided_slice": Kernel("x axes starts! ends! steps!", _slice, is_view=True),
    "_getitem_dygraph": Kernel("x indices", lambda a: subscripted(a.x, _items(a)), is_view=True),
    "_setitem_dygraph": Kernel("x indices values", _set_item),
    "copy_": Kernel("x! src", "copy"),
    "cast": Kernel("x", "cast"),
    "concat": Kernel("tensors dim!", "cat"),
    "stack": Kernel("tensors dim", "stack"),
    "tile": Kernel("x repeats!", _tile),
    "flip": Kernel("x dims", "flip"),
    "roll": Kernel("x shifts! dim", _roll),
    "meshgrid": Kernel("x", _mesh),
    "gather_nd": Kernel("x index", lambda a: indexed(a.x, _components(a.index))),
    "index_sample": Kernel("x index", lambda a: apply("gather", a.x, a.index, axis=1)),
    "take_along_axis": Kernel("x index dim", "gather"),
    "put_along_axis": Kernel("x index src dim reduce include_self", "scatter"),
    "scatter": Kernel("x index values overwrite", _scatter_rows),
    "scatter_nd_add": Kernel(
        "x index values", lambda a: assigned(a.x, _components(a.index), a.values, "add")
    ),
    "index_add": Kernel(
        "x index values dim",
        lambda a: apply("put", a.x, a.index, a.values, axis=a.dim, reduce="add"),
    ),
    "index_put": Kernel("x indices values accumulate", "index_put"),
    "masked_select": Kernel("x mask", "masked_select"),
    "nonzero": Kernel("x", "nonzero"),
    "one_hot": Kernel("x", _one_hot),
    "sequence_mask": Kernel("x length!", _sequence_mask),
    "unpool": Kernel("x index kernel stride padding size!", _unpool),
    "assign_out": Kernel("src output!", "copy"),
    "broadcast_tensors": Kernel("x", lambda a: [broadcast(x, a.y.shape) for x in a.x]),
    "pad": Kernel(
        "x ends value", lambda a: padded(a.x, np.reshape(a.ends, (-1, 2)).tolist(), a.value)
    ),
    "diagonal": Kernel("x offset dim1 axis2", as_shown),
    **{name: Kernel("x first! second! third!", as_shown) for name in _REARRANGING},
}
