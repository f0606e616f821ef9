"""Operators that put the same elements in other places."""

import math
from typing import Any

import numpy as np

from opspec.graph.indexing import assigned, indexed
from opspec.graph.spelling import (
    NotSpelled,
    arithmetic,
    broadcast,
    cast,
    chosen,
    joined,
    padded,
    sliced,
    split,
    transposed,
    viewed,
    with_axis,
    without_axis,
)
from opspec.graph.symbols import Symbol, apply, constant
from opspec.spec.dtypes import FLOATS
from opspec_onnxruntime.recorder.nodes.call import Call, Rule


def _view(a: Call) -> Symbol:
    a.ignore("allowzero", "axis", "axes", "shape")
    return viewed(a.x, a.y.shape)


def _slice(a: Call) -> Symbol:
    starts, stops = a.values(1, "starts"), a.values(2, "ends")
    axes, steps = a.values(3, "axes", range(len(starts))), a.values(4, default=[1] * len(starts))
    # ONNX moves a start that lies before the tensor to 0, even when it steps backwards.
    starts = [max(start, -a.x.shape[axis]) for start, axis in zip(starts, axes, strict=True)]
    return sliced(a.x, dict(zip(axes, map(slice, starts, stops, steps), strict=True)))


def _split(a: Call) -> list[Symbol]:
    a.ignore("split", "num_outputs")
    axis = a.attr("axis", 0)
    return split(a.x, [part.shape[axis] for part in a.results], axis)


def _pad(a: Call) -> Symbol:
    amounts, mode = a.values(1, "pads"), a.attr("mode", "constant")
    axes, half = a.values(3, default=range(a.x.ndim)), len(amounts) // 2
    widths = [(0, 0)] * a.x.ndim
    for axis, before, after in zip(axes, amounts[:half], amounts[half:], strict=True):
        widths[axis] = before, after
    fill = np.ravel(a.values(2, "value", 0)).tolist()
    if mode == "constant":
        return padded(a.x, widths, fill[0] if fill else 0)
    y = padded(a.x, [(min(before, 0), min(after, 0)) for before, after in widths])
    widths = [(max(before, 0), max(after, 0)) for before, after in widths]
    if y.dtype in FLOATS:
        return apply("pad", y, widths, mode=mode)
    for axis, pair in enumerate(widths):
        y = apply("take", y, constant(np.pad(np.arange(y.shape[axis]), pair, mode)), axis=axis)
    return y


def _gather(a: Call) -> Symbol:
    axis, indices = a.attr("axis", 0) % a.x.ndim, a.inputs[1]
    if not indices.shape and indices.array is not None:
        at = int(indices.array) % a.x.shape[axis]
        return without_axis(sliced(a.x, {axis: slice(at, at + 1)}), axis)
    if (axis, a.x.ndim) == (0, 2) and a.x.dtype in FLOATS and np.min(a.values(1), initial=0) >= 0:
        return apply("embedding", indices, a.x)
    return apply("take", a.x, indices, axis=axis)


def _entries(vectors: Symbol) -> list[Symbol]:
    return [without_axis(part, -1) for part in split(vectors, [1] * vectors.shape[-1], -1)]


def _gather_nd(a: Call) -> Symbol:
    vectors = a.inputs[1]
    batch = np.indices(vectors.shape[:-1], sparse=True)[: a.attr("batch_dims", 0)]
    return indexed(a.x, [*map(constant, batch), *_entries(vectors)])


def _reduction(a: Call) -> Any:
    if a.attr("reduction", "none") not in ("none", "add", "mul", "max", "min"):
        raise NotSpelled
    return None if a.attr("reduction", "none") == "none" else a.attr("reduction")


def _scatter_elements(a: Call) -> Any:
    reduce = {"max": "amax", "min": "amin"}.get(_reduction(a), _reduction(a))
    return a.shared(
        "scatter", index=a.inputs[1], src=a.inputs[2], dim=a.attr("axis", 0), reduce=reduce
    )


def _triangle(a: Call) -> Any:
    return a.shared(
        "triu" if a.attr("upper", 1) else "tril", diagonal=np.ravel(a.values(1, default=0))[0]
    )


