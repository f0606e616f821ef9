"""The operators that work element by element."""

from functools import partial

from opspec.graph.spelling import NotSpelled, arithmetic, cast, chosen, operand, scaled
from opspec.graph.symbols import Symbol, apply
from opspec.spec.dtypes import FLOATS
from opspec_torch.recorder.aten.call import Aten, Rule, promoted

_FUNCTIONS = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"),
    *("neg", "abs", "sign", "bitwise_not", "sigmoid", "tanh", "silu", "hardsigmoid"),
)
_ON_BOOLEANS = {"add": "bitwise_or", "mul": "bitwise_and"}
_ON_BOOLEANS |= {"maximum": "bitwise_or", "minimum": "bitwise_and"}


def _function(name: str, a: Aten) -> Symbol:
    return apply(name, cast(a.x, a.y.dtype))


def _to_whole(name: str, a: Aten) -> Symbol:
    if a.get("decimals"):
        raise NotSpelled
    return apply(name, a.x) if a.x.dtype in FLOATS else a.x


def _binary(name: str, a: Aten) -> Symbol:
    other = a.get("other", a.get("exponent"))
    dtype = promoted(a.x, other)
    if name in ("div", "atan2") and dtype not in FLOATS:
        dtype = a.y.dtype
    if dtype == "bool":
        return arithmetic(_ON_BOOLEANS.get(name, name), dtype, a.x, other)
    if name == "rsub":
        return arithmetic("sub", dtype, other, scaled(a.x, a.alpha, dtype))
    return arithmetic(name, dtype, a.x, scaled(other, a.get("alpha", 1), dtype))


def _div(a: Aten) -> Symbol:
    mode = a.get("rounding_mode")
    return _binary(f"{mode}_div" if mode else "div", a)


def _compared(name: str, mirrored: bool, a: Aten) -> Symbol:
    operands = (a.other, a.x) if mirrored else (a.x, a.other)
    return arithmetic(name, promoted(*operands), *operands)


def _logical(name: str, a: Aten) -> Symbol:
    return apply(name, *(cast(x, "bool") for x in (a.x, a.get("other")) if x is not None))


def _clip(a: Aten) -> Symbol:
    ends = a.get("min", a.get("min_val")), a.get("max", a.get("max_val"))
    ends = tuple(None if end is None else operand(end, a.y.dtype) for end in ends)
    return apply("clip", cast(a.x, a.y.dtype), *ends)


def _elu(a: Aten) -> Symbol:
    if a.input_scale == 1:
        y = apply("elu", a.x, alpha=a.alpha)
    else:
        below = apply("mul", apply("expm1", apply("mul", a.x, a.input_scale)), a.alpha)
        y = apply("where", apply("less", 0.0, a.x), a.x, below)
    return y if a.scale == 1 else apply("mul", y, a.scale)


def _relu(a: Aten) -> Symbol:
    return apply("relu", a.x) if a.x.dtype in FLOATS else apply("maximum", a.x, 0)


RULES: dict[str, Rule] = {
    **{name: partial(_function, name) for name in _FUNCTIONS},
    **{name: partial(_to_whole, name) for name in ("floor", "ceil", "round", "trunc")},
    **{
        name: partial(_binary, name)
        for name in ("add", "sub", "rsub", "mul", "pow", "atan2", "fmod", "maximum", "minimum")
    },
    **{f"bitwise_{name}": partial(_binary, f"bitwise_{name}") for name in ("and", "or", "xor")},
    **{f"logical_{n}": partial(_logical, f"bitwise_{n}") for n in ("and", "or", "xor", "not")},
    **{f"bitwise_{way}_shift": partial(_binary, f"shift_{way}") for way in ("left", "right")},
    **dict.fromkeys(("lshift", "ilshift"), partial(_binary, "shift_left")),
    **dict.fromkeys(("rshift", "irshift"), partial(_binary, "shift_right")),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max", "hardtanh"), _clip),
    "div": _div,
    "floor_divide": partial(_binary, "floor_div"),
    "remainder": partial(_binary, "mod"),
    "reciprocal": lambda a: arithmetic("div", a.y.dtype, 1.0, a.x),
    "sgn": partial(_function, "sign"),
    "eq": partial(_compared, "equal", False),
    "ne": partial(_compared, "not_equal", False),
    "lt": partial(_compared, "less", False),
    "le": partial(_compared, "less_equal", False),
    "gt": partial(_compared, "less", True),
    "ge": partial(_compared, "less_equal", True),
    "isnan": lambda a: apply("not_equal", a.x, a.x),
    "where": lambda a: chosen(a.condition, a.self, a.other, a.y.dtype),
    "masked_fill": lambda a: chosen(a.mask, a.value, a.x, a.y.dtype),
    "relu": _relu,
    "hardswish": partial(_function, "hswish"),
    "leaky_relu": lambda a: apply("leaky_relu", a.x, slope=a.negative_slope),
    "elu": _elu,
    "gelu": lambda a: apply("gelu", a.x, approximate=a.approximate),
}
