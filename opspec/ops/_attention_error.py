"""How far attention may be off, in three plain steps or blockwise with an online softmax.

Every rounding up to the exponential moves a score. The weights still add up to 1 then, so such
errors act on the values' distance from the result. The later roundings act on the values whole.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from opspec.ops._attention import Heads, row_sums
from opspec.ops._products import product_error, transposed
from opspec.spec.dtypes import Array
from opspec.spec.rounding import UNSPECIFIED, Precision, finite

_LOG2_E = math.log2(math.e)
# A weight that is recomputed from scores with errors beyond this may be anything, or overflow.
_LOST_SCORE = 4.0


def forward_error(p: Precision, heads: Heads) -> Array:
    errors = _Errors(p, _without_non_finite(heads))
    error = np.where(errors.overflows, UNSPECIFIED, errors.of_y())
    if errors.heads is heads:
        return error
    rows, columns = _non_finite_rows(heads), ~np.isfinite(heads.value).all(-2, keepdims=True)
    return np.where((rows | columns) & ~_nan_is_due(p, heads), UNSPECIFIED, error)


def backward_errors(p: Precision, bias_terms: int, heads: Heads) -> list[Array]:
    """`bias_terms` is the number of scores that share an element of the bias."""
    errors = _Errors(p, _without_non_finite(heads))
    free = errors.overflows | errors.lost_in_backward
    if errors.heads is not heads:
        free = free | _non_finite_rows(heads) | ~np.isfinite(heads.grad).all(-1, keepdims=True)
        free |= ~np.isfinite(heads.value).all((-2, -1), keepdims=True)
    found = errors.of_gradients(bias_terms)
    if not free.any():
        return heads.summed(*found)
    # A masked position may or may not pass a row's NaN on, as 0 times NaN.
    head = free.any(-2, keepdims=True)
    found = heads.summed(*map(np.where, (free, head, head, free), [UNSPECIFIED] * 4, found))
    due = heads.summed(*_nan_is_due_in_gradients(p, heads))
    return [np.where(count > 0, 0.0, error) for count, error in zip(due, found, strict=True)]


@dataclass(frozen=True)
class _Errors:
    """For finite inputs. Each step's errors have the shape of its values."""

    p: Precision
    heads: Heads

    @property
    def tiny(self) -> float:
        """Of the type in which a kernel may hold its intermediate results."""
        return self.p.tiny if self.p.u > self.p.sum_u else self.p.sum_tiny

    @property
    def max(self) -> float:
        return (self.p.max if self.p.u > self.p.sum_u else self.p.sum_max) * (1 - 16 * self.p.u)

    @property
    def gain(self) -> float:
        """The most that an operand or a product grows when it takes the scale and log2(e)."""
        return max(abs(self.heads.scale), 1.0) * _LOG2_E

    def flushed(self, size: Array, scaled: bool = False) -> Array:
        """What is lost of an intermediate result that may be subnormal, perhaps once scaled."""
        factor = min(abs(self.heads.scale), 1.0) if scaled else 1.0
        return np.where(size * factor < 1.25 * self.tiny, size, 0.0)

    @cached_property
    def product_sizes(self) -> Array:
        return np.asarray(np.abs(self.heads.query) @ transposed(np.abs(self.heads.key)))

    @cached_property
    def overflows(self) -> Array:
        """The rows in which a score, or a step toward one, may be too large for its type."""
        h = self.heads
        largest = np.maximum(self.product_sizes, np.abs(h.query).max(-1, keepdims=True))
        largest = np.maximum(largest.max(-1, keepdims=True), _largest(h.key)) * self.gain
        return np.asarray(~(np.maximum(largest, h.peak * _LOG2_E) < self.max))

    @cached_property
    def of_scores(self) -> Array:
        """The absolute error of `score - peak`, with the relative one of its exponential."""
        p, h = self.p, self.heads
        query, key = np.abs(h.query), transposed(np.abs(h.key))
        # The scale may go into the query, the key or both, which rounds each of their elements.
        error = product_error(p, h.query, transposed(h.key)) + 2 * p.u * self.product_sizes
        if (lost := self.flushed(query, scaled=True)).any():
            error += lost @ key
        if (lost := self.flushed(key, scaled=True)).any():
            error += query @ lost
        # The scale is rounded, or its root is and counts twice. So is the product, scaled or not.
        error = error * abs(h.scale) + 3 * p.u * np.abs(h.products) + 2 * self.gain * self.tiny
        if h.bias is not None:  # it may be multiplied by log2(e) before it is added
            error += 2 * p.u * np.abs(h.bias) + p.u * np.abs(h.scores) * (h.bias != 0)
        # exp2 of `score * c - peak * c` rounds both products.
        error += 3 * p.u * (h.peak - h.scores) + (p.exp_error + 2 * p.sum_u * np.abs(h.peak))
        error += p.fast.exp(h.peak - h.scores)
        return np.where(np.isfinite(h.scores), finite(error), 0.0)

    @cached_property
    def moved(self) -> Array:
        """How far those errors move each weight while the total stays: `weight * expm1(error)`.

        By way of logarithms, since a weight that underflows may have a large error.
        """
        h, error = self.heads, self.of_scores
        highest = h.weights.max(-1, keepdims=True)
        raised = np.exp(np.minimum(h.scores - h.peak + error, 64)) * highest
        return np.asarray(raised * -np.expm1(-error))

    @cached_property
    def shifted(self) -> Array:
        """`moved` over the least that the total can become, which Jensen's inequality gives."""
        mean_error = row_sums(self.heads.weights * self.of_scores)
        return np.asarray(self.moved * np.exp(np.minimum(mean_error, 64)))

    @cached_property
    def of_total(self) -> Array:
        """The relative error that a row's weights share when they are divided by their total."""
        p, h = self.p, self.heads
        # An online softmax also rescales the total and the running result, at most once a term.
        sums = 3 * p.sum_error(h.weights, [h.weights.ndim - 1])
        # Partial results are merged, and weights recomputed, through log(total) + peak.
        logarithm = 4 * p.sum_u * (np.abs(h.peak) + math.log(h.shape[-1]))
        logarithm += p.fast.log(h.shape[-1])
        return np.asarray(sums + np.expm1(np.minimum(logarithm, 64)) + 2 * p.u + p.fast.division)

    @cached_property
    def of_weights(self) -> Array:
        """What the weights lose on their own: one rounding as they are divided, one as stored."""
        return 2 * self.p.u * self.heads.weights + self.flushed(self.heads.weights)

    @cached_property
    def of_weighted_sum(self) -> Array:
        return product_error(self.p, self.heads.weights, self.heads.value)

    def of_y(self) -> Array:
        h, size = self.heads, np.abs(self.heads.value)
        # Whatever the weights are, the result lies among the values, or is 0.
        farthest = size.max(-2, keepdims=True) + np.abs(h.y)
        flushed = row_sums(self.flushed(h.weights))  # which the total may lack too
        early = _spread(self.shifted, h.value, h.y) + (self.of_total + flushed) * np.abs(h.y)
        error = np.fmin(early, farthest * (1 + 8 * self.p.u))
        error += self.of_weights @ size * (1 + row_sums(self.shifted).clip(max=1))
        # An online softmax divides last, and sums weights of up to 1 until then.
        undivided = size.sum(-2, keepdims=True)
        return self.p.unless_overflow(undivided, error + self.of_weighted_sum)

    @cached_property
    def lost_in_backward(self) -> Array:
        """The rows whose gradients may be anything. A row with no incoming gradient adds none."""
        h = self.heads
        lost = ~(row_sums(self.moved) + self.of_total < math.expm1(_LOST_SCORE))
        largest = row_sums(np.abs(h.grad) * np.abs(h.value).max(-2, keepdims=True))
        lost |= ~(2 * largest * self.gain < self.max)
        lost |= ~(np.abs(h.value).sum(-2, keepdims=True).max(-1, keepdims=True) < self.p.sum_max)
        return np.asarray(lost & h.grad.any(-1, keepdims=True))

    def of_gradients(self, bias_terms: int) -> list[Array]:
        """For each query head apart. The weights may be recomputed, with other roundings."""
        p, h, grad = self.p, self.heads, np.abs(self.heads.grad)
        # A row's weights share the error of their total, which the scores' errors move as well.
        common = np.minimum(row_sums(self.moved) + self.of_total, math.expm1(_LOST_SCORE))
        common += row_sums(self.flushed(h.weights))
        own = (self.moved + self.of_weights) * (1 + common)
        highest = h.weights * (1 + common) + own

        size, distance = np.abs(h.grad_weights), np.abs(h.grad_weights - h.grad_mean)
        of_grad_weights = product_error(p, h.grad, transposed(h.value))
        of_grad_weights += p.u * size + self.flushed(size)
        # Subtracting the mean and weighting round three times, in either order.
        terms = size + np.abs(h.grad_mean)
        alone = own * distance + highest * (of_grad_weights + 3 * p.u * terms)
        alone += self.flushed(h.weights * terms) + self.flushed(np.abs(h.grad_scores), scaled=True)
        of_mean = self._of_grad_mean(distance, of_grad_weights)
        of_grad_scores = alone + highest * of_mean + common * np.abs(h.grad_scores)

        # What a row shares acts on the query's gradient as a whole, so its terms may cancel.
        mean_key = np.abs(h.weights @ h.key) * (1 + common) + own @ np.abs(h.key)
        shared = of_mean * mean_key + common * np.abs(h.grad_scores @ h.key)
        of_query = self._scaled_product(h.grad_scores, alone, h.key) + shared * abs(h.scale)
        of_key = self._scaled_product(
            transposed(h.grad_scores), transposed(of_grad_scores), h.query
        )
        of_value = transposed(highest - h.weights) @ grad
        of_value += product_error(p, transposed(h.weights), h.grad)
        if bias_terms > 1:
            of_grad_scores += p.sum_factor(bias_terms, 1.0) * np.abs(h.grad_scores)
        return [of_query, of_key, of_value + self._of_group(grad), of_grad_scores]

    def _of_grad_mean(self, distance: Array, of_grad_weights: Array) -> Array:
        """It is taken from the weights, or from the stored result as `sum(grad * y)`."""
        p, h = self.p, self.heads
        size, y = np.abs(h.grad_weights), np.abs(h.y)
        flushed = row_sums(self.flushed(h.weights))
        error = row_sums(self.shifted * distance + self.of_weights * size)
        error += (self.of_total + flushed + p.u) * np.abs(h.grad_mean)
        weighted = h.weights * size
        from_weights = row_sums(h.weights * of_grad_weights + self.flushed(weighted))
        from_weights += (p.u + p.sum_factor(h.shape[-1], 1.0)) * row_sums(weighted)
        # `y` is rounded as it is stored, perhaps once before, and in its product with `grad`.
        rounding = p.saved_u + 2 * p.u + p.sum_factor(y.shape[-1], 1.0)
        of_y = rounding * y + self.of_weighted_sum + np.where(y < 2 * p.tiny, y, 0.0)
        from_y = row_sums(np.abs(h.grad) * of_y + self.flushed(np.abs(h.grad) * y))
        return np.asarray(
            error + np.maximum(from_weights, from_y) + row_sums(p.flushed(h.grad) * y)
        )

    def _scaled_product(self, left: Array, left_error: Array, right: Array) -> Array:
        """The error of `left @ right * scale`, whichever of the three takes the scale."""
        p, size, group = self.p, np.abs(right), self.heads.shape[-3]
        value, total = np.abs(left @ right), (np.abs(left) + left_error) @ size
        error = left_error @ size + product_error(p, left, right) + 3 * p.u * value
        error += (2 * p.u + group * p.sum_u) * total + np.abs(left) @ self.flushed(size, True)
        error += np.minimum(total, self.tiny / min(abs(self.heads.scale) or 1, 1))
        overflows = ~((value + error) * self.gain < self.max)
        return np.where(overflows, UNSPECIFIED, error * abs(self.heads.scale))

    def _of_group(self, grad: Array) -> Array | float:
        """Each query head's part of the value's gradient may be stored before they are added."""
        p, h, weights = self.p, self.heads, transposed(self.heads.weights)
        part = np.abs(weights @ h.grad)
        error = p.u * part + h.shape[-3] * p.sum_u * (weights @ grad) + self.flushed(part)
        return np.where(part < self.max, error, UNSPECIFIED)


