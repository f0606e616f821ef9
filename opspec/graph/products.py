"""Einstein summation, as matrix products."""

import math
from collections.abc import Hashable, Sequence

from opspec.graph.spelling import NotSpelled, broadcast, transposed, viewed
from opspec.graph.symbols import Symbol, apply

# A name for each axis.
Labels = Sequence[Hashable]


def einsum(equation: str, *xs: Symbol) -> Symbol:
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = [_labels(term, x.ndim) for term, x in zip(given.split(","), xs, strict=True)]
    unnamed = max(sum(isinstance(label, int) for label in term) for term in terms)
    if not arrow:
        wanted = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    result = _labels(wanted, len(wanted.replace("...", "")) + unnamed)
    if any(len(set(term)) < len(term) for term in terms):  # a diagonal
        raise NotSpelled
    y, labels = xs[0], terms[0]
    for number in range(1, len(xs)):
        needed = {*result, *(label for term in terms[number + 1 :] for label in term)}
        kept = [label for label in dict.fromkeys([*labels, *terms[number]]) if label in needed]
        y, labels = contracted(y, labels, xs[number], terms[number], kept), kept
    return _arranged(*_summed(y, labels, result), result)


def contracted(a: Symbol, in_a: Labels, b: Symbol, in_b: Labels, result: Labels) -> Symbol:
    """The product of two tensors, summed over the axes that the result lacks."""
    (a, in_a), (b, in_b) = _summed(a, in_a, [*in_b, *result]), _summed(b, in_b, [*in_a, *result])
    sizes: dict[Hashable, int] = {}
    for label, size in (*zip(in_a, a.shape, strict=True), *zip(in_b, b.shape, strict=True)):
        sizes[label] = sizes.get(label, 1) if size == 1 else size
    batch = [label for label in in_a if label in in_b and label in result]
    depth = [label for label in in_a if label not in result]
    rows, columns = [x for x in in_a if x not in in_b], [x for x in in_b if x not in in_a]

    def matrices(x: Symbol, labels: Labels, down: Labels, across: Labels) -> Symbol:
        x = broadcast(x, [sizes[label] for label in labels])
        x = _arranged(x, labels, [*batch, *down, *across])
        sides = [math.prod(sizes[label] for label in side) for side in (down, across)]
        return viewed(x, (*x.shape[: len(batch)], *sides))

    y = apply("matmul", matrices(a, in_a, rows, depth), matrices(b, in_b, depth, columns))
    labels = [*batch, *rows, *columns]
    return _arranged(viewed(y, [sizes[label] for label in labels]), labels, result)


def _labels(term: str, rank: int) -> list[Hashable]:
    """The axes of an ellipsis are numbered from its end."""
    before, dots, after = term.partition("...")
    return [*before, *(range(len(before) + len(after) - rank, 0) if dots else ()), *after]


def _summed(x: Symbol, labels: Labels, kept: Labels) -> tuple[Symbol, Labels]:
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    return apply("sum", x, axes=axes) if axes else x, [label for label in labels if label in kept]


def _arranged(x: Symbol, labels: Labels, order: Labels) -> Symbol:
    return transposed(x, [labels.index(label) for label in order])
