"""Which indices a kernel may give where an argmax, a top-k or a sort is near a tie."""

import numpy as np

from opspec.graph import behaviour
from opspec.graph.behaviour import name_of
from opspec.graph.survey import Findings
from opspec.graph.symbols import Symbol
from opspec.spec.dtypes import Array


def ruled_out(result: Symbol, found: Findings, actual: Array) -> Array | None:
    """The elements of `actual` that no rounding explains, if `result` holds such indices.

    Each must name an element that may have its rank, and none may be named twice.
    """
    node: Symbol | None = result
    while node and node.op and _keeps_indices(node):
        node = node.inputs[0]
    if node is None or node not in found.guarded or name_of(node) not in behaviour.POSITIONS:
        return None
    (x,), (radius,) = found.guarded[node]
    axis, count = node.attrs["axis"] % x.ndim, node.attrs.get("count", 1)
    descends = node.attrs.get("descending", name_of(node) == "argmax")
    keys, reach = x * (-1.0 if descends else 1.0), 0.0 if radius is None else radius
    with np.errstate(all="ignore"):
        ends = [np.fmax(keys - reach, -np.inf), np.fmin(keys + reach, np.inf)]
    least, most = (np.moveaxis(end, axis, -1) for end in ends)
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    given = np.moveaxis(actual.astype(np.int64).reshape(shape), axis, -1)
    named = given.clip(0, x.shape[axis] - 1)
    wrong = named != given
    wrong |= np.take_along_axis(least, named, -1) > np.sort(most)[..., :count]
    wrong |= np.take_along_axis(most, named, -1) < np.sort(least)[..., :count]
    return np.asarray(np.moveaxis(wrong | _is_repeated(given), -1, axis)).reshape(actual.shape)


def _keeps_indices(node: Symbol) -> bool:
    """Whether the call leaves each index as it is, and in its turn."""
    is_wide = node.dtype in ("int32", "int64")
    return name_of(node) in ("reshape", "view", "detach") or (name_of(node) == "cast" and is_wide)


def _is_repeated(indices: Array) -> Array:
    order = np.argsort(indices)
    same = np.diff(np.take_along_axis(indices, order, -1)) == 0
    in_order, repeated = np.zeros(indices.shape, bool), np.zeros(indices.shape, bool)
    in_order[..., 1:] = same
    in_order[..., :-1] |= same
    np.put_along_axis(repeated, order, in_order, -1)
    return repeated
