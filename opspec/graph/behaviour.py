"""How each op treats the errors of its inputs. One that is not listed is taken to be smooth.

Listing an op as linear, a product or pointwise only sharpens bounds. Listing its kinks, steps and
poles keeps them sound, as noise alone would miss an error that rarely crosses one.
"""

import math
from typing import Any

import numpy as np

from opspec.graph.replay import Operands, op_of
from opspec.graph.symbols import Symbol
from opspec.spec.dtypes import FLOATS, FORMATS


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_MOVES = _names(
    "reshape view transpose slice broadcast join concat take gather embedding detach pad where neg"
)
_WRITES = _names("put scatter")
ADDITIONS = _names("add broadcast_add sub")
_SUMS = _names("sum mean cumsum avg_pool2d global_avg_pool2d resize")
# Linear in each of the first two inputs, with no negative coefficient. A third is a bias.
PRODUCTS = _names("mul matmul linear conv2d conv_transpose2d")
MATRIX_PRODUCTS = _names("matmul linear")
EXTREMES = _names("max min max_pool2d")
POSITIONS = _names("argmax argmin top_indices")

# The gradient at an exact tie is the framework's choice.
TIED = _names("maximum minimum clip abs")
# Their results are some of their inputs' elements, which rounding may choose otherwise.
SELECTIONS = EXTREMES | _names("maximum minimum clip")
COMPARISONS = _names("less less_equal equal not_equal")
# Pointwise, with a slope that jumps.
KINKED = TIED | _names("relu leaky_relu elu hswish hardsigmoid")
TO_WHOLE = _names("floor ceil round trunc")
# Pointwise, with a value that jumps.
_STEPPED = TO_WHOLE | COMPARISONS | _names("sign floor_div trunc_div mod fmod")
# Pointwise, and turning only within so far of 0. Elsewhere value and slope are monotone.
TURNING = dict.fromkeys(_names("sigmoid tanh gelu silu erf erfc atan asinh"), 4.0)
TURNING |= dict.fromkeys(_names("hswish hardsigmoid"), 3.0)
TURNING |= dict.fromkeys(_names("sin cos tan"), np.inf)
_CURVED = _names(
    "div pow exp exp2 expm1 log log2 log10 log1p sqrt rsqrt asin acos sinh cosh acosh atanh"
)
_POINTWISE = KINKED | _STEPPED | _CURVED | TURNING.keys()
# Their results are some of their inputs' elements, or the negatives.
_VERBATIM = _MOVES | EXTREMES | TIED | _names("relu sign")
# In a half type, the bound of these adds up the worst cases of so many roundings that errors of
# this part of it still spread more than those of a kernel which rounds every step.
MANY_STEPS = dict.fromkeys(_names("softmax log_softmax cross_entropy layer_norm rms_norm"), 1 / 4)
MANY_STEPS |= {"attention": 1 / 8}
# Nothing cancels in these or their slopes, so their bounds are some roundings of the result.
COUNTED = _names("mul div pow sqrt rsqrt mean")
# A sum of K products may be off by `4 sqrt(K) v sum|terms|`. Partial sums that grow evenly give
# its error a deviation of 1/12 of that, as noise within `sqrt(3) / 12` of the bound has.
_LONG_SUM = math.sqrt(3) / 12


def name_of(node: Symbol) -> str:
    return op_of(node).name


def share_of_sums(node: Symbol, side: int | None) -> float:
    """Of a matrix product's bound that its noise takes: in its result, or in one gradient."""
    if side == 2:  # a bias
        return 1.0
    x, weight = list(filter(None, node.inputs))[:2]
    products = math.prod(node.shape) * x.shape[-1]
    sums = math.prod((node if side is None else (x, weight)[side]).shape)
    return min(max(_LONG_SUM, math.sqrt(sums / max(products, 1))), 1.0)


def is_float_cast(node: Symbol) -> bool:
    return name_of(node) == "cast" and all(x and x.dtype in FLOATS for x in (node, *node.inputs))


def is_linear(node: Symbol) -> bool:
    """In all its floating inputs together, and each input's coefficients have one sign."""
    if (name := name_of(node)) in _WRITES:
        return node.attrs["reduce"] in (None, "add")
    return name in _MOVES or name in ADDITIONS or name in _SUMS or is_float_cast(node)


def is_pointwise(node: Symbol) -> bool:
    return name_of(node) in _POINTWISE or name_of(node) == "cast"


def is_stepped(node: Symbol) -> bool:
    if name_of(node) == "cast":
        return node.dtype not in FLOATS
    return name_of(node) in _STEPPED and not is_nan_test(node)


def is_nan_test(node: Symbol) -> bool:
    """`x != x` is false however `x` was rounded."""
    return name_of(node) in ("equal", "not_equal") and node.inputs[0] is node.inputs[1]


def rounds(node: Symbol) -> bool:
    """Whether the call may round its result."""
    if is_float_cast(node):
        return not holds(node.dtype, next(filter(None, node.inputs)).dtype)
    if (name := name_of(node)) in _WRITES:
        return node.attrs["reduce"] in ("add", "mul")
    return node.dtype in FLOATS and name not in _VERBATIM


def holds(wide: str, narrow: str) -> bool:
    """Whether every value of one floating type is a value of the other."""
    return FORMATS[wide].u <= FORMATS[narrow].u and FORMATS[wide].max >= FORMATS[narrow].max


def pole_of(node: Symbol, operands: Operands) -> tuple[int, Any] | None:
    """The input in which the call has a pole or its domain ends, and each element's distance."""
    name, x = name_of(node), operands[0]
    if name in ("div", "floor_div", "trunc_div", "mod", "fmod"):
        return 1, np.abs(operands[1])
    if name == "pow" and not np.all((operands[1] >= 0) & (operands[1] % 1 == 0)):
        return 0, np.abs(x)
    if name in ("log", "log2", "log10", "sqrt", "rsqrt"):
        return 0, np.abs(x)
    if name in ("log1p", "asin", "acos", "acosh", "atanh"):
        return 0, np.abs(x + 1 if name == "log1p" else np.abs(x) - 1)
    return (0, np.abs(np.cos(x))) if name == "tan" else None


def jumps(node: Symbol) -> bool:
    """Whether the call's value or gradient may jump as its inputs move."""
    name = name_of(node)
    return name in KINKED or name in EXTREMES or name in POSITIONS or is_stepped(node)


def is_followed(node: Symbol) -> bool:
    """Whether the worst case of its inputs' errors is known."""
    return is_linear(node) or is_pointwise(node) or name_of(node) in PRODUCTS
