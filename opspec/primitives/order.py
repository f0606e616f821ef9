"""Extremes, and the positions of elements."""

from typing import Any, ClassVar

import numpy as np

from opspec.expected import is_gradient
from opspec.primitives._base import AXIS_ATTRIBUTE, AXIS_RULE, BOOLEAN, Primitive, free_where
from opspec.primitives._reducing import (
    EMPTY_RULE,
    KEEPDIMS_ATTRIBUTE,
    KEEPDIMS_RULE,
    Axes,
    Reduction,
    reduced_shape,
    total,
)
from opspec.spec.argument_types import TensorT
from opspec.spec.attributes import flag, is_int
from opspec.spec.dtypes import Array
from opspec.spec.op import Arguments, Attrs, Shape, TensorInfo
from opspec.spec.rounding import Precision, magnitude


class Fold(Reduction):
    fold: np.ufunc

    def reduce(self, x: Array, axes: Axes, **choice: Any) -> Any:
        return self.fold.reduce(x, axes, keepdims=True)


class Extreme(Fold):
    rules: ClassVar = Reduction.rules | EMPTY_RULE

    def spread(self, grad: Array, x: Array, axes: Axes, shares: Array | None = None) -> Array:
        if shares is None:
            ties = x == self.reduce(x, axes)
            shares = ties / np.maximum(total(ties, axes), 1)
        return np.where(shares == 0, 0.0, grad * shares)

    def spread_error(self, p: Precision, grad: Array, x: Array, axes: Axes, **choice: Any) -> Any:
        y, share = self.reduce(x, axes), self.spread(np.ones_like(grad), x, axes, **choice)
        error = np.where(share < 1, 2 * p.u * share * magnitude(grad), 0.0)
        return free_where(np.isnan(y) | (~np.isfinite(grad) & (share == 0)), error)

    def conventions(
        self, p: Precision, name: str, got: Array, x: Array, *, axes: Axes, keepdims: bool
    ) -> list[Attrs]:
        if not is_gradient(name):
            return [{}]
        ties = x == self.reduce(x, axes)
        served = ties & (got != 0)
        alone = total(served, axes) == 1
        even = ties / np.maximum(total(ties, axes), 1)
        return [{"shares": np.where(alone, served, shares)} for shares in (even, 1.0 * ties)]


class _Positions(Primitive):
    def result_dtype(self, x: TensorInfo, **attrs: Any) -> str:
        return "int64"


class ArgExtreme(_Positions):
    attributes: ClassVar = AXIS_ATTRIBUTE | KEEPDIMS_ATTRIBUTE
    rules: ClassVar = AXIS_RULE | KEEPDIMS_RULE | EMPTY_RULE
    find: Any

    def arguments(self, x: TensorT, *, axis: int, keepdims: bool = False) -> Arguments:
        return (x,), {"axis": axis, "keepdims": keepdims}

    def check(self, x: TensorInfo, *, axis: Any, keepdims: Any) -> Attrs:
        self.check_kinds(x=x)
        axis = self.check_axis(x, axis)
        self.require(x.shape[axis] > 0, "empty", x=x, axis=axis)
        return {"axis": axis, "keepdims": flag(self, "keepdims", keepdims)}

    def shape(self, x: TensorInfo, *, axis: int, keepdims: bool) -> Shape:
        return reduced_shape(x.shape, (axis,), keepdims)

    def forward(self, x: Array, *, axis: int, keepdims: bool) -> Array:
        return np.asarray(self.find(x, axis, keepdims=keepdims), np.int64)


