"""Reading and writing at positions that a tensor of indices gives."""

import math
from typing import Any, ClassVar

import numpy as np

from opspec.primitives._base import AXIS_ATTRIBUTE, AXIS_RULE, Primitive, X, free_where
from opspec.primitives.products import others_error, others_product, product_error
from opspec.spec import limits
from opspec.spec.argument_types import Tensor, TensorT
from opspec.spec.dtypes import INTEGERS, Array
from opspec.spec.inputs import Input, Role
from opspec.spec.op import Arguments, Attrs, Shape, TensorInfo
from opspec.spec.rounding import Precision, magnitude
from opspec.spec.sharing import once

_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


class _Indexed(Primitive):
    """An index stands for a whole slice of `x`, or for one element if `by_element`."""

    takes: ClassVar[tuple[Input, ...]] = (
        X,
        Input("indices", "Positions on the axis. Negative ones count from the end.", Role.INDEX),
    )
    attributes: ClassVar[dict[str, str]] = AXIS_ATTRIBUTE
    rules: ClassVar[dict[str, str]] = {
        **AXIS_RULE,
        "indices": "indices are integers; for gather and scatter they have the rank of x, and are "
        "no larger on the other axes",
        "range": "each index lies from -size to size - 1",
        **limits.SIZE_RULE,
    }
    gradient_sums_terms = True
    by_element: ClassVar[bool]

    def check_indices(self, x: TensorInfo, indices: TensorInfo, axis: Any) -> int:
        axis, valid = self.check_axis(x, axis), indices.dtype in INTEGERS
        if self.by_element:
            sizes = enumerate(zip(indices.shape, x.shape, strict=False))
            valid &= len(indices.shape) == len(x.shape)
            valid &= all(i == axis or ours <= theirs for i, (ours, theirs) in sizes)
        self.require(valid, "indices", x=x, indices=indices)
        self.require(limits.fits(self.picked(x, indices, axis)), "too-large", x=x, indices=indices)
        return int(axis)

    def check_values(self, *tensors: Any, **attrs: Any) -> None:
        x, indices, size = tensors[0], tensors[1], tensors[0].shape[attrs["axis"]]
        for index in map(int, (indices.min(), indices.max()) if indices.size else ()):
            self.require(-size <= index < size, "range", index=index, size=size, shape=x.shape)

    def picked(self, x: Any, indices: Any, axis: int) -> Shape:
        """The shape of the elements that the indices stand for."""
        whole = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        return tuple(indices.shape) if self.by_element else whole

    def places(self, x: Array, indices: Array, *, axis: int) -> Array:
        """Those elements' positions in the flattened `x`."""
        self.check_values(x, indices, axis=axis)
        size, inner = x.shape[axis], math.prod(x.shape[axis + 1 :])
        chosen = indices.astype(np.int64) % max(size, 1)
        if self.by_element:
            grid: list[Array] = list(np.indices(indices.shape, sparse=True))
            grid[axis] = chosen
            return np.asarray(sum(at * math.prod(x.shape[i + 1 :]) for i, at in enumerate(grid)))
        rows = np.arange(math.prod(x.shape[:axis]))[:, None] * size + chosen.ravel()
        return np.reshape(rows[..., None] * inner + np.arange(inner), self.picked(x, indices, axis))


def _added_up(places: Array, values: Array, x: Array) -> Array:
    return np.bincount(places.ravel(), values.ravel(), x.size).reshape(x.shape).astype(np.float64)


class Read(_Indexed):
    def arguments(self, x: TensorT, indices: Tensor, *, axis: int) -> Arguments:
        return (x, indices), {"axis": axis}

    def check(self, x: TensorInfo, indices: TensorInfo, *, axis: Any) -> Attrs:
        self.check_kinds(x=x)
        return {"axis": self.check_indices(x, indices, axis)}

    def shape(self, x: TensorInfo, indices: TensorInfo, *, axis: int) -> Shape:
        return self.picked(x, indices, axis)

    def forward(self, x: Array, indices: Array, *, axis: int) -> Array:
        return np.asarray(x.ravel()[once(self.places, x, indices, axis=axis)])

    def backward(self, grad: Array, x: Array, indices: Array, *, axis: int) -> tuple[Array]:
        return (_added_up(once(self.places, x, indices, axis=axis), grad, x),)

    def backward_error(self, p: Precision, grad: Array, x: Array, indices: Array, axis: int) -> Any:
        places = once(self.places, x, indices, axis=axis)
        return (p.routing_error(lambda terms: _added_up(places, terms, x), grad),)


class _Groups:
    """The elements of `x` and then the values, in one row. Each group makes one of the result."""

    def __init__(self, x: Array, places: Array, values: Array) -> None:
        self._x, self._places = x, places
        self.members = np.concatenate([x.ravel(), values.ravel()])
        self.group = np.concatenate([np.arange(x.size), places.ravel()])

    def fold(self, ufunc: np.ufunc, members: Array) -> Array:
        result = members[: self._x.size].copy()
        ufunc.at(result, self._places.ravel(), members[self._x.size :])
        return result.reshape(self._x.shape)

    def of_each(self, result: Array) -> Array:
        return np.asarray(result.ravel()[self.group])

    def fold_for_each(self, ufunc: np.ufunc, members: Array) -> Array:
        return self.of_each(self.fold(ufunc, members))

    def apart(self, members: Any) -> tuple[Array, Array]:
        own, written = np.split(np.broadcast_to(members, self.members.shape), [self._x.size])
        return own.reshape(self._x.shape), written.reshape(self._places.shape)


