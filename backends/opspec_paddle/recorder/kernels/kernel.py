"""How one of Paddle's kernels is called, and the rule that spells it out."""

from collections.abc import Mapping, Sequence
from typing import Any

from opspec import lowering
from opspec.graph.spelling import NotSpelled
from opspec.lowering import moves
from opspec.lowering.given import Rule

# The kernels that are also public functions take these keywords for the rules' own names.
_KEYWORDS = {"input": "x", "y": "other", "axis": "dim", "keepdims": "keepdim", "axis1": "dim1"}


class Kernel:
    """`parameters` names the arguments in order. A "!" marks one that is read as plain values."""

    def __init__(self, parameters: str, rule: Rule | str, *, is_view: bool = False) -> None:
        self.names = parameters.replace("!", "").split()
        self.plain = {name.strip("!") for name in parameters.split() if "!" in name}
        self.rule = lowering.RULES[rule] if isinstance(rule, str) else rule
        self.only_moves = is_view or rule in moves.VIEWS or rule in moves.FILLS

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        given = dict.fromkeys(self.names) | dict(zip(self.names, args, strict=False))
        for keyword, value in kwargs.items():
            name = keyword if keyword in given else _KEYWORDS.get(keyword, keyword)
            if name in given:
                given[name] = value
            elif value is not None and name not in ("name", "dtype", "out"):
                raise NotSpelled
        return given
