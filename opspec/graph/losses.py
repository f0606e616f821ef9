"""The losses over classes, with the options that the op `cross_entropy` does not have."""

from opspec.graph.spelling import arithmetic, cast, chosen, with_axis, without_axis
from opspec.graph.symbols import Symbol, apply


def picked_loss(
    log_probabilities: Symbol,
    labels: Symbol,
    *,
    axis: int,
    weight: Symbol | None,
    ignore_index: int,
    reduction: str,
) -> Symbol:
    """The negative log-likelihood. A "mean" divides by the weight of the labels that count."""
    dtype, labels = log_probabilities.dtype, cast(labels, "int64")
    counts = arithmetic("not_equal", "int64", labels, ignore_index)
    labels = chosen(counts, labels, 0, "int64")
    picked = apply("gather", log_probabilities, with_axis(labels, axis), axis=axis)
    losses, weights = apply("neg", without_axis(picked, axis)), cast(counts, dtype)
    if weight is not None:
        weights = chosen(counts, apply("take", weight, labels, axis=0), 0.0, dtype)
        losses = apply("mul", losses, weights)
    losses = chosen(counts, losses, 0.0, dtype)
    if reduction == "none":
        return losses
    total = apply("sum", losses)
    return total if reduction == "sum" else apply("div", total, apply("sum", weights))
