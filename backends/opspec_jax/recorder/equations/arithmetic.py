"""Primitives that work element by element, reduce, or sort."""

import functools
from functools import partial
from typing import Any

import numpy as np

from opspec.graph.products import contracted
from opspec.graph.spelling import NotSpelled, Operand, arithmetic, cast, chosen, operand, sliced
from opspec.graph.symbols import Symbol, apply, constant
from opspec.lowering import RULES as SHARED
from opspec.lowering.given import Given, Rule
from opspec.lowering.pointwise import FUNCTIONS
from opspec.spec.dtypes import FLOATS

_SAME_NAME = (*set(FUNCTIONS) - {"bitwise_not"}, "floor", "ceil", "tanh")
_BINARY = {
    **{name: name for name in ("add", "sub", "mul", "pow", "atan2")},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    "add_any": "add",
    "max": "maximum",
    "min": "minimum",
    "rem": "fmod",
    "shift_left": "shift_left",
}
_REDUCTIONS = {name: name for name in ("sum", "prod", "max", "min")} | {"and": "all", "or": "any"}
_FORMATS = {(8, 23): "float32", (8, 7): "bfloat16", (11, 52): "float64"}


def number(x: Symbol) -> Operand:
    """The Python number that a literal was converted from, or else the tensor."""
    inner = x
    while inner.op and inner.op.name == "cast" and inner.dtype in FLOATS and inner.inputs[0]:
        inner = inner.inputs[0]
    is_number = inner.array is not None and inner.info == ((), "float64") and x.dtype in FLOATS
    return float(inner.array) if is_number and inner.array is not None else x


def _binary(name: str, a: Given) -> Symbol:
    return arithmetic(name, a.y.dtype, *map(number, a.xs))


def _compared(name: str, mirrored: bool, a: Given) -> Symbol:
    return arithmetic(name, a.x.dtype, *map(number, a.xs[::-1] if mirrored else a.xs))


def _shift_right(keeps_sign: bool, a: Given) -> Symbol:
    if keeps_sign == a.x.dtype.startswith("u"):
        other = a.x.dtype.removeprefix("u") if keeps_sign else f"u{a.x.dtype}"
        return arithmetic("shift_right", other, *a.xs)
    return apply("shift_right", *a.xs)


def _round(a: Given) -> Symbol:
    nearest = apply("round", a.x)
    if a.rounding_method.name == "TO_NEAREST_EVEN":
        return nearest
    whole = apply("trunc", a.x)
    is_half = apply("equal", apply("abs", apply("sub", a.x, whole)), 0.5)
    return apply("where", is_half, apply("add", whole, apply("sign", a.x)), nearest)


def _select(a: Given) -> Any:
    which, first, *others = a.xs
    if which.dtype == "bool" and others:
        return chosen(which, number(others[0]), number(first), a.y.dtype)
    for index, case in enumerate(others, 1):
        first = chosen(apply("less_equal", index, which), number(case), first, a.y.dtype)
    return first


def _clamp(a: Given) -> Symbol:
    low, x, high = a.xs
    return apply("clip", x, *(operand(number(end), x.dtype) for end in (low, high)))


def _reduce_precision(a: Given) -> Symbol:
    if (a.exponent_bits, a.mantissa_bits) not in _FORMATS:
        raise NotSpelled
    return cast(cast(a.x, _FORMATS[a.exponent_bits, a.mantissa_bits]), a.y.dtype)


def _cumulative(name: str, a: Given) -> Symbol:
    turned = {a.axis: slice(None, None, -1)} if a.reverse else {}
    return sliced(apply(name, sliced(a.x, turned), axis=a.axis), turned)


def _running_extreme(name: str, a: Given) -> Any:
    """By doubling: each round takes in as many earlier elements as all rounds before it."""
    y, size = a.x, a.x.shape[a.axis]
    for reach in (2**power for power in range(max(size - 1, 0).bit_length())):
        earlier = np.clip(np.arange(size) + (reach if a.reverse else -reach), 0, size - 1)
        y = apply(name, y, apply("take", y, constant(earlier), axis=a.axis))
    return y


def _sort(a: Given) -> list[Symbol]:
    """By one key after another, the least significant first, as each sort is stable."""
    axis, size, xs = a.dimension, a.x.shape[a.dimension], a.xs
    if len(xs) > 1 and not a.is_stable:
        raise NotSpelled
    for key in range(a.num_keys)[::-1]:
        order = apply("top_indices", xs[key], count=size, axis=axis, descending=False)
        xs = [apply("gather", x, order, axis=axis) for x in xs]
    return list(xs)


def _top_k(a: Given) -> list[Symbol]:
    axis = a.get("axis", -1)
    order = apply("top_indices", a.x, count=a.k, axis=axis)
    return [apply("gather", a.x, order, axis=axis), order]


def _dot_general(a: Given) -> Symbol:
    (left, right), (summed, batch) = a.xs, a.dimension_numbers
    in_left = [("left", axis) for axis in range(left.ndim)]
    shared = dict(zip((*summed[1], *batch[1]), (*summed[0], *batch[0]), strict=True))
    in_right = [in_left[shared[n]] if n in shared else ("right", n) for n in range(right.ndim)]
    result = [in_left[axis] for axis in batch[0]]
    result += [x for x in (*in_left, *in_right) if (x in in_left) != (x in in_right)]
    # A narrower result is rounded from a product in the operands' type.
    dtypes = (a.y.dtype, left.dtype, right.dtype)
    dtype = a.y.dtype if len(set(dtypes)) == 1 else functools.reduce(_wider, dtypes)
    return contracted(cast(left, dtype), in_left, cast(right, dtype), in_right, result)


def _wider(first: str, second: str) -> str:
    return next((x for x in FLOATS[::-1] if x in (first, second)), first)


RULES: dict[str, Rule] = {
    **{name: SHARED[name] for name in _SAME_NAME},
    **{name: partial(_binary, ours) for name, ours in _BINARY.items()},
    **{
        f"reduce_{name}": partial(lambda ours, a: apply(ours, a.x, axes=a.axes), ours)
        for name, ours in _REDUCTIONS.items()
    },
    **{name: partial(_cumulative, name) for name in ("cumsum", "cumprod")},
    "cummax": partial(_running_extreme, "maximum"),
    "cummin": partial(_running_extreme, "minimum"),
    "argmax": lambda a: apply("argmax", a.x, axis=a.axes[0]),
    "argmin": lambda a: apply("argmin", a.x, axis=a.axes[0]),
    "div": lambda a: _binary("div" if a.y.dtype in FLOATS else "trunc_div", a),
    "eq": partial(_compared, "equal", False),
    "ne": partial(_compared, "not_equal", False),
    "lt": partial(_compared, "less", False),
    "le": partial(_compared, "less_equal", False),
    "gt": partial(_compared, "less", True),
    "ge": partial(_compared, "less_equal", True),
    "not": SHARED["bitwise_not"],
    "logistic": SHARED["sigmoid"],
    "is_finite": SHARED["isfinite"],
    "shift_right_arithmetic": partial(_shift_right, True),
    "shift_right_logical": partial(_shift_right, False),
    "square": lambda a: arithmetic("pow", a.y.dtype, a.x, 2),
    "integer_pow": lambda a: arithmetic("pow", a.y.dtype, a.x, a.get("y")),
    "round": _round,
    "select_n": _select,
    "clamp": _clamp,
    "convert_element_type": lambda a: cast(a.x, a.y.dtype),
    "reduce_precision": _reduce_precision,
    "sort": _sort,
    "top_k": _top_k,
    "dot_general": _dot_general,
}
