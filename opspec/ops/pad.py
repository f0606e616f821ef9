from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from opspec.spec import limits
from opspec.spec.argument_types import Amounts, TensorT
from opspec.spec.attributes import choice, is_int, is_real, is_sequence, plain
from opspec.spec.dtypes import Array
from opspec.spec.op import Arguments, Attrs, Op, Shape, TensorInfo
from opspec.spec.rounding import Precision
from opspec.spec.sharing import once

Widths = tuple[tuple[int, int], ...]

_MODES = {name: name for name in ("constant", "reflect", "edge", "wrap")} | {
    "zeros": "constant",
    "replicate": "edge",
    "circular": "wrap",
}


class Pad(Op):
    """Extend each axis by `widths`, written as for `numpy.pad`, for any rank.

    The modes are `constant` (also `zeros`), `reflect`, `edge` (also `replicate`) and `wrap` (also
    `circular`). They keep NumPy's meaning when a width exceeds the axis. In constant mode a
    negative width crops. A rank-0 `x` takes `widths=()`. The result is exact.
    """

    name = "pad"
    attributes: ClassVar = {
        "widths": "An int, one (before, after) pair, or one pair for each axis.",
        "mode": '"constant", "reflect", "edge" or "wrap".',
        "value": "What constant mode fills in.",
    }
    rules: ClassVar = {
        "widths": "widths is an int, one (before, after) pair, or one pair for each axis",
        "mode": "mode is constant, reflect, edge or wrap",
        "value": "value is a number",
        "crop-mode": "only constant mode takes a negative width",
        "crop-size": "the crops of an axis total no more than its size",
        "empty-axis": "only constant mode extends an axis that is empty or of unknown size",
        **limits.SIZE_RULE,
    }

    def arguments(
        self, x: TensorT, widths: Amounts, *, mode: str = "constant", value: float = 0.0
    ) -> Arguments:
        return (x,), {"widths": widths, "mode": mode, "value": value}

    def check(self, x: TensorInfo, *, widths: Any, mode: Any, value: Any) -> Attrs:
        self.check_floats(x=x)
        mode = choice(self, "mode", mode, _MODES)
        self.require(is_real(value), "value", value=value)
        pairs = self._pairs(x, widths)
        for size, (before, after) in zip(x.shape, pairs, strict=True):
            crop = -min(before, 0) - min(after, 0)
            if mode != "constant":
                self.require(crop == 0, "crop-mode", widths=widths, mode=mode)
                has_source = size is not None and size > 0
                self.require(has_source or before + after == 0, "empty-axis", x=x, widths=widths)
            self.require(size is None or crop <= size, "crop-size", x=x, widths=widths)
        grown = [abs((size or 0) + sum(pair)) for size, pair in zip(x.shape, pairs, strict=True)]
        self.require(limits.fits(grown), "too-large", x=x, widths=widths)
        return {"widths": pairs, "mode": mode, "value": float(value)}

    def _pairs(self, x: TensorInfo, given: Any) -> Widths:
        """Broadcast the widths to (rank, 2), as NumPy does."""
        rank, rows = len(x.shape), (given,) if is_int(given) else plain(given)
        self.require(is_sequence(rows), "widths", x=x, widths=given)
        if len(rows) > 0 and all(is_int(item) for item in rows):
            rows = (rows,)
        valid = len(rows) in (1, rank) and all(
            is_sequence(row) and len(row) in (1, 2) and all(is_int(item) for item in row)
            for row in rows
        )
        self.require(valid, "widths", x=x, widths=given)
        pairs = tuple((int(row[0]), int(row[-1])) for row in rows)
        return pairs if len(pairs) == rank else pairs * rank

    def shape(self, x: TensorInfo, *, widths: Widths, **_: Any) -> Shape:
        sizes = zip(x.shape, widths, strict=True)
        return tuple(None if size is None else size + sum(pair) for size, pair in sizes)

    def forward(self, x: Array, *, widths: Widths, mode: str, value: float) -> Array:
        return np.asarray(np.append(x, value)[once(_sources, x, widths, mode)])

    def backward(self, grad: Array, x: Array, *, widths: Widths, mode: str, **_: Any) -> tuple[Any]:
        return (_router(x, widths, mode)(grad),)

    def forward_error(self, p: Precision, y: Array, x: Array, **_: Any) -> float:
        return 0.0

    def backward_error(self, p: Precision, grad: Array, x: Array, **attrs: Any) -> tuple[Array]:
        return (p.routing_error(_router(x, attrs["widths"], attrs["mode"]), grad),)


def source_positions(positions: Any, size: int, mode: str) -> Any:
    """Where `positions` outside an axis read from. Works on any framework's integer tensors."""
    if mode == "edge" or size == 1:
        return positions.clip(0, size - 1)
    if mode == "wrap":
        return positions % size
    return size - 1 - abs(positions % (2 * size - 2) - (size - 1))


def _router(x: Array, widths: Widths, mode: str) -> Callable[[Array], Array]:
    """The linear map that adds each output element to the input element that it copies."""
    sources = once(_sources, x, widths, mode).ravel()

    def route(grad: Array) -> Array:
        totals = np.bincount(sources, grad.ravel(), minlength=x.size + 1)
        return np.asarray(totals[:-1], np.float64).reshape(x.shape)

    return route


def _sources(x: Array, widths: Widths, mode: str) -> Array:
    """For each output element, its flat index in `x`, or `x.size` for the constant."""
    padded = [size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)]
    if 0 in padded:  # its other axes may be far too long to list
        return np.zeros(padded, np.intp)
    index, count, stride = np.zeros((), np.intp), x.size, 1
    for size, (before, after) in zip(reversed(x.shape), reversed(widths), strict=True):
        positions = np.arange(-before, size + after)
        if mode != "constant" and size > 0:
            positions = source_positions(positions, size, mode)
        inside = (positions >= 0) & (positions < size)
        index = np.add.outer(np.where(inside, positions * stride, count), index)
        stride *= size
    return np.asarray(np.minimum(index, count))


OP = Pad()
