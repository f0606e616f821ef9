"""Cross-entropies whose options the spec lacks. A trace holds their options, not their values."""

from opspec.trace.calls import LOSS
from opspec_conformance.compare.side import Side

# After these, code that no recorder sees may arrive at any other form's value.
_OPEN_ENDED = ("reduction=none", "soft labels")


def other_losses(a: Side, b: Side) -> str | None:
    """How the two sides' losses differ in their options, if that is plain."""
    forms = _forms(a), _forms(b)
    open_ended = any(option in form for form in forms[0] | forms[1] for option in _OPEN_ENDED)
    if not all(forms) or forms[0] == forms[1] or open_ended:
        return None
    return " against ".join(" and ".join(sorted(side)) for side in forms)


def _forms(side: Side) -> set[str]:
    names = [*(side.trace.summary.outside or ()), *(n.function or n.op for n in side.trace.nodes)]
    return {name for name in names if name.partition("(")[0] == LOSS}