class TopIndices(_Positions):
    """The first `count` positions in sorted order. NaN is largest.

    Equal values keep their order in the reference, and a kernel may give them in any.
    """

    name = "top_indices"
    attributes: ClassVar = {
        "count": "How many positions. The size of the axis gives a whole sort.",
        **AXIS_ATTRIBUTE,
        "descending": "Whether the largest comes first.",
    }
    rules: ClassVar = {
        "count": "count is an integer from 0 to the size of the axis",
        **AXIS_RULE,
        "descending": "descending is True or False",
    }

    def arguments(self, x: TensorT, *, count: int, axis: int, descending: bool = True) -> Arguments:
        return (x,), {"count": count, "axis": axis, "descending": descending}

    def check(self, x: TensorInfo, *, count: Any, axis: Any, descending: Any) -> Attrs:
        self.check_kinds(x=x)
        axis = self.check_axis(x, axis)
        self.require(is_int(count) and 0 <= count <= x.shape[axis], "count", x=x, count=count)
        descending = flag(self, "descending", descending)
        return {"count": int(count), "axis": axis, "descending": descending}

    def shape(self, x: TensorInfo, *, count: int, axis: int, descending: bool) -> Shape:
        return (*x.shape[:axis], count, *x.shape[axis + 1 :])

    def forward(
        self, x: Array, *, count: int, axis: int, descending: bool, favour: Array | None = None
    ) -> Array:
        """Among equal values, the positions in `favour` come first, and in its order."""
        x = np.moveaxis(x, axis, -1)
        size = x.shape[-1]
        if favour is not None:
            rank = np.full(x.shape, size)
            wanted = np.moveaxis(favour, axis, -1).clip(0, size - 1)
            np.put_along_axis(rank, wanted, np.arange(count), -1)
            order = np.lexsort((-rank, x))[..., ::-1] if descending else np.lexsort((rank, x))
        elif descending:
            order = size - 1 - np.argsort(x[..., ::-1], stable=True)[..., ::-1]
        else:
            order = np.argsort(x, stable=True)
        return np.moveaxis(order[..., :count], -1, axis).astype(np.int64)

    def conventions(self, p: Precision, name: str, got: Array, x: Array, **attrs: Any) -> Any:
        return [{"favour": got.astype(np.int64)}]


class NonZero(_Positions):
    """The coordinates of the elements that are not 0, as `(count, rank)` in row-major order."""

    name = "nonzero"
    attributes: ClassVar = {"count": "How many there are."}
    rules: ClassVar = {"count": "count is the number of elements that are not 0"}

    def arguments(self, x: TensorT, *, count: int) -> Arguments:
        return (x,), {"count": count}

    def check(self, x: TensorInfo, *, count: Any) -> Attrs:
        self.check_kinds(x=x)
        self.require(is_int(count) and count >= 0, "count", count=count)
        return {"count": int(count)}

    def check_values(self, *tensors: Any, **attrs: Any) -> None:
        found = int(np.count_nonzero(tensors[0]))
        self.require(found == attrs["count"], "count", count=attrs["count"], nonzero=found)

    def shape(self, x: TensorInfo, *, count: int) -> Shape:
        return count, len(x.shape)

    def forward(self, x: Array, *, count: int) -> Array:
        self.check_values(x, count=count)
        return np.argwhere(x).astype(np.int64)

    def readings(self, p: Precision, *arrays: Any) -> list[tuple[Any, ...]]:
        return []  # with subnormals as 0 the count would be another


_TIES = "NaN propagates. Ties share the gradient, or one takes it, or each does."
DECLARED = (
    Extreme.named("max", f"The largest element. {_TIES}", fold=np.maximum),
    Extreme.named("min", f"The smallest element. {_TIES}", fold=np.minimum),
    Fold.named("any", "Whether some element is true.", fold=np.logical_or, kinds=BOOLEAN),
    Fold.named("all", "Whether every element is true.", fold=np.logical_and, kinds=BOOLEAN),
    ArgExtreme.named("argmax", "The position of the first NaN or maximum.", find=np.argmax),
    ArgExtreme.named("argmin", "The position of the first NaN or minimum.", find=np.argmin),
    TopIndices(),
    NonZero(),
)
