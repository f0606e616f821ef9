"""Primitives whose result is one of their operands, element by element."""

from typing import Any, ClassVar

import numpy as np

from opspec.expected import is_gradient
from opspec.primitives._base import X, free_where
from opspec.primitives._pointwise import BROADCAST_RULES, Binary, Pointwise
from opspec.spec.argument_types import Tensor, TensorT
from opspec.spec.dtypes import Array
from opspec.spec.inputs import Input, Role
from opspec.spec.op import Arguments, Attrs, TensorInfo
from opspec.spec.rounding import Precision


def _share(wins: Any, ties: Any, tie: Any) -> Array:
    return np.asarray(wins + tie * ties, np.float64)


class _Comparing(Pointwise):
    """At a tie, the first operand's share of the gradient is the framework's choice."""

    selects = True

    def conventions(self, p: Precision, name: str, *arrays: Any) -> list[Attrs]:
        return [{"tie": tie} for tie in (0.0, 0.5, 1.0)] if is_gradient(name) else [{}]

    def slope_errors(self, p: Precision, grad: Array, result: Array, *arrays: Any) -> Any:
        return (free_where(np.isnan(result), 0.0),) * len(arrays)


class Extremum(_Comparing, Binary):
    commutes = True
    pick: Any

    def function(self, x: Array, y: Array, **choice: Any) -> Any:
        return self.pick(x, y)

    def slopes(self, result: Array, x: Array, y: Array, tie: float = 0.5) -> tuple[Array, Array]:
        first = _share(y != result, x == y, tie)
        return first, 1 - first


class Clip(_Comparing):
    """`minimum(maximum(x, low), high)`. At a limit `x` takes the gradient, or half, or none."""

    name = "clip"
    takes = (
        X,
        Input("low", "The lower limit: a tensor or a Python number.", optional=True),
        Input("high", "The upper limit, which wins if they cross.", optional=True),
    )
    rules: ClassVar = BROADCAST_RULES

    def arguments(
        self, x: TensorT, low: Tensor | None = None, high: Tensor | None = None
    ) -> Arguments:
        return (x, low, high), {}

    def function(self, x: Array, low: Array | None, high: Array | None, **choice: Any) -> Any:
        raised = x if low is None else np.maximum(x, low)
        return raised if high is None else np.minimum(raised, high)

    def conventions(self, p: Precision, name: str, *arrays: Any) -> list[Attrs]:
        """Limits that meet are a tie of their own, which `meeting` settles."""
        ties = super().conventions(p, name, *arrays)
        meetings = (0.0, 0.5, 1.0) if name in ("grad_low", "grad_high") else (1.0,)
        return [tie | {"meeting": meeting} for tie in ties for meeting in meetings]

    def slopes(
        self, result: Array, x: Array, low: Any, high: Any, tie: float = 1.0, meeting: float = 1.0
    ) -> Any:
        raised = self.function(x, low, None)
        at_high = np.where(x < raised, meeting, tie)
        above = 1.0 if low is None else _share(x > low, x == low, tie)
        below = 1.0 if high is None else _share(raised < high, raised == high, at_high)
        return above * below, (1 - above) * below, 1 - below


class Where(Pointwise):
    """`x` where the condition holds, and `y` elsewhere."""

    name = "where"
    takes = (Input("condition", "Booleans that broadcast with x and y.", Role.INDEX), *Binary.takes)
    rules: ClassVar = {"condition": "condition holds booleans", **BROADCAST_RULES}
    selects = True
    function = staticmethod(np.where)

    def arguments(self, condition: Tensor, x: TensorT, y: Tensor) -> Arguments:
        return (condition, x, y), {}

    def check(self, *infos: TensorInfo | None) -> Attrs:
        condition = infos[0]
        self.require(
            bool(condition and condition.dtype == "bool"), "condition", condition=condition
        )
        return super().check(*infos)

    def slopes(self, result: Array, condition: Array, x: Array, y: Array) -> tuple[Array, Array]:
        return 1.0 * condition, 1.0 * ~condition


_TIES = "NaN propagates. Equal operands share the gradient, or one takes it."
DECLARED = (
    Extremum.named("maximum", f"The larger of `x` and `y`. {_TIES}", pick=np.maximum),
    Extremum.named("minimum", f"The smaller of `x` and `y`. {_TIES}", pick=np.minimum),
    Clip(),
    Where(),
)
