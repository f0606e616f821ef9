"""The kernels that work element by element, and those that reduce."""

from functools import partial, reduce

from opspec.graph.spelling import NotSpelled, arithmetic, cast, scaled, tensor, viewed
from opspec.graph.symbols import Symbol, apply
from opspec.lowering import RULES, pointwise
from opspec.lowering.given import Given, by_rule
from opspec_paddle.recorder.kernels.kernel import Kernel

# The rule's name for each function of two operands, and for each operator.
_BINARY = {
    **{name: name for name in ("add", "maximum", "minimum", "atan2", "remainder", "floor_divide")},
    **{
        f"{kind}_{n}": f"{kind}_{n}"
        for kind in ("logical", "bitwise")
        for n in ("and", "or", "xor")
    },
    **{name: name for name in ("fmax", "fmin", "copysign")},
    **{f"bitwise_{way}_shift": f"bitwise_{way}_shift" for way in ("left", "right")},
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "pow": "pow",
    "elementwise_pow": "pow",
    "equal": "eq",
    "not_equal": "ne",
    "less_than": "lt",
    "less_equal": "le",
    "greater_than": "gt",
    "greater_equal": "ge",
}
_OPERATORS = {name: name for name in ("add", "sub", "mul", "div", "pow")}
_OPERATORS |= {"truediv": "div", "floordiv": "floor_divide", "mod": "remainder"}
_UNARY: tuple[str, ...] = (
    *pointwise.FUNCTIONS,
    "floor",
    "ceil",
    "trunc",
    "reciprocal",
    "logical_not",
)
_UNARY += ("isnan", "isinf", "isfinite")


def _binary(rule: str, a: Given) -> list[Symbol]:
    """Mixed precision casts the operands, and shows it only in the result."""
    return by_rule(RULES[rule], a.changed(working_dtype=a.y.dtype))


def _mirrored(rule: str, a: Given) -> list[Symbol]:
    return _binary(rule, a.changed(x=a.other, other=a.x))


def _scale(a: Given) -> Symbol:
    dtype, x = a.y.dtype, cast(a.x, a.y.dtype)
    if a.bias and not a.bias_after_scale:
        x = arithmetic("add", dtype, x, a.bias)
    y = tensor(scaled(x, a.scale, dtype), dtype)
    return arithmetic("add", dtype, y, a.bias) if a.bias and a.bias_after_scale else y


def _all_of(rule: str, a: Given) -> list[Symbol]:
    """Here no axes mean all of them, and some kernels have a flag that says so."""
    whole = a.get("whole") or a.dim in (None, [], ())
    return by_rule(RULES[rule], a.changed(dim=None if whole else a.dim))


def _spread(rule: str, a: Given) -> list[Symbol]:
    correction = a.correction if a.correction != 1 else int(a.unbiased)
    return _all_of(rule, a.changed(correction=correction))


def _cumulative(rule: str, a: Given) -> Symbol:
    if a.exclusive or a.reverse:
        raise NotSpelled
    x = viewed(a.x, (-1,)) if a.get("flatten") else a.x
    return apply(rule, cast(x, a.y.dtype), axis=0 if a.get("flatten") else a.dim)


def _position(rule: str, a: Given) -> list[Symbol]:
    return by_rule(RULES[rule], a.changed(keepdim=bool(a.keepdim)))


def _logit(a: Given) -> Symbol:
    p = apply("clip", a.x, a.eps, 1 - a.eps) if a.eps else a.x
    return apply("log", apply("div", p, apply("sub", 1.0, p)))


def _normalised(a: Given) -> list[Symbol]:
    squares = apply("sum", apply("mul", a.x, a.x), axes=[a.dim], keepdims=True)
    length = apply("sqrt", apply("broadcast_add", squares, a.eps))
    return [apply("div", a.x, length), apply("detach", length)]


def _distance(a: Given) -> list[Symbol]:
    return by_rule(RULES["vector_norm"], a.changed(x=apply("sub", a.x, a.other)))


def _lerp(a: Given) -> Symbol:
    step = arithmetic("mul", a.y.dtype, a.weight, arithmetic("sub", a.y.dtype, a.other, a.x))
    return arithmetic("add", a.y.dtype, a.x, step)


KERNELS = {
    **{name: Kernel("x", name) for name in _UNARY},
    **{name: Kernel("x other", partial(_binary, rule)) for name, rule in _BINARY.items()},
    **{f"__{n}__": Kernel("x other", partial(_binary, rule)) for n, rule in _OPERATORS.items()},
    **{f"__r{n}__": Kernel("x other", partial(_mirrored, rule)) for n, rule in _OPERATORS.items()},
    **{f"__{name}__": Kernel("x other", name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "round": Kernel("x decimals", "round"),
    "scale": Kernel("x scale bias bias_after_scale", _scale),
    "square": Kernel("x", lambda a: apply("mul", a.x, a.x)),
    "clip": Kernel("x min max", "clamp"),
    "where": Kernel("condition self other", "where"),
    "masked_fill": Kernel("x mask value", "masked_fill"),
    "lerp": Kernel("x other weight", _lerp),
    "logit": Kernel("x eps", _logit),
    "add_n": Kernel("x", lambda a: reduce(partial(arithmetic, "add", a.y.dtype), a.x)),
    "norm": Kernel("x dim eps", _normalised),
    "dist": Kernel("x other ord", _distance),
    "searchsorted": Kernel("x self out_int32 right", "searchsorted"),
    "sum": Kernel("x dim! dtype keepdim", partial(_all_of, "sum")),
    **{
        n: Kernel("x dim! keepdim whole", partial(_all_of, n))
        for n in ("mean", "prod", "logsumexp")
    },
    **{n: Kernel("x dim! keepdim", partial(_all_of, n)) for n in ("amax", "amin", "any", "all")},
    **{n: Kernel("x dim! keepdim", partial(_all_of, f"a{n}")) for n in ("max", "min")},
    **{n: Kernel("x dim keepdim unbiased correction", partial(_spread, n)) for n in ("var", "std")},
    **{n: Kernel("x dim! keepdim", partial(_position, n)) for n in ("argmax", "argmin")},
    **{f"{n}_with_index": Kernel("x dim! keepdim", n) for n in ("max", "min")},
    "mean_all": Kernel("x", "mean"),
    "squared_l2_norm": Kernel(
        "x", lambda a: viewed(apply("sum", apply("pow", a.x, 2.0)), a.y.shape)
    ),
    "p_norm": Kernel("x ord dim epsilon keepdim whole", partial(_all_of, "vector_norm")),
    "frobenius_norm": Kernel("x dim keepdim whole", partial(_all_of, "vector_norm")),
    "cumsum": Kernel("x dim! flatten exclusive reverse", partial(_cumulative, "cumsum")),
    "cumprod": Kernel("x dim exclusive reverse", partial(_cumulative, "cumprod")),
    "topk": Kernel("x k! dim largest", "topk"),
    "argsort": Kernel("x dim descending", "sort"),
}