class Write(_Indexed):
    takes = (*_Indexed.takes, Input("values", "One for each element that the indices stand for."))
    attributes: ClassVar = AXIS_ATTRIBUTE | {
        "reduce": 'None overwrites. "add", "mul", "max" and "min" combine with what is there.'
    }
    rules: ClassVar = _Indexed.rules | {
        "values": "values has the shape of the elements that the indices stand for",
        "reduce": 'reduce is None, "add", "mul", "max" or "min"',
    }
    sums_terms = True

    def arguments(
        self, x: TensorT, indices: Tensor, values: Tensor, *, axis: int, reduce: str | None = None
    ) -> Arguments:
        return (x, indices, values), {"axis": axis, "reduce": reduce}

    def check(self, x: Any, indices: Any, values: Any, *, axis: Any, reduce: Any) -> Attrs:
        self.check_kinds(x=x, values=values)
        axis = self.check_indices(x, indices, axis)
        wanted = self.picked(x, indices, axis)
        self.require(values.shape == wanted, "values", values=values, wanted=wanted)
        known = reduce is None or (isinstance(reduce, str) and reduce in _REDUCTIONS)
        self.require(known, "reduce", reduce=reduce)
        return {"axis": axis, "reduce": reduce}

    def _groups(self, x: Array, indices: Array, values: Array, *, axis: int) -> _Groups:
        return _Groups(x, self.places(x, indices, axis=axis), values)

    def forward(self, *arrays: Array, axis: int, reduce: Any, winners: Any = None) -> Array:
        """`winners` marks the members that write last. Without it the last value does."""
        groups = once(self._groups, *arrays, axis=axis)
        if reduce is not None:
            return groups.fold(_REDUCTIONS[reduce], groups.members)
        return np.asarray(groups.members[self._last(groups, winners)])

    def _last(self, groups: _Groups, winners: Any) -> Array:
        count = groups.members.size
        turn = np.arange(count) + (0 if winners is None else count * winners)
        return groups.fold(np.maximum, turn) % max(count, 1)

    def error(
        self, p: Precision, y: Array, *arrays: Array, axis: int, reduce: Any, **_: Any
    ) -> Any:
        groups = once(self._groups, *arrays, axis=axis)
        if reduce == "add":
            return p.routing_error(lambda terms: groups.fold(np.add, terms), groups.members)
        return product_error(p, y, groups.members, groups.fold) if reduce == "mul" else 0.0

    def _slopes(self, groups: _Groups, *, reduce: Any, winners: Any = None) -> Any:
        members = groups.members
        if reduce == "add":
            return np.ones(members.shape)
        if reduce == "mul":
            return others_product(members, groups.fold_for_each)
        if reduce is not None:
            ties = 1.0 * (members == groups.fold_for_each(_REDUCTIONS[reduce], members))
            return ties / np.maximum(groups.fold_for_each(np.add, ties), 1)
        wins = groups.of_each(self._last(groups, winners)) == np.arange(members.size)
        return 1.0 * (wins | (_is_value(groups) & (winners is None)))

    def backward(self, grad: Array, *arrays: Array, axis: int, **attrs: Any) -> tuple[Array, Array]:
        groups = once(self._groups, *arrays, axis=axis)
        slopes = once(self._slopes, groups, **attrs)
        return groups.apart(np.where(slopes == 0, 0.0, groups.of_each(grad) * slopes))

    def backward_error(
        self, p: Precision, grad: Array, *arrays: Array, axis: int, **attrs: Any
    ) -> tuple[Array, Array]:
        groups = once(self._groups, *arrays, axis=axis)
        incoming, slopes = groups.of_each(grad), once(self._slopes, groups, **attrs)
        if attrs["reduce"] == "mul":
            return groups.apart(others_error(p, incoming, groups.members, groups.fold_for_each))
        error = np.where(slopes < 1, 2 * p.u * slopes * magnitude(incoming), 0.0)
        if attrs["reduce"] in ("max", "min"):
            error = free_where(groups.fold_for_each(np.logical_or, np.isnan(groups.members)), error)
        return groups.apart(free_where(~np.isfinite(incoming) & (slopes == 0), error))

    def conventions(
        self, p: Precision, name: str, got: Array, *arrays: Array, axis: int, reduce: Any
    ) -> list[Attrs]:
        if reduce is not None or name == "grad_x":
            return [{}]
        groups = self._groups(*arrays, axis=axis)
        if name == "y":
            seen, members = groups.of_each(got), groups.members
            same = (seen == members) | ((seen != seen) & (members != members))
            return [{"winners": same & _is_value(groups)}]
        # Either each writer gets the gradient, or one alone does.
        served = np.concatenate([np.zeros(arrays[0].size, bool), got.ravel() != 0])
        alone = groups.fold(np.add, 1 * served).max(initial=0) <= 1
        return [{"winners": served} if alone else {}]


def _is_value(groups: _Groups) -> Array:
    return np.arange(groups.members.size) >= groups._x.size


_WRITES = "with `values` written there. Of several values for one place any may stay"
DECLARED = (
    Read.named("take", "The slices at `indices`, as `np.take`.", by_element=False),
    Read.named("gather", "One element along the axis for each of `indices`.", by_element=True),
    Write.named("put", f"The inverse of `take`: `x` {_WRITES}.", by_element=False),
    Write.named("scatter", f"The inverse of `gather`: `x` {_WRITES}.", by_element=True),
)
