"""Operators that work element by element, reduce, or sort."""

import functools
import math
from functools import partial
from typing import Any

from opspec.graph.spelling import NotSpelled, arithmetic, cast, chosen, padded, sliced, viewed
from opspec.graph.symbols import Symbol, apply
from opspec.lowering.activations import elu, softplus
from opspec.spec.dtypes import FLOATS
from opspec_onnxruntime.recorder.nodes.call import Call, Rule

_SAME_NAME = "Exp Log Sqrt Erf Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Neg Abs Sign"
_SAME_NAME += " Floor Ceil Round Reciprocal IsNaN Sigmoid Tanh Relu HardSwish Mish"
_COMPARISONS = {
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
}
_FOLDS = {
    "Add": "add",
    "Sum": "add",
    "Sub": "sub",
    "Mul": "mul",
    "Max": "maximum",
    "Min": "minimum",
    **{f"{p}{x}": f"bitwise_{x.lower()}" for x in ("And", "Or", "Xor") for p in ("", "Bitwise")},
}


def _folded(name: str, a: Call) -> Any:
    return functools.reduce(partial(arithmetic, name, a.y.dtype), a.inputs)


def _pow(a: Call) -> Symbol:
    x, exponent = a.inputs
    if x.dtype not in FLOATS and exponent.dtype in FLOATS:
        raise NotSpelled
    if exponent.array is not None and math.prod(exponent.shape) == 1:
        return viewed(arithmetic("pow", x.dtype, x, exponent.array.item()), a.y.shape)
    return arithmetic(
        "pow",
        x.dtype if exponent.dtype == x.dtype or x.dtype not in FLOATS else "float64",
        x,
        exponent,
    )


def _is_infinite(a: Call) -> Symbol:
    signs = [
        sign for sign, name in ((1, "positive"), (-1, "negative")) if a.attr(f"detect_{name}", 1)
    ]
    tests = [apply("equal", a.x, sign * math.inf) for sign in signs or [0]]  # NaN equals nothing
    return functools.reduce(partial(apply, "bitwise_or"), tests)


def _cast(a: Call) -> Symbol:
    a.ignore("to", "saturate", "round_mode")
    return cast(a.x, a.y.dtype)


def _clip(a: Call) -> Any:
    low, high = a.input(1) or a.attr("min"), a.input(2) or a.attr("max")
    return a.x if low is None and high is None else a.shared("clamp", min=low, max=high)


def _along(name: str, a: Call) -> Symbol:
    """Before opset 13, the axis and all after it count as one."""
    axis = a.attr("axis", -1 if a.opset >= 13 else 1) % a.x.ndim
    x = a.x if a.opset >= 13 else viewed(a.x, (*a.x.shape[:axis], math.prod(a.x.shape[axis:])))
    return viewed(apply(name, x, axis=axis), a.y.shape)


def _reduced(name: str, before: Any, after: Any, a: Call) -> Any:
    axes, skips = a.values(1, "axes"), a.attr("noop_with_empty_axes")
    axes = [axes] if isinstance(axes, int) else axes
    x = before(a.x) if before else a.x
    y = apply(name, x, axes=axes or (() if skips else None), keepdims=bool(a.attr("keepdims", 1)))
    return apply(after, y) if after else y


def _square(x: Symbol) -> Symbol:
    return apply("pow", x, 2)


def _log_sum_exp(a: Call) -> Any:
    a.require(noop_with_empty_axes=0)
    return a.shared("logsumexp", dim=a.values(1, "axes"), keepdim=a.attr("keepdims"))


def _position(name: str, a: Call) -> Symbol:
    axis, keeps = a.attr("axis", 0), bool(a.attr("keepdims", 1))
    if not a.attr("select_last_index"):
        return apply(name, a.x, axis=axis, keepdims=keeps)
    from_end = apply(name, sliced(a.x, {axis: slice(None, None, -1)}), axis=axis, keepdims=keeps)
    return apply("sub", a.x.shape[axis] - 1, from_end)


