"""One node as a rule sees it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from opspec.graph.spelling import NotSpelled
from opspec.graph.symbols import Symbol
from opspec.lowering import RULES as SHARED
from opspec.lowering.given import Given
from opspec.spec.op import TensorInfo


class Call:
    """`x` is the first input, and `y` is what the first result is like."""

    def __init__(
        self,
        node: NodeProto,
        symbols: Mapping[str, Symbol],
        arrays: Mapping[str, Any],
        results: Sequence[Any],
        opset: int,
    ) -> None:
        self.inputs: list[Any] = [symbols.get(name) for name in node.input]
        self._arrays = [arrays.get(name) for name in node.input]
        self.results = [TensorInfo(y.shape, y.dtype.name) for y in results if y is not None]
        self.x, self.y, self.opset = self.input(0), self.results[0], opset
        self._attrs = attributes_of(node)
        self.unread = set(self._attrs)

    def input(self, number: int) -> Any:
        return self.inputs[number] if number < len(self.inputs) else None

    def values(self, number: int, attribute: str = "", default: Any = None) -> Any:
        """An input that is a setting, as Python's numbers. Older opsets hold it in an attribute."""
        array = self._arrays[number] if number < len(self._arrays) else None
        if array is None:
            return self.attr(attribute, default)
        return array.astype(float).tolist() if "float" in array.dtype.name else array.tolist()

    def attr(self, name: str, default: Any = None) -> Any:
        self.unread.discard(name)
        value = self._attrs.get(name, default)
        is_rounded = name in self._attrs and isinstance(value, float) and self.y.dtype != "float64"
        return as_written(value) if is_rounded else value

    def ignore(self, *names: str) -> None:
        """Attributes that the result's shape or type shows, or that change only its rounding."""
        self.unread -= set(names)

    def require(self, **defaults: Any) -> None:
        """Attributes for which the rule knows only these values."""
        if any(self.attr(name, value) != value for name, value in defaults.items()):
            raise NotSpelled

    def shared(self, rule: str, **arguments: Any) -> Any:
        """By one of the rules that the recorders share."""
        return SHARED[rule](Given({"x": self.x, **arguments}, self.results))


# A symbol for each of the first outputs. The others become opaque, if anything uses them.
Rule = Callable[[Call], Symbol | Sequence[Symbol | None]]


def attributes_of(node: NodeProto) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(plain, value))
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return {x.name: plain(helper.get_attribute_value(x)) for x in node.attribute}


def as_written(value: float) -> float:
    """The simplest number that float32 holds as this one, such as 1e-5 or 1 / 6."""
    single = np.float32(value)
    if 1e-3 < value < 1 and np.float32(1 / round(1 / value)) == single:
        return 1 / round(1 / value)
    return float(str(single))
