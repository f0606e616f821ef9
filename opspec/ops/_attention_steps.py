"""Attention's backward pass in a kernel that rounds every step to a half type."""

import math
from typing import Any

import numpy as np

from opspec.ops._attention import Heads
from opspec.ops._products import product_error, transposed
from opspec.spec.dtypes import Array
from opspec.spec.rounding import Precision
from opspec.spec.steps import Stepped, choose, either, given


def stepped_gradients(p: Precision, heads: Heads) -> list[Stepped]:
    """Those of query, key, value and, if there is one, bias."""
    like = [name for name in ("query", "key", "value", "bias") for _ in range(4)]
    parts: list[Any] = heads.in_slabs(
        lambda slab: [part for found in _gradients(p, slab) for part in _parts(found)], like
    )
    return [Stepped(p, *parts[n : n + 4]) for n in range(0, len(parts), 4)]


def _gradients(p: Precision, h: Heads) -> list[Stepped]:
    query, key, value, grad = (given(p, x) for x in (h.query, h.key, h.value, h.grad))
    scores = _scaled_product(query, _transposed(key), h.scale)
    if h.bias is not None:
        scores = scores + given(p, h.bias)
    weights, keys = _weights(scores, h), len(h.shape) - 1

    grad_weights = _product(grad, _transposed(value))
    weighted = weights * grad_weights
    # A blockwise kernel takes the mean from the stored result.
    mean = either(weighted.sum([keys]), (grad * _product(weights, value).rounded()).sum([keys]))
    grad_scores = either(weights * (grad_weights - mean), weighted - weights * mean).rounded()
    by_query_head = (
        _scaled_product(grad_scores, key, h.scale),
        _scaled_product(_transposed(grad_scores), query, h.scale),
        _product(_transposed(weights), grad),
        grad_scores,
    )
    inputs = zip(by_query_head, (h.query, h.key, h.value, h.bias), strict=True)
    return [_summed_like(part, own) for part, own in inputs if own is not None]


def _weights(scores: Stepped, h: Heads) -> Stepped:
    """A kernel that saves the total's logarithm holds it in float32, so dividing errs more."""
    centred = scores.plus_unrounded(Stepped(scores.p, -h.peak))
    # The highest term is exp(0), which no kernel rounds. Its score's error moves the others.
    highest = centred.through(1.0, np.exp(centred.reach)).off_by(scores.p.fast.exp(np.zeros(())))
    terms = choose(h.scores == h.peak, highest, (scores - Stepped(scores.p, h.peak)).exp())
    terms = choose(h.kept, terms, Stepped(scores.p, 0.0))
    # An error of a term returns in the total, where it cancels.
    weights = terms * terms.sum([len(h.shape) - 1]).apart().reciprocal()
    return choose(h.kept, weights, Stepped(scores.p, 0.0))


def _summed_like(part: Stepped, own: Array) -> Stepped:
    axes = [axis for axis, size in enumerate(own.shape) if size != part.value.shape[axis]]
    return part.sum(axes) if axes else part


def _scaled_product(left: Stepped, right: Stepped, scale: float) -> Stepped:
    """The scale goes into the product or an operand, or its root goes into both operands."""
    product = _product(left.rounded(even_if_exact=True), right.rounded(even_if_exact=True))
    root = math.sqrt(abs(scale))
    return either(product * scale, product * root * math.copysign(root, scale))


def _product(left: Stepped, right: Stepped) -> Stepped:
    """Summed in float32, then rounded. The terms' errors add up as in `Stepped.sum`."""
    (a, a_fixed, a_own, a_shared), (b, b_fixed, b_own, b_shared) = _parts(left), _parts(right)
    fixed = a_fixed @ np.abs(b) + np.abs(a) @ b_fixed + product_error(left.p, a, b)
    fixed += (a_fixed + 3 * a_own) @ (b_fixed + 3 * b_own)
    own = a_own @ np.abs(b) + np.abs(a) @ b_own
    squares = np.square(a_shared) @ np.square(b), np.square(a) @ np.square(b_shared)
    shared = np.minimum(sum(np.sqrt(a.shape[-1] * part) for part in squares), own)
    return Stepped(left.p, a @ b, fixed, own, shared, left.roundings | right.roundings).rounded()


def _transposed(x: Stepped) -> Stepped:
    value, fixed, own, shared = map(transposed, _parts(x))
    return Stepped(x.p, value, fixed, own, shared, x.roundings)


def _parts(x: Stepped) -> list[Array]:
    return list(np.broadcast_arrays(x.value, x.fixed, x.own, x.shared))
