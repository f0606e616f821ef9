"""Faults of gelu, silu, tanh, hardsigmoid, embedding and concat, and of fast functions."""

import numpy as np

from support.correct_fast_math import FastMath
from support.plain import Plain
from support.plain_gates import ROOT
from support.planting import (
    FAULTS,
    around,
    fault,
    named,
    only_in_half_types,
    with_attrs,
    with_result,
    with_tensor,
)


def always(form):
    """Both passes take this form of GELU."""
    return {
        "gelu_gate": lambda self, x, _: Plain.gelu_gate(self, x, form),
        "gelu_gate_slope": lambda self, x, _: Plain.gelu_gate_slope(self, x, form),
    }


def quick_slope(self, x, approximate):
    gate = self.logistic(1.702 * x)
    return 1.702 * gate * (1 - gate)


def by_powers(self, x):
    lowered = np.expm1(2 * x)
    return lowered / (lowered + 2)


def cancelling(self, x):
    small = np.exp(-2 * np.abs(x))
    return np.sign(x) * (1 - small) / (1 + small)


def quotient_rule(self, grad, x):
    power = np.exp(-x)
    return (grad * (1 + x * (power / (1 + power))) / (1 + power),)


fault("gelu-always-tanh", "gelu", "gelu-tanh", **always("tanh"))
fault("gelu-always-erf", "gelu", "approximate-ignored", **always("none"))
with_attrs("gelu-gradient-of-tanh", "gelu_grad", lambda **_: {"approximate": "tanh"}, "gelu-tanh")
fault(
    "gelu-by-sigmoid",
    "gelu",
    "gelu-sigmoid",
    gelu_gate=lambda self, x, _: self.logistic(1.702 * x),
    gelu_gate_slope=quick_slope,
)
fault("gelu-gate-detached", "gelu", "gate-held-constant", gelu_gate_slope=lambda self, x, _: 0 * x)
fault("gelu-tanh-overflows", "gelu", "exp-overflow", hyperbolic=by_powers)
fault("gelu-erf-clamped-at-3", "gelu", erf=lambda self, x: Plain.erf(self, np.clip(x, -3, 3)))
fault(
    "gelu-short-cubic",
    "gelu",
    gelu_gate=lambda self, x, form: (
        0.5 * (1 + np.tanh(ROOT * (x + 0.0447 * x**3)))
        if form == "tanh"
        else Plain.gelu_gate(self, x, form)
    ),
)
fault("silu-quotient-rule", "silu", "exp-overflow", silu_grad=named("silu_grad", quotient_rule))
fault(
    "silu-gate-detached",
    "silu",
    "gate-held-constant",
    silu_grad=named("silu_grad", lambda self, grad, x: (grad * self.logistic(x),)),
)
fault("silu-clamps", "silu", logistic=lambda self, x: Plain.logistic(self, np.clip(x, -10, 10)))
fault("tanh-overflows", "tanh", "exp-overflow", hyperbolic=by_powers)
fault("tanh-cancels", "tanh", "no-expm1", hyperbolic=cancelling)
fault("tanh-by-sigmoid", "tanh", "no-expm1", hyperbolic=lambda s, x: 2 * s.logistic(2 * x) - 1)
fault("tanh-saturates-at-5", "tanh", hyperbolic=lambda s, x: np.tanh(np.where(x > 5, np.inf, x)))
with_attrs("hardsigmoid-fifth", "hardsigmoid", lambda **_: {"slope": 0.2}, "hardsigmoid-fifth")
with_attrs("hardsigmoid-sixth", "hardsigmoid", lambda **_: {"slope": 1 / 6}, "slope-ignored")
with_attrs(
    "hardsigmoid-half", "hardsigmoid", lambda **_: {"offset": 0.5}, "hardsigmoid-offset-ignored"
)
with_tensor("hardsigmoid-slope-everywhere", "hardsigmoid_grad", 1, np.zeros_like)


def zeroed_padding(run, indices, weight, padding_index):
    rows = run(indices, weight, padding_index=padding_index)
    return np.where((indices == padding_index)[..., None], np.zeros_like(rows), rows)


def split_evenly_if_ends_match(run, grad, *xs, axis):
    parts = run(grad, *xs, axis=axis)
    if len(xs) < 3 or xs[0].shape != xs[-1].shape:
        return parts
    length = xs[0].shape[axis]
    return (*parts[:-1], grad.take(np.arange(length) + length * (len(xs) - 1), axis, mode="clip"))


def half_sums(self, table, indices, rows):
    narrow = table.astype(self.stored)
    np.add.at(narrow, indices, rows.astype(self.stored))
    table[...] = narrow


def averaged(self, table, indices, rows):
    np.add.at(table, indices, rows)
    table /= np.maximum(np.bincount(indices, minlength=len(table)), 1)[:, None]


around("embedding-zeroes-padding", "embedding", zeroed_padding, "padding-row-zeroed")
with_attrs(
    "embedding-padding-0-is-none",
    "embedding_grad",
    lambda padding_index: {"padding_index": padding_index or None},
    "padding-index-ignored",
)
fault(
    "embedding-last-write-wins",
    "embedding",
    "repeats-overwritten",
    scatter_rows=lambda self, table, indices, rows: table.__setitem__(indices, rows),
)
fault("embedding-half-sums", "embedding", "narrow-sums", scatter_rows=half_sums)
fault("embedding-averages", "embedding", "repeats-averaged", scatter_rows=averaged)
with_tensor("embedding-16-bit-index", "embedding", 0, lambda i: i.astype("u2"), "narrow-index")
around("concat-reversed", "concat", lambda run, *xs, **a: run(*xs[::-1], **a), "order-reversed")
around(
    "concat-second-batch-repeats",
    "concat",
    lambda run, *xs, **a: run(*xs[:128], *xs[: len(xs[128:])], **a),
)
around(
    "concat-gradient-from-the-start",
    "concat_grad",
    lambda run, grad, *xs, **a: tuple(run(grad, x, **a)[0] for x in xs),
)
around("concat-compares-only-the-ends", "concat_grad", split_evenly_if_ends_match)
with_result(
    "concat-stops-at-an-empty-one",
    "concat",
    np.zeros_like,
    "all-zeros",
    when=lambda *xs, axis: xs[0].shape[axis] == 0,
)

# A declaration excuses the fast functions, and nothing else.
fault("undeclared-fast-math", "tanh", None, FastMath, accuracy=())
fault("fast-math-gelu-always-tanh", "gelu", None, FastMath, **always("tanh"))
fault("fast-math-tanh-overflows", "tanh", "exp-overflow", FastMath, hyperbolic=by_powers)
fault(
    "fast-math-sigmoid-12-bits",
    "silu",
    None,
    FastMath,
    logistic=lambda self, x: 1 / (1 + np.exp(-x) * np.float32(1 + 2.0**-12)),
)

FAULTS["fast-math-gelu-always-tanh"].also = ("gelu-tanh",)
only_in_half_types("embedding-half-sums")
