"""The most that the errors of a call's inputs can move its result and its gradients.

A radius is None for an exact tensor. Otherwise it has the tensor's shape, with NaN where nothing
is known, or it is `UNKNOWN`. An element of integers or booleans is either sure or NaN.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from opspec.graph import behaviour
from opspec.graph.behaviour import name_of
from opspec.graph.replay import Operands, backward, forward, op_of
from opspec.graph.symbols import Symbol
from opspec.primitives._pointwise import summed_to
from opspec.spec import windows
from opspec.spec.dtypes import FLOATS, Array
from opspec.spec.layout import channels_first, into_layout

Radius = Any
Radii = Sequence[Radius]
UNKNOWN = np.float64(np.nan)
# Over a longer stretch, a function that turns may go further inside than at either end.
_SHORT = 0.5
_SLAB = 1 << 15


def carried(node: Symbol, y: Array, operands: Operands, radii: Radii) -> Radius:
    name = name_of(node)
    if name == "top_indices":  # even of exact values, as ties may come in any order
        return UNKNOWN
    if all(r is None for r in radii):
        return None
    if _is_lost(node, radii):
        return UNKNOWN
    if behaviour.is_nan_test(node):
        return np.asarray(radii[0] * 0.0)
    if behaviour.is_linear(node):
        return _linear(node, operands, radii)
    if name in behaviour.PRODUCTS and node.dtype in FLOATS:
        (x, w), (dx, dw, *bias) = map(np.abs, operands[:2]), _filled(operands, radii)
        first = forward(node, [dx, w + dw, *bias])
        return first if radii[1] is None else first + forward(node, [x, dw, *[None] * len(bias)])
    if name in behaviour.EXTREMES:
        return np.abs(forward(node, [-radii[0] if name == "min" else radii[0]]))
    if not behaviour.is_pointwise(node):
        return UNKNOWN
    ends = (gap(forward(node, corner), y) for corner in _corners(operands, radii))
    moved = functools.reduce(np.maximum, ends) + _unknown_where(node, operands, radii)
    return moved if node.dtype in FLOATS else np.where(moved == 0, 0.0, np.nan)


def carried_back(
    node: Symbol, grad: Array, incoming: Radius, operands: Operands, radii: Radii
) -> Radii:
    """For each input. `incoming` is the radius of `grad`."""
    name, count = name_of(node), len(operands)
    has_ties = name in behaviour.TIED or name in ("max", "min")
    if incoming is None and not has_ties and all(r is None for r in radii):
        return [None] * count
    if behaviour.is_linear(node):
        return _linear_back(node, grad, incoming, operands, radii)
    if incoming is UNKNOWN or _is_lost(node, radii):
        return [UNKNOWN] * count
    if name in behaviour.PRODUCTS:
        return _product_back(node, grad, incoming, operands, radii)
    if name in behaviour.EXTREMES:
        through = 0.0 if incoming is None else backward(node, incoming, operands)[0]
        size = np.abs(grad) if incoming is None else np.abs(grad) + incoming
        return [through + _contested(node, size, operands[0], _filled(operands, radii)[0])]
    if behaviour.is_pointwise(node):
        return _pointwise_back(node, grad, incoming, operands, radii)
    return [UNKNOWN] * count


def gap(first: Array, second: Array) -> Array:
    """The distance, which is 0 between the same infinities, and between two NaN."""
    if first.dtype.kind != "f":
        return np.asarray(first != second, np.float64)
    distance = np.asarray(first - second)
    np.abs(distance, out=distance)
    if (odd := np.isnan(distance)).any():
        distance[odd & ((first == second) | (np.isnan(first) & np.isnan(second)))] = 0
    return distance


def hair(x: Array) -> Array:
    """Just enough to break a tie."""
    return np.where(np.isfinite(x), np.abs(x) * 2.0**-50 + 2.0**-1022, 0.0)


def _is_lost(node: Symbol, radii: Radii) -> bool:
    """Whether some input is unknown, or an index is in doubt."""
    op = op_of(node)
    by_element = op.name == "where"
    return any(
        r is UNKNOWN or (name in op.indices and not by_element and r is not None and r.any())
        for name, r in zip(op.inputs, radii, strict=True)
    )


def _filled(operands: Operands, radii: Radii) -> list[Any]:
    pairs = zip(operands, radii, strict=True)
    return [np.broadcast_to(0.0, x.shape) if r is None and x is not None else r for x, r in pairs]


def _linear(node: Symbol, operands: Operands, radii: Radii) -> Radius:
    op, errors = op_of(node), _filled(operands, radii)
    if op.name in behaviour.ADDITIONS:
        return errors[0] + errors[1]
    if op.name == "neg":
        return errors[0]
    inputs = zip(op.inputs, operands, errors, strict=True)
    given = [x if name in op.indices else error for name, x, error in inputs]
    moved = op.forward(*given, **node.attrs | ({"value": 0.0} if op.name == "pad" else {}))
    return moved + radii[0] if op.name == "where" and radii[0] is not None else np.asarray(moved)


def _linear_back(
    node: Symbol, grad: Array, incoming: Radius, operands: Operands, radii: Radii
) -> Radii:
    names = op_of(node).inputs
    of_indices = [
        r if n in op_of(node).indices else None for n, r in zip(names, radii, strict=True)
    ]
    if incoming is UNKNOWN or _is_lost(node, of_indices):
        return [UNKNOWN] * len(names)
    if name_of(node) == "where" and radii[0] is not None:
        moved = np.broadcast_to(radii[0], grad.shape) + (0.0 if incoming is None else incoming)
        sides = (np.where(side | np.isnan(radii[0]), moved, 0.0) for side in _both(operands[0]))
        return [None, *map(summed_to, sides, (x.shape for x in operands[1:]))]
    if incoming is None:
        return [None] * len(names)
    return [None if x is None else np.abs(x) for x in backward(node, incoming, operands)]


def _both(condition: Array) -> tuple[Array, Array]:
    return condition, ~condition


def _product_back(
    node: Symbol, grad: Array, incoming: Radius, operands: Operands, radii: Radii
) -> Radii:
    errors, bias = _filled(operands, radii)[:2], operands[2:]
    found: list[Any] = [None] * len(operands)
    if incoming is not None:
        largest = [np.abs(x) + error for x, error in zip(operands, errors, strict=False)]
        found = list(backward(node, incoming, [*largest, *bias]))
    if radii[0] is not None or radii[1] is not None:
        terms = backward(node, np.abs(grad), [*errors, *bias])
        for side in (0, 1):
            found[side] = terms[side] if found[side] is None else found[side] + terms[side]
    return found


def _corners(operands: Operands, radii: Radii) -> Iterator[tuple[Any, ...]]:
    ends = [
        (x,) if r is None or x.dtype.kind != "f" else (np.asarray(x - r), np.asarray(x + r))
        for x, r in zip(operands, radii, strict=True)
    ]
    return itertools.product(*ends)


def _unknown_where(node: Symbol, operands: Operands, radii: Radii) -> Any:
    """NaN where the corners do not tell, and 0 elsewhere."""
    name, x = name_of(node), operands[0]
    masks: list[Any] = [~np.isfinite(r) for r in radii if r is not None]
    if name in behaviour.TURNING and radii[0] is not None:
        masks.append((radii[0] > _SHORT) & (np.abs(x) - radii[0] < behaviour.TURNING[name]))
    if (pole := behaviour.pole_of(node, operands)) and (r := radii[pole[0]]) is not None:
        masks.append((r >= pole[1]) & (r > 0))
    if name in ("equal", "not_equal") or (name == "cast" and node.dtype == "bool"):
        reach = sum(r for r in radii if r is not None)
        distance = np.abs(1.0 * x - (operands[1] if name != "cast" else 0))
        masks.append((reach >= distance) & (reach > 0))
    if name in ("mod", "fmod"):  # both ends may lie a whole number of periods away
        masks.append(2 * sum(r for r in radii if r is not None) >= np.abs(operands[1]) / 2)
    if name == "clip" and radii[0] is not None and all(x is not None for x in operands):
        masks.append((radii[0] > 0) & (2 * radii[0] >= operands[2] - operands[1]))
    masks = [mask for mask in masks if mask.any()]
    return np.where(functools.reduce(np.logical_or, masks), np.nan, 0.0) if masks else 0.0


def _pointwise_back(
    node: Symbol, grad: Array, incoming: Radius, operands: Operands, radii: Radii
) -> Radii:
    """Some slices at a time, as whole temporaries of a large tensor leave the cache."""
    if grad.size <= _SLAB:
        return _slab_back(node, grad, incoming, operands, radii)
    axis = int(np.argmax(grad.shape[:-1] or grad.shape)) - grad.ndim
    step = max(1, _SLAB * grad.shape[axis] // grad.size)
    found: list[Any] = [None] * len(operands)
    for start in range(0, grad.shape[axis], step):
        part = functools.partial(_sliced, axis=axis, span=slice(start, start + step))
        given = [list(map(part, arrays)) for arrays in (operands, radii)]
        for i, term in enumerate(_slab_back(node, part(grad), part(incoming), *given)):
            if term is not None:
                found[i] = np.zeros(operands[i].shape) if found[i] is None else found[i]
                part(found[i])[...] += term
    return found


def _sliced(x: Any, axis: int, span: slice) -> Any:
    """`axis` counts from the back. A tensor that is broadcast along it stays whole."""
    if x is None or x.ndim < -axis or x.shape[axis] == 1:
        return x
    return x[(..., span, *[slice(None)] * (-axis - 1))]


def _slab_back(
    node: Symbol, grad: Array, incoming: Radius, operands: Operands, radii: Radii
) -> Radii:
    def slopes(at: Iterable[Any]) -> Operands:
        spread = [None if x is None else np.broadcast_to(x, grad.shape) for x in at]
        return backward(node, np.broadcast_to(1.0, grad.shape), spread)

    if name_of(node) in behaviour.TIED:
        radii = [hair(operands[0]) + (0.0 if radii[0] is None else radii[0]), *radii[1:]]
    centre = [None if slope is None else np.asarray(slope) for slope in slopes(operands)]
    changes = [_unknown_where(node, operands, radii)] * len(operands)
    for corner in _corners(operands, radii) if any(r is not None for r in radii) else ():
        for i, slope in enumerate(slopes(corner)):
            if (middle := centre[i]) is not None:
                changes[i] = np.maximum(changes[i], gap(np.asarray(slope), middle))
    size = np.abs(grad) if incoming is None else np.abs(grad) + incoming
    return [
        None
        if slope is None
        else summed_to(
            np.asarray(size * change + (0.0 if incoming is None else incoming * np.abs(slope))),
            x.shape,
        )
        for x, slope, change in zip(operands, centre, changes, strict=True)
    ]


def _contested(node: Symbol, size: Array, x: Array, radius: Array) -> Array:
    """For each element, the gradients of the extremes that it and another may both win."""
    name, attrs = name_of(node), node.attrs
    x = -x if name == "min" else x
    if name != "max_pool2d":
        may_win = ~(x + radius < np.max(x - radius, attrs["axes"], keepdims=True))
        rivals = may_win.sum(attrs["axes"], keepdims=True)
        return np.where(may_win & (rivals > 1), size.reshape(rivals.shape), 0.0)
    axes, layout = windows.window_axes(x.shape, **attrs), attrs["layout"]
    taps = windows.gather(channels_first(x, layout), axes, -np.inf)
    reach = windows.gather(channels_first(np.array(radius), layout), axes)
    may_win = ~(taps + reach < np.max(taps - reach, (4, 5), keepdims=True))
    # Of exact values the first wins.
    open_ = (may_win.sum((4, 5)) > 1) & (may_win & (reach != 0)).any((4, 5))
    stakes = np.where(open_, channels_first(size, layout), 0.0)[..., None, None]
    return into_layout(windows.scatter(np.where(may_win, stakes, 0.0), axes), layout)