def _cumulative(name: str, neutral: int, a: Call) -> Symbol:
    axis = (a.values(1)[0] if a.inputs[1].ndim else a.values(1)) % a.x.ndim
    turned = {axis: slice(None, None, -1)} if a.attr("reverse") else {}
    x = sliced(a.x, turned)
    if a.attr("exclusive"):
        x = padded(x, [(1, -1) if other == axis else (0, 0) for other in range(x.ndim)], neutral)
    return sliced(apply(name, x, axis=axis), turned)


def _top_k(a: Call) -> Any:
    a.require(sorted=1)
    a.ignore("k")
    axis = a.attr("axis", -1)
    return a.shared("topk", dim=axis, k=a.y.shape[axis], largest=bool(a.attr("largest", 1)))


def _dropout(a: Call) -> Any:
    a.ignore("seed", "ratio")
    if a.values(2) and a.values(1, default=0.5):
        raise NotSpelled
    return a.x


RULES: dict[str, Rule] = {
    **{name: partial(Call.shared, rule=name.lower()) for name in _SAME_NAME.split()},
    **{name: partial(_folded, ours) for name, ours in _FOLDS.items()},
    **{
        name: partial(lambda ours, a: a.shared(ours, other=a.inputs[1]), ours)
        for name, ours in _COMPARISONS.items()
    },
    **dict.fromkeys(("Not", "BitwiseNot"), lambda a: apply("bitwise_not", a.x)),
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    "Div": lambda a: _folded("div" if a.y.dtype in FLOATS else "trunc_div", a),
    "Mod": lambda a: _folded("fmod" if a.attr("fmod") else "mod", a),
    "Mean": lambda a: apply("div", _folded("add", a), float(len(a.inputs))),
    "BitShift": lambda a: _folded(f"shift_{a.attr('direction').lower()}", a),
    "Pow": _pow,
    "IsInf": _is_infinite,
    "Clip": _clip,
    "Where": lambda a: chosen(a.x, a.inputs[1], a.inputs[2], a.y.dtype),
    "Dropout": _dropout,
    "LeakyRelu": lambda a: apply("leaky_relu", a.x, slope=a.attr("alpha", 0.01)),
    "PRelu": lambda a: apply("where", apply("less", 0, a.x), a.x, apply("mul", *a.inputs)),
    "Elu": lambda a: elu(a.x, a.attr("alpha", 1.0)),
    "Selu": lambda a: elu(
        a.x, a.attr("alpha", 1.6732632423543772), a.attr("gamma", 1.0507009873554805)
    ),
    "Gelu": lambda a: apply("gelu", a.x, approximate=a.attr("approximate", "none")),
    "Softplus": lambda a: softplus(a.x, 1, 40),
    "Softsign": lambda a: apply("div", a.x, apply("broadcast_add", apply("abs", a.x), 1.0)),
    "HardSigmoid": lambda a: apply(
        "hardsigmoid", a.x, slope=a.attr("alpha", 0.2), offset=a.attr("beta", 0.5)
    ),
    "Softmax": partial(_along, "softmax"),
    "LogSoftmax": partial(_along, "log_softmax"),
    **{
        f"Reduce{x}": partial(_reduced, x.lower(), None, None)
        for x in ("Sum", "Mean", "Prod", "Max", "Min")
    },
    "ReduceL1": partial(_reduced, "sum", partial(apply, "abs"), None),
    "ReduceL2": partial(_reduced, "sum", _square, "sqrt"),
    "ReduceSumSquare": partial(_reduced, "sum", _square, None),
    "ReduceLogSum": partial(_reduced, "sum", None, "log"),
    "ReduceLogSumExp": _log_sum_exp,
    "ArgMax": partial(_position, "argmax"),
    "ArgMin": partial(_position, "argmin"),
    "CumSum": partial(_cumulative, "cumsum", 0),
    "CumProd": partial(_cumulative, "cumprod", 1),
    "TopK": _top_k,
}
