from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from opspec.spec import limits
from opspec.spec.argument_types import Int, Tensor, TensorT
from opspec.spec.attributes import is_int
from opspec.spec.dtypes import INTEGERS, Array
from opspec.spec.inputs import Input, Role
from opspec.spec.op import Arguments, Attrs, Op, Shape, TensorInfo
from opspec.spec.rounding import Precision
from opspec.spec.sharing import once


class Embedding(Op):
    """`weight[indices]`: one row of `weight` for each index. The result is exact.

    A row's gradient is the sum over all its uses. The row `padding_index` is looked up like any
    other, but its gradient is 0. A backend gets `padding_index` counted from the front. An index
    out of range is refused, and its result is unspecified inside a traced graph.
    """

    name = "embedding"
    takes = (
        Input("indices", "Integers from 0, of any rank.", Role.INDEX),
        Input("weight", "The table, as (rows, features).", Role.PARAMETER),
    )
    gradient_sums_terms = True
    attributes: ClassVar = {"padding_index": "The row that gets no gradient, if any."}
    rules: ClassVar = {
        "weight": "weight is (rows, features) with at least one row",
        "indices": "indices holds integers",
        "index-range": "every index is at least 0 and below the number of rows",
        "padding_index": "padding_index is None or an int that names a row of weight",
        **limits.SIZE_RULE,
    }

    def arguments(
        self, indices: Tensor, weight: TensorT, *, padding_index: Int | None = None
    ) -> Arguments:
        return (indices, weight), {"padding_index": padding_index}

    def check(self, indices: TensorInfo, weight: TensorInfo, *, padding_index: Any) -> Attrs:
        self.require(indices.dtype in INTEGERS, "indices", indices=indices)
        self.check_floats(weight=weight)
        self.require(len(weight.shape) == 2 and bool(weight.shape[0]), "weight", weight=weight)
        fits = limits.fits(self.shape(indices, weight))
        self.require(fits, "too-large", indices=indices, weight=weight)
        if padding_index is None:
            return {"padding_index": None}
        rows = weight.shape[0]
        valid = is_int(padding_index) and -rows <= padding_index < rows
        self.require(valid, "padding_index", weight=weight, padding_index=padding_index)
        return {"padding_index": int(padding_index) % rows}

    def check_values(self, *tensors: Any) -> None:
        indices, weight = tensors
        values, rows = np.array(indices.tolist()), weight.shape[0]
        for index in (int(values.min(initial=0)), int(values.max(initial=0))):
            self.require(0 <= index < rows, "index-range", index=index, rows=rows)

    def shape(self, indices: TensorInfo, weight: TensorInfo, **_: Any) -> Shape:
        return *indices.shape, weight.shape[1]

    def forward(self, indices: Array, weight: Array, **_: Any) -> Array:
        return weight.take(indices.astype(np.intp), axis=0)

    def backward(self, grad: Array, indices: Array, weight: Array, **attrs: Any) -> tuple[Array]:
        uses = once(_Uses, indices, weight, **attrs)
        return (uses.by_row(uses.add, grad),)

    def forward_error(self, p: Precision, *arrays: Array, **_: Any) -> float:
        return 0.0

    def backward_error(
        self, p: Precision, grad: Array, indices: Array, weight: Array, **attrs: Any
    ) -> tuple[Array]:
        uses = once(_Uses, indices, weight, **attrs)
        return (uses.by_row(lambda terms: p.routing_error(uses.add, terms), grad),)


class _Uses:
    """The look-ups that have a gradient, sorted by row. Most rows of a large table have none."""

    def __init__(self, indices: Array, weight: Array, *, padding_index: int | None) -> None:
        flat, self.shape = indices.ravel().astype(np.intp), weight.shape
        self.count, order = flat.size, np.argsort(flat, kind="stable")
        self.order = order if padding_index is None else order[flat[order] != padding_index]
        self.rows, self.starts = np.unique(flat[self.order], return_index=True)

    def add(self, terms: Array) -> Array:
        return np.add.reduceat(terms, self.starts, axis=0)

    def by_row(self, function: Callable[[Array], Array], grad: Array) -> Array:
        """A table of zeros, with `function` of the sorted gradients in the rows that are used."""
        table = np.zeros(self.shape)
        table[self.rows] = function(grad.reshape(self.count, self.shape[1])[self.order])
        return table


OP = Embedding()
