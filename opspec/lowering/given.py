"""One call of a framework's function, with symbols in place of its tensors."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opspec.errors import SpecError
from opspec.graph.spelling import NotSpelled, Operand, cast
from opspec.graph.symbols import Symbol
from opspec.spec.dtypes import FLOATS, HALVES
from opspec.spec.op import TensorInfo


class Given:
    """The arguments are attributes. `x` is the first, and `y` is what the first result is like."""

    def __init__(self, arguments: Mapping[str, Any], results: Sequence[TensorInfo]) -> None:
        self._arguments, self.y, self.results = arguments, results[0], results
        self.x: Any = next(iter(arguments.values()), None)

    def __getattr__(self, name: str) -> Any:
        return self._arguments[name]

    def get(self, name: str, default: Any = None) -> Any:
        """For an argument that only some forms of the function have."""
        value = self._arguments.get(name)
        return default if value is None else value

    def changed(self, y: TensorInfo | None = None, /, **arguments: Any) -> "Given":
        return Given({**self._arguments, **arguments}, [y] if y else self.results)


# The symbol of each result. One that is None or left off is only a kernel's working data.
Rule = Callable[[Given], Symbol | Sequence[Symbol | None]]


def by_rule(rule: Rule, given: Given) -> list[Any]:
    """A symbol or None for each result."""
    try:
        found = rule(given)
    except SpecError:
        raise
    except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError) as error:
        # A form that the rule was not written for must not stop the user's model.
        raise NotSpelled from error
    symbols = [found] if isinstance(found, Symbol) else list(found)
    pairs = list(zip(symbols, given.results, strict=False))
    if any(symbol and symbol.shape != like.shape for symbol, like in pairs):
        raise NotSpelled
    typed = [symbol and cast(symbol, like.dtype) for symbol, like in pairs]
    return typed + [None] * (len(given.results) - len(typed))


def promoted(*operands: Operand, default: str = "float32") -> str:
    """Floating beats integer beats boolean. Then axes beat no axes, which beat a number."""

    def dtype(x: Operand) -> str:
        if isinstance(x, Symbol):
            return x.dtype
        return "bool" if isinstance(x, bool) else "int64" if isinstance(x, int) else default

    def rank(x: Operand) -> tuple[int, int]:
        kind = 2 if dtype(x) in FLOATS else dtype(x) != "bool"
        return kind, 1 + bool(x.ndim) if isinstance(x, Symbol) else 0

    names = {dtype(x) for x in operands if rank(x) == max(map(rank, operands))}
    if len(names) > 1:
        names = {"float32" if name in HALVES else name for name in names}
    return functools.reduce(lambda a, b: np.promote_types(a, b).name, names)
