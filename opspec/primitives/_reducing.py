"""What reductions share, and what cumulative ones do."""

import math
from typing import Any, ClassVar

import numpy as np

from opspec.primitives._base import AXIS_ATTRIBUTE, AXIS_RULE, Primitive
from opspec.spec.argument_types import Ints, TensorT
from opspec.spec.attributes import flag, is_int, is_sequence, plain
from opspec.spec.dtypes import Array
from opspec.spec.op import Arguments, Attrs, Shape, TensorInfo

Axes = tuple[int, ...]
KEEPDIMS_ATTRIBUTE = {"keepdims": "Whether what is reduced stays, as axes of size 1."}
KEEPDIMS_RULE = {"keepdims": "keepdims is True or False"}
EMPTY_RULE = {"empty": "no reduced axis is empty"}


class Reduction(Primitive):
    """A subclass works with the reduced axes kept, and `grad` comes to it in that shape.

    reduce(x, axes)                         the result
    reduce_error(p, result, x, axes)        its error
    spread(grad, x, axes)                   the gradient, in a shape that broadcasts to x's
    spread_error(p, grad, x, axes)          its error
    """

    attributes: ClassVar[dict[str, str]] = {
        "axes": "The axes to reduce. None is all of them, and an empty tuple is none.",
        **KEEPDIMS_ATTRIBUTE,
    }
    rules: ClassVar[dict[str, str]] = {
        "axes": "axes are distinct integers from -rank to rank - 1",
        **KEEPDIMS_RULE,
    }
    reduce: Any
    spread: Any
    reduce_error: Any = Primitive._exact
    spread_error: Any = Primitive._exact

    def _arguments(
        self, x: TensorT, *, axes: Ints | None = None, keepdims: bool = False
    ) -> Arguments:
        return (x,), {"axes": axes, "keepdims": keepdims}

    arguments: Any = _arguments

    def check(self, x: TensorInfo, *, axes: Any, keepdims: Any, **more: Any) -> Attrs:
        self.check_kinds(x=x)
        rank = len(x.shape)
        given = tuple(range(rank)) if axes is None else (axes,) if is_int(axes) else plain(axes)
        valid = is_sequence(given) and all(is_int(i) and -rank <= i < rank for i in given)
        self.require(valid and len({i % rank for i in given}) == len(given), "axes", x=x, axes=axes)
        reduced = tuple(sorted(int(i) % rank for i in given))
        if "empty" in self.rules:
            self.require(count_of(x.shape, reduced) > 0, "empty", x=x, axes=axes)
        return {"axes": reduced, "keepdims": flag(self, "keepdims", keepdims)}

    def shape(self, x: TensorInfo, *, axes: Axes, keepdims: bool, **more: Any) -> Shape:
        return reduced_shape(x.shape, axes, keepdims)

    def forward(self, x: Array, *, axes: Axes, keepdims: bool, **more: Any) -> Array:
        return np.reshape(self.reduce(x, axes, **more), reduced_shape(x.shape, axes, keepdims))

    def error(self, p: Any, y: Array, x: Array, *, axes: Axes, keepdims: bool, **more: Any) -> Any:
        kept = y.reshape(reduced_shape(x.shape, axes, True))
        error = self.reduce_error(p, kept, x, axes, **more)
        return np.broadcast_to(error, kept.shape).reshape(y.shape)

    def backward(self, grad: Array, x: Array, *, axes: Axes, keepdims: bool, **more: Any) -> Any:
        kept = grad.reshape(reduced_shape(x.shape, axes, True))
        return (np.broadcast_to(self.spread(kept, x, axes, **more), x.shape),)

    def backward_error(
        self, p: Any, grad: Array, x: Array, *, axes: Axes, keepdims: bool, **more: Any
    ) -> Any:
        kept = grad.reshape(reduced_shape(x.shape, axes, True))
        return (np.broadcast_to(self.spread_error(p, kept, x, axes, **more), x.shape),)


class Scan(Primitive):
    attributes: ClassVar = AXIS_ATTRIBUTE
    rules: ClassVar = AXIS_RULE

    def arguments(self, x: TensorT, *, axis: int) -> Arguments:
        return (x,), {"axis": axis}

    def check(self, x: TensorInfo, *, axis: Any) -> Attrs:
        self.check_kinds(x=x)
        return {"axis": self.check_axis(x, axis)}


def reduced_shape(shape: Shape, axes: Axes, keepdims: bool) -> Shape:
    return tuple(1 if i in axes else n for i, n in enumerate(shape) if keepdims or i not in axes)


def count_of(shape: Shape, axes: Axes) -> int:
    return math.prod(shape[axis] for axis in axes)


def total(x: Any, axes: Axes) -> Array:
    return np.asarray(np.sum(x, axes, keepdims=True))