def _largest(stack: Array) -> Array:
    return np.asarray(np.abs(stack).max((-2, -1), keepdims=True))


def _spread(weights: Array, value: Array, y: Array) -> Array:
    """A bound on `sum(weights * abs(value - y))` over the keys, by Cauchy-Schwarz."""
    total, centre = row_sums(weights), value.mean(-2, keepdims=True)
    value, y = value - centre, y - centre
    squares = weights @ np.square(value) + total * np.square(y)
    # The factor covers what float64 loses as these cancel.
    squares = squares * (1 + 2.0**-40) - 2 * y * (weights @ value)
    plain = weights @ np.abs(value) + total * np.abs(y)
    close = np.sqrt(total) * np.sqrt(np.where(squares > 1e-290, squares, np.inf))
    return np.asarray(np.fmin(close, plain))


def _without_non_finite(heads: Heads) -> Heads:
    """The same object if there is nothing to take out. A bias keeps its -inf."""
    tensors = {name: getattr(heads, name) for name in ("query", "key", "value", "grad")}
    changed: dict[str, Any] = {
        name: finite(x) for name, x in tensors.items() if not np.isfinite(x).all()
    }
    if heads.bias is not None and not (heads.bias < np.inf).all():
        changed["bias"] = np.where(heads.bias < np.inf, heads.bias, 0.0)
    return replace(heads, **changed) if changed else heads


