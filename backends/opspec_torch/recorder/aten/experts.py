"""The kernels with which a mixture of experts counts its tokens and multiplies them in groups."""

import numpy as np

from opspec.graph.spelling import NotSpelled, arithmetic, cast, joined, sliced, viewed
from opspec.graph.symbols import Symbol, apply, constant
from opspec.lowering.given import Given, Rule


def _grouped_product(a: Given) -> Symbol:
    """Each run of rows has a matrix of its own. The recorder has read where the runs `end`."""
    if a.bias or a.mat2.ndim != 3:
        raise NotSpelled
    if a.x.ndim == 3:
        return apply("matmul", a.x, a.mat2)
    if a.ends[-1] != a.x.shape[0]:  # the other rows are left unwritten
        raise NotSpelled
    products = []
    for group, (start, end) in enumerate(zip([0, *a.ends], a.ends, strict=False)):
        matrix = viewed(sliced(a.mat2, {0: slice(group, group + 1)}), a.mat2.shape[1:])
        products += [apply("matmul", sliced(a.x, {0: slice(start, end)}), matrix)] * (end > start)
    return joined(products, 0)


def _counts(bins: Symbol, a: Given) -> Symbol:
    hits = apply("equal", viewed(bins, (-1, 1)), constant(np.arange(a.y.shape[0])))
    return apply("sum", cast(hits, "int64"), axes=[0])


def _bincount(a: Given) -> Symbol:
    if a.weights:
        raise NotSpelled
    return _counts(cast(a.x, "int64"), a)


def _histogram(a: Given) -> Symbol:
    """Only of whole numbers, as any other may round into either of two bins."""
    if not a.get("is_whole") or a.min % 1 or a.max % 1 or not 0 < (a.max - a.min) * a.bins < 2**24:
        raise NotSpelled
    x = cast(a.x, "int64")
    stretched = arithmetic("mul", "int64", arithmetic("sub", "int64", x, a.min), a.bins)
    bins = arithmetic("floor_div", "int64", stretched, a.max - a.min)
    return _counts(apply("where", apply("equal", x, int(a.max)), a.bins - 1, bins), a)


RULES: dict[str, Rule] = {
    "grouped_mm": _grouped_product,
    "bincount": _bincount,
    "histc": _histogram,
}
