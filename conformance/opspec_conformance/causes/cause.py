"""A named way to get a result wrong."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Cause:
    id: str  # short and stable, as users type it
    text: str
    convention: bool = False  # whether some library does this on purpose

    def __str__(self) -> str:
        return f"{self.text} [{self.id}]"


# These are seen in how and when a call fails, so they have no theory. The first's text varies.
BROKEN_CONTRACT = Cause("broken-contract", "the backend breaks a rule that is not about values")
DAMAGED = Cause("process-damaged", "a case damages the process, and a later one fails of it")
NOT_REPEATED = Cause("not-repeated", "it passes alone, so earlier cases or chance made it fail")
UNSUPPORTED = Cause("unsupported", "it is unsupported, and --require asks for it", convention=True)
INTERMITTENT = Cause("intermittent", "the same call is right in some runs and wrong in others")
STALE = Cause(
    "stale-after-update", "it is right on fresh tensors, but not after an update in place"
)
RECYCLED = Cause("stale-address", "it is wrong on a new tensor that lies where an earlier one did")
SUBSET = Cause("gradient-subset", "all gradients together are right, but not some without the rest")
RESHAPED = Cause("second-shape", "a compiled function is wrong once it has met another shape")
FUSED = Cause("chain-compiled", "a compiled chain is wrong, though each of its ops is right alone")
CHAINED = Cause("chain-eager", "a chain is wrong even eagerly, though each op is right alone")
ENDINGS = (
    *(BROKEN_CONTRACT, DAMAGED, NOT_REPEATED, UNSUPPORTED, INTERMITTENT),
    *(STALE, RECYCLED, SUBSET, RESHAPED, FUSED, CHAINED),
)


def undecided_between(causes: Iterable[Cause]) -> str:
    return f"the cause is undecided, as these fit equally: {'; '.join(map(str, causes))}"