def _depth_to_space(a: Call) -> Symbol:
    block, (count, _, height, width) = a.attr("blocksize"), a.x.shape
    if a.attr("mode", "DCR") == "DCR":
        parts, order = (block, block, -1), (0, 3, 4, 1, 5, 2)
    else:
        parts, order = (-1, block, block), (0, 1, 4, 2, 5, 3)
    return viewed(transposed(viewed(a.x, (count, *parts, height, width)), order), a.y.shape)


def _space_to_depth(a: Call) -> Symbol:
    block, (height, width) = a.attr("blocksize"), a.y.shape[2:]
    blocks = viewed(a.x, (*a.x.shape[:2], height, block, width, block))
    order = (0, 3, 5, 1, 2, 4) if a.attr("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    return viewed(transposed(blocks, order), a.y.shape)


def _non_zero(a: Call) -> Symbol:
    return transposed(apply("nonzero", cast(a.x, "bool"), count=a.y.shape[1]), (1, 0))


def _compress(a: Call) -> Symbol:
    axis = a.attr("axis")
    x = viewed(a.x, (-1,)) if axis is None else a.x
    found = apply("nonzero", a.inputs[1], count=a.y.shape[axis or 0])
    return apply("take", x, viewed(found, (-1,)), axis=axis or 0)


def _one_hot(a: Call) -> Symbol:
    axis = a.attr("axis", -1) % len(a.y.shape)
    depth, indices = a.y.shape[axis], with_axis(cast(a.x, "int64"), axis)
    classes = np.arange(depth).reshape(-1, *[1] * (len(a.y.shape) - axis - 1))
    hits = [apply("equal", indices, constant(classes - shift)) for shift in (0, depth)]
    off, on = split(a.inputs[2], [1, 1], 0)
    return chosen(apply("bitwise_or", *hits), on, off, a.y.dtype)


def _range(a: Call) -> Symbol:
    a.ignore("stash_type")
    start, _, step = (viewed(x, ()) for x in a.inputs)
    counts = np.arange(math.prod(a.y.shape))
    if start.array is not None and step.array is not None and a.y.dtype in FLOATS:
        exact = start.array.item() + counts * step.array.item()
        if (exact.astype(start.array.dtype) == exact).all():
            return constant(exact, a.y.dtype)
    if a.y.dtype in FLOATS:  # onnxruntime adds the step again and again
        steps = joined([viewed(start, (1,)), broadcast(step, (max(len(counts) - 1, 0),))], 0)
        return apply("cumsum", steps, axis=0)
    return arithmetic("add", a.y.dtype, start, apply("mul", step, constant(counts, a.y.dtype)))


def _eye(a: Call) -> Symbol:
    a.ignore("dtype")
    if len(a.y.shape) != 2:
        raise NotSpelled
    return constant(np.eye(a.y.shape[0], a.y.shape[1], a.attr("k", 0)), a.y.dtype)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"), _view),
    **dict.fromkeys(("ScatterElements", "Scatter"), _scatter_elements),
    "Transpose": lambda a: transposed(a.x, a.attr("perm", range(a.x.ndim)[::-1])),
    "Concat": lambda a: joined(a.inputs, a.attr("axis")),
    "Expand": lambda a: broadcast(a.x, a.y.shape),
    "Tile": lambda a: a.shared("repeat", repeats=a.values(1)),
    "Slice": _slice,
    "Split": _split,
    "Pad": _pad,
    "Gather": _gather,
    "GatherElements": lambda a: a.shared("gather", index=a.inputs[1], dim=a.attr("axis", 0)),
    "GatherND": _gather_nd,
    "ScatterND": lambda a: assigned(a.x, _entries(a.inputs[1]), a.inputs[2], _reduction(a)),
    "Trilu": _triangle,
    "DepthToSpace": _depth_to_space,
    "SpaceToDepth": _space_to_depth,
    "NonZero": _non_zero,
    "Compress": _compress,
    "OneHot": _one_hot,
    "Range": _range,
    "EyeLike": _eye,
}
