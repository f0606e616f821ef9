"""The kernels that work on rows of unequal length: packed sequences, and bags of embeddings."""

import numpy as np

from opspec.graph.spelling import NotSpelled, cast, filled, sliced, swapped, viewed
from opspec.graph.symbols import Symbol, apply, constant
from opspec.lowering.given import Given, Rule

_SUM, _MEAN = 0, 1


def _packed(a: Given) -> list[Symbol]:
    """The rows that are still going at each step, and their number."""
    x = swapped(a.x, 0, 1) if a.batch_first else a.x
    steps = constant(np.arange(a.results[1].shape[0])[:, None])
    going = apply("less", steps, cast(a.lengths, "int64"))
    places = viewed(apply("nonzero", viewed(going, (-1,)), count=a.y.shape[0]), (-1,))
    rows = apply("take", viewed(x, (-1, *x.shape[2:])), places, axis=0)
    return [rows, apply("sum", cast(going, "int64"), axes=[1])]


def _bags(a: Given) -> Symbol:
    if a.mode not in (_SUM, _MEAN) or a.scale_grad_by_freq or a.padding_idx >= 0 or a.sparse:
        raise NotSpelled
    rows, count = apply("take", a.x, a.indices, axis=0), a.y.shape[0]
    if a.per_sample_weights:
        rows = apply("mul", rows, viewed(a.per_sample_weights, (-1, 1)))
    later_starts = cast(sliced(a.offsets, {0: slice(1, count)}), "int64")
    passed = apply("less_equal", later_starts, constant(np.arange(rows.shape[0])[:, None]))
    bags = apply("sum", cast(passed, "int64"), axes=[1])

    def added_up(terms: Symbol) -> Symbol:
        zeros = filled((count, terms.shape[1]), 0, terms.dtype)
        return apply("put", zeros, bags, terms, axis=0, reduce="add")

    if a.mode == _SUM:
        return added_up(rows)
    sizes = apply("maximum", added_up(filled((rows.shape[0], 1), 1, "int64")), 1)
    return apply("div", added_up(rows), cast(sizes, rows.dtype))


RULES: dict[str, Rule] = {
    "pack_padded_sequence": _packed,
    **dict.fromkeys(("embedding_bag", "embedding_bag_forward_only"), _bags),
}