def _non_finite_rows(heads: Heads) -> Array:
    rows: Any = ~np.isfinite(heads.query).all(-1, keepdims=True)
    rows |= ~np.isfinite(heads.key).all((-2, -1), keepdims=True)
    if heads.bias is not None:
        rows = rows | ~(heads.bias < np.inf).all(-1, keepdims=True)
    return np.asarray(rows)


def _counting(p: Precision, heads: Heads) -> tuple[Array, Array]:
    """The positions that no kernel may skip, and the rows in which one of them has a NaN score."""
    bias = np.zeros(()) if heads.bias is None else heads.bias
    seen = np.broadcast_to(heads.kept & ~(bias < -p.max / 2), heads.shape)
    nan = np.isnan(heads.query).any(-1, keepdims=True) | np.isnan(bias)
    nan = nan | transposed(np.isnan(heads.key)).any(-2, keepdims=True)
    return seen, np.asarray((seen & nan).any(-1, keepdims=True))


def _nan_is_due(p: Precision, heads: Heads) -> Array:
    seen, rows = _counting(p, heads)
    return np.asarray(rows | (seen @ np.isnan(heads.value).astype(float) > 0))


def _nan_is_due_in_gradients(p: Precision, heads: Heads) -> list[Array]:
    seen, rows = _counting(p, heads)
    incoming = np.isnan(heads.grad)
    scores = seen & (_nan_is_due(p, heads) | incoming).any(-1, keepdims=True)
    return [
        np.asarray(scores.any(-1, keepdims=True)),
        np.asarray(transposed(scores).any(-1, keepdims=True)),
        transposed(seen) @ (rows | incoming).astype(float),
        scores,
    ]
