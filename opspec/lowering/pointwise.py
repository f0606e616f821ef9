"""The functions that work element by element."""

import math
from functools import partial

from opspec.graph.spelling import NotSpelled, arithmetic, cast, chosen, operand, scaled, tensor
from opspec.graph.symbols import Symbol, apply
from opspec.lowering.given import Given, Rule, promoted
from opspec.spec.dtypes import FLOATS

FUNCTIONS = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"),
    *("neg", "abs", "sign", "bitwise_not"),
)
_ON_BOOLEANS = {"add": "bitwise_or", "mul": "bitwise_and"}
_ON_BOOLEANS |= {"maximum": "bitwise_or", "minimum": "bitwise_and"}


def _function(name: str, a: Given) -> Symbol:
    return apply(name, cast(a.x, a.y.dtype))


def _to_whole(name: str, a: Given) -> Symbol:
    if a.get("decimals"):
        raise NotSpelled
    return apply(name, a.x) if a.x.dtype in FLOATS else a.x


def _binary(name: str, a: Given) -> Symbol:
    other = a.get("other", a.get("exponent"))
    default = a.y.dtype if a.y.dtype in FLOATS else "float32"
    dtype = a.get("working_dtype", promoted(a.x, other, default=default))
    if name in ("div", "atan2") and dtype not in FLOATS:
        dtype = a.y.dtype
    if dtype == "bool":
        return arithmetic(_ON_BOOLEANS.get(name, name), dtype, a.x, other)
    if name == "rsub":
        return arithmetic("sub", dtype, other, scaled(a.x, a.alpha, dtype))
    return arithmetic(name, dtype, a.x, scaled(other, a.get("alpha", 1), dtype))


def _div(a: Given) -> Symbol:
    mode = a.get("rounding_mode")
    return _binary(f"{mode}_div" if mode else "div", a)


def _compared(name: str, mirrored: bool, a: Given) -> Symbol:
    operands = (a.other, a.x) if mirrored else (a.x, a.other)
    return arithmetic(name, promoted(*operands), *operands)


def _logical(name: str, a: Given) -> Symbol:
    return apply(name, *(cast(x, "bool") for x in (a.x, a.get("other")) if x is not None))


def _clip(a: Given) -> Symbol:
    ends = a.get("min", a.get("min_val")), a.get("max", a.get("max_val"))
    limits = [None if end is None else operand(end, a.y.dtype) for end in ends]
    return apply("clip", cast(a.x, a.y.dtype), *limits)


def _ignoring_nan(mirrored: bool, a: Given) -> Symbol:
    """The larger operand, or `mirrored` the smaller. The first wins a tie."""
    x, other = cast(a.x, a.y.dtype), cast(a.other, a.y.dtype)
    wins = apply("less_equal", *((x, other) if mirrored else (other, x)))
    return apply("where", apply("bitwise_or", wins, apply("not_equal", other, other)), x, other)


def _copysign(a: Given) -> Symbol:
    """The sign of a zero shows in its reciprocal."""
    size, other = apply("abs", cast(a.x, a.y.dtype)), tensor(a.other, "float64")
    below = (apply("less", x, 0.0) for x in (other, apply("div", 1.0, other)))
    return apply("where", apply("bitwise_or", *below), apply("neg", size), size)


RULES: dict[str, Rule] = {
    **{name: partial(_function, name) for name in FUNCTIONS},
    **{name: partial(_to_whole, name) for name in ("floor", "ceil", "round", "trunc")},
    **{
        name: partial(_binary, name)
        for name in ("add", "sub", "rsub", "mul", "pow", "atan2", "fmod", "maximum", "minimum")
    },
    **{f"bitwise_{name}": partial(_binary, f"bitwise_{name}") for name in ("and", "or", "xor")},
    **{f"logical_{n}": partial(_logical, f"bitwise_{n}") for n in ("and", "or", "xor", "not")},
    **{f"bitwise_{way}_shift": partial(_binary, f"shift_{way}") for way in ("left", "right")},
    "clamp": _clip,
    "copysign": _copysign,
    "fmax": partial(_ignoring_nan, False),
    "fmin": partial(_ignoring_nan, True),
    "div": _div,
    "floor_divide": partial(_binary, "floor_div"),
    "remainder": partial(_binary, "mod"),
    "reciprocal": lambda a: arithmetic("div", a.y.dtype, 1.0, a.x),
    "eq": partial(_compared, "equal", False),
    "ne": partial(_compared, "not_equal", False),
    "lt": partial(_compared, "less", False),
    "le": partial(_compared, "less_equal", False),
    "gt": partial(_compared, "less", True),
    "ge": partial(_compared, "less_equal", True),
    "isnan": lambda a: apply("not_equal", a.x, a.x),
    "isinf": lambda a: apply("equal", apply("abs", cast(a.x, "float64")), math.inf),
    "isfinite": lambda a: apply("less", apply("abs", cast(a.x, "float64")), math.inf),
    "where": lambda a: chosen(a.condition, a.self, a.other, a.y.dtype),
    "masked_fill": lambda a: chosen(a.mask, a.value, a.x, a.y.dtype),
}
