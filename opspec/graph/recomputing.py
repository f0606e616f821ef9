"""What a fused kernel may lose by working a value out again, or in another way."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opspec.graph import behaviour
from opspec.graph.behaviour import name_of
from opspec.graph.symbols import Symbol
from opspec.spec.dtypes import FORMATS, Array, summing_dtype
from opspec.spec.rounding import Precision, finite, magnitude

# The score, its scale, the row's log-sum-exp and the difference.
_SCORE_ROUNDINGS = 4
_SATURATING = frozenset(("sigmoid", "tanh", "erf", "erfc", "silu", "log1p"))
_TAIL_ROUNDINGS = 64
# The limit is about 1, so a tensor of large elements, such as a mask, earns no more than this.
_LARGEST_SCALE = 4.0
_SAMPLE = 1 << 12
# Of `h = a * h + b`, after which a graph counts as a recurrence.
_RECURRENT_STEPS = 3
_SCAN_ROUNDINGS = 4


def of_probabilities(p: Precision, y: Array, x: Array, axis: int) -> Any:
    """Blockwise attention keeps each row's log-sum-exp, and gets `exp(score - that)` afresh."""
    peak = magnitude(x.max(axis, keepdims=True, initial=-np.inf))
    return _SCORE_ROUNDINGS * p.sum_u * peak * finite(y)


def of_score_gradients(p: Precision, grad: Array, y: Array, x: Array, axis: int) -> Any:
    """Those probabilities need not add up to 1, nor fit the forward pass's result."""
    size, off = magnitude(grad), of_probabilities(p, y, x, axis)
    return off * (size + (size * finite(y)).sum(axis, keepdims=True))


def of_tails(calls: Sequence[Symbol], value: Array, dtype: str) -> float:
    """A saturating function's tail may come as a difference from its limit, as in `1 + tanh(x)`.

    It then errs by some roundings of the tensor's ordinary elements, however small it is itself.
    """
    if dtype not in FORMATS or not value.size or _SATURATING.isdisjoint(map(name_of, calls)):
        return 0.0
    return _TAIL_ROUNDINGS * FORMATS[summing_dtype(dtype)].u * min(ordinary(value), _LARGEST_SCALE)


def is_recurrence(calls: Sequence[Symbol]) -> bool:
    """Whether a sum is multiplied and added to, time after time."""
    sums: dict[Symbol | None, int] = {}
    products: dict[Symbol | None, int] = {}
    for node in calls:
        if name_of(node) in behaviour.ADDITIONS:
            sums[node] = 1 + max(products.get(x, 0) for x in node.inputs)
        elif name_of(node) == "mul":
            products[node] = max(sums.get(x, 0) for x in node.inputs)
        elif behaviour.is_linear(node):
            for steps in (sums, products):
                steps[node] = max(steps.get(x, 0) for x in node.inputs)
    return max(sums.values(), default=0) > _RECURRENT_STEPS


def of_scans(gradient: Array, dtype: str) -> float:
    """A recurrence's gradient is a product of two sums, which a parallel scan multiplies out.

    Where both sums cancel, it then errs by some roundings of the tensor's ordinary elements.
    """
    own, single = FORMATS[dtype].u, FORMATS[summing_dtype(dtype)].u
    return max(_SCAN_ROUNDINGS * own, _TAIL_ROUNDINGS * single) * ordinary(gradient)


def ordinary(value: Array) -> float:
    """The ninth decile of the magnitudes."""
    sample = magnitude(value.flat[:: value.size // _SAMPLE | 1])
    return float(np.quantile(sample, 0.9)) if sample.size else 0.0


def of_exponential(p: Precision, grad: Array, consumers: Sequence[Symbol]) -> Any:
    """In a sigmoid's slope, the `exp(x)` of `1 + exp(x)` comes back as a difference from 1."""
    sums = (node for node in consumers if name_of(node) in behaviour.ADDITIONS)
    if not any(x and _is_uniform(x) for node in sums for x in node.inputs):
        return 0.0
    return 2 * p.u * magnitude(grad)


def _is_uniform(x: Symbol) -> bool:
    while x.op and x.op.moves_data and x.inputs[0]:
        x = x.inputs[0]
    return not x.ndim
