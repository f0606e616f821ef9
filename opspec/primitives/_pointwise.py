"""Primitives that work element by element, on operands that broadcast."""

import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from opspec.primitives._base import Primitive, X, free_where
from opspec.spec import limits
from opspec.spec.argument_types import Tensor, TensorT
from opspec.spec.dtypes import FLOATS, Array
from opspec.spec.inputs import Input
from opspec.spec.op import Arguments, Attrs, Shape, TensorInfo
from opspec.spec.rounding import Precision, magnitude
from opspec.spec.sharing import once

NUMBER = TensorInfo((), "float64")
BROADCAST_RULES = {"shapes": "the shapes broadcast, as NumPy's do", **limits.SIZE_RULE}


class Pointwise(Primitive):
    """A subclass gives its `function`, and a slope for each operand that has a gradient.

    function(*operands)                         the result
    slopes(result, *operands)                   the derivatives
    slope_errors(p, grad, result, *operands)    how far a kernel's may be off, with the roundings
                                                that come before the last product
    """

    gradient_sums_terms = True
    # Whether a slope of 0 blocks even a gradient that is not finite.
    selects: ClassVar[bool] = False
    function: Any

    def working_dtype(self, infos: Sequence[TensorInfo | None]) -> str:
        operands = self._operands(infos).values()
        return next((info.dtype for info in operands if info != NUMBER), NUMBER.dtype)

    def _operands(self, infos: Sequence[TensorInfo | None]) -> dict[str, TensorInfo]:
        pairs = zip(self.inputs, infos, strict=True)
        return {name: info for name, info in pairs if info and name not in self.indices}

    def check(self, *infos: TensorInfo | None) -> Attrs:
        operands, dtype = self._operands(infos), self.working_dtype(infos)
        if dtype in FLOATS and dtype != NUMBER.dtype:
            self.check_kinds(**{name: info for name, info in operands.items() if info != NUMBER})
        else:
            self.check_kinds(**operands)
        if len(infos) > 1:
            named = {name: info for name, info in zip(self.inputs, infos, strict=True) if info}
            shape = self.shape(*infos)
            self.require(all(stretches(x.shape, shape) for x in named.values()), "shapes", **named)
            self.require(limits.fits(shape), "too-large", **named)
        return {}

    def shape(self, *infos: TensorInfo | None) -> Shape:
        shapes = [info.shape for info in infos if info]
        rank = max(map(len, shapes))
        aligned = [(1,) * (rank - len(shape)) + shape for shape in shapes]
        return tuple(next((n for n in sizes if n != 1), 1) for sizes in zip(*aligned, strict=True))

    def forward(self, *arrays: Any, **choice: Any) -> Array:
        return np.asarray(self.function(*arrays, **choice))

    def _zeros(self, *arrays: Any, **choice: Any) -> tuple[float, ...]:
        return (0.0,) * len(self.differentiable)

    slopes: Any = _zeros
    slope_errors: Any = _zeros

    def _slopes(self, *arrays: Any, **choice: Any) -> list[Any]:
        return list(self.slopes(once(self.forward, *arrays, **choice), *arrays, **choice))

    def _terms(self, grad: Array, *arrays: Any, **choice: Any) -> list[Array]:
        slopes = once(self._slopes, *arrays, **choice)
        if self.selects:
            return [np.where(slope == 0, 0.0, grad * slope) for slope in slopes]
        return [np.asarray(grad * slope) for slope in slopes]

    def _differentiable(self, arrays: Sequence[Any]) -> list[Any]:
        return [x for name, x in zip(self.inputs, arrays, strict=True) if name not in self.indices]

    def backward(self, grad: Array, *arrays: Any, **choice: Any) -> tuple[Any, ...]:
        terms = once(self._terms, grad, *arrays, **choice)
        pairs = zip(terms, self._differentiable(arrays), strict=True)
        return tuple(None if x is None else summed_to(term, x.shape) for term, x in pairs)

    def backward_error(
        self, p: Precision, grad: Array, *arrays: Any, **choice: Any
    ) -> tuple[Any, ...]:
        result = once(self.forward, *arrays, **choice)
        each = zip(
            self._differentiable(arrays),
            once(self._terms, grad, *arrays, **choice),
            once(self._slopes, *arrays, **choice),
            self.slope_errors(p, grad, result, *arrays),
            strict=True,
        )
        return tuple(
            None if x is None else _gradient_error(p, grad, x, terms, slope, error)
            for x, terms, slope, error in each
        )


def _gradient_error(
    p: Precision, grad: Array, x: Array, terms: Array, slope: Any, slope_error: Any
) -> Any:
    passes_on = np.ndim(slope) == 0 and abs(slope) == 1 and not np.any(slope_error)
    if passes_on and x.ndim and x.shape == grad.shape:
        return 0.0
    error = p.slope_error(grad, np.asarray(slope), slope_error)
    # A slope that is unspecified, or infinite, may turn even a zero gradient into NaN.
    error = free_where(np.isinf(slope_error) | (np.isinf(slope) & (np.abs(grad) < p.tiny)), error)
    if x.size != grad.size:
        stored = free_where(magnitude(terms) + error > p.max, p.stored(terms))
        error = summed_to(error + stored, x.shape) + summing_error(p, terms, x.shape)
    if x.ndim == 0 and p.dtype != "float64":
        # A Python number's gradient is a float64, but it is computed in the tensor's type.
        total = np.asarray(terms.sum())
        rounding = p.saved_u * (magnitude(total) + error) + p.tiny * (0 < abs(total) < p.tiny)
        error = free_where(magnitude(total) + error > p.max, error + rounding)
    return np.reshape(error, x.shape)


class Binary(Pointwise):
    takes = (X, Input("y", "A tensor that broadcasts with x. Either may be a Python number."))
    rules: ClassVar = BROADCAST_RULES

    def arguments(self, x: TensorT, y: Tensor) -> Arguments:
        return (x, y), {}


def stretches(shape: Shape, target: Shape) -> bool:
    """Whether `shape` broadcasts to `target`."""
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def _stretched_axes(shape: Shape, target: Shape) -> tuple[int, ...]:
    aligned = (1,) * (len(target) - len(shape)) + shape
    return tuple(axis for axis, size in enumerate(aligned) if size != target[axis])


def summed_to(terms: Array, shape: Shape) -> Array:
    """The gradient of a tensor of `shape` that was broadcast."""
    axes = _stretched_axes(shape, terms.shape)
    return np.reshape(terms.sum(axes) if axes else terms, shape)


def summing_error(p: Precision, terms: Array, shape: Shape) -> Any:
    if terms.size == math.prod(shape):
        return 0.0
    return p.exact_sum_error(terms, _stretched_axes(shape, terms.shape)).reshape(shape)


def any_not_finite(*arrays: Array) -> Any:
    return ~functools.reduce(np.logical_and, map(np.isfinite, arrays))
