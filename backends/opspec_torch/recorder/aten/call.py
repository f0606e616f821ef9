"""One call of an ATen operator, with symbols in place of its tensors."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from opspec.graph.spelling import Operand
from opspec.graph.symbols import Symbol
from opspec.spec.op import TensorInfo
from opspec_torch.backend.arrays import dtype_name


class Aten:
    """The arguments are attributes, named as in the schema. `y` is what the first result is like."""

    def __init__(self, arguments: Mapping[str, Any], results: Sequence[TensorInfo]) -> None:
        self._arguments, self.y, self.results = arguments, results[0], results

    def __getattr__(self, name: str) -> Any:
        return self._arguments[name]

    def get(self, name: str, default: Any = None) -> Any:
        """For an argument that only some overloads have."""
        value = self._arguments.get(name)
        return default if value is None else value

    @property
    def x(self) -> Any:
        """The first argument."""
        return next(iter(self._arguments.values()))


# The symbol of each result. One that is None or left off is only a kernel's working data.
Rule = Callable[[Aten], Symbol | Sequence[Symbol | None]]


def named_arguments(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    schema = func._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | dict(kwargs)
    return {argument.name: given.get(argument.name, argument.default_value) for argument in schema}


def name_of(func: Any) -> str:
    """The same for each overload, in place or not."""
    name: str = func.overloadpacket.__name__.strip("_")
    return name if func.namespace == "aten" else f"{func.namespace}::{name}"


def promoted(*operands: Operand) -> str:
    """The dtype in which torch computes on two operands."""
    kinds = ((x.dtype, x.ndim > 0) if isinstance(x, Symbol) else type(x) for x in operands)
    return _promoted(*kinds, default=torch.get_default_dtype())


@functools.cache
def _promoted(*kinds: Any, default: torch.dtype) -> str:
    examples: Any = [
        kind()
        if isinstance(kind, type)
        else torch.empty([1] * kind[1], dtype=getattr(torch, kind[0]))
        for kind in kinds
    ]
    return dtype_name(torch.empty((), dtype=torch.result_type(*examples)))
