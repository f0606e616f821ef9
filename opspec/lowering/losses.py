"""The losses whose backward kernels have a formula of their own."""

from opspec.graph.spelling import cast
from opspec.graph.symbols import Symbol, apply
from opspec.lowering.given import Given, Rule


def smooth_relu(x: Symbol) -> Symbol:
    """`log(1 + exp(x))`, written so that nothing overflows and its slope is right at 0 too."""
    top = apply("detach", apply("relu", x))
    both = apply("add", apply("exp", apply("neg", top)), apply("exp", apply("sub", x, top)))
    return apply("add", top, apply("log", both))


def _binary_loss_of_logits(a: Given) -> Symbol:
    """The gradient is a sigmoid less the label, which cancels where the label is well met."""
    x, label = cast(a.x, a.y.dtype), cast(a.target, a.y.dtype)
    first, hits = smooth_relu(x), label
    if a.pos_weight:
        hits = apply("mul", label, cast(a.pos_weight, x.dtype))
        first = apply("mul", first, apply("add", hits, apply("sub", 1.0, label)))
    loss = apply("sub", first, apply("mul", x, hits))
    loss = apply("mul", loss, cast(a.weight, x.dtype)) if a.weight else loss
    return apply(("mean", "sum")[a.reduction - 1], loss) if a.reduction else loss


RULES: dict[str, Rule] = {"binary_cross_entropy_with_logits": _binary_loss_of_logits}
