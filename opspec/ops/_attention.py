"""Attention's formulas, step by step, and how a large call is cut into slabs of heads."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from opspec.ops._products import transposed
from opspec.spec.dtypes import Array

# The scores outnumber all of a call's tensors, so only about so many are held at a time.
_SLAB_SCORES = 1 << 17
_TENSORS = ("query", "key", "value", "mask", "bias", "grad")


@dataclass(frozen=True)
class Heads:
    """A call's tensors as (..., key heads, group, rows, columns), which makes them broadcast."""

    query: Array
    key: Array
    value: Array
    mask: Array | None
    bias: Array | None
    grad: Array
    scale: float
    causal: bool

    @staticmethod
    def of(
        tensors: Sequence[Array | None], grad: Array | None, *, scale: float, causal: bool
    ) -> "Heads":
        query, key, value, mask, bias = tensors
        assert query is not None and key is not None and value is not None
        rank, key_heads = query.ndim, key.shape[-3]

        def grouped(array: Array) -> Array:
            *batch, heads, rows, columns = (1,) * (rank - array.ndim) + array.shape
            groups = 1 if heads == 1 else key_heads
            return array.reshape(*batch, groups, heads // groups, rows, columns)

        mask, bias = (None if array is None else grouped(array) for array in (mask, bias))
        grad = grouped(np.zeros(()) if grad is None else grad)
        return Heads(grouped(query), grouped(key), grouped(value), mask, bias, grad, scale, causal)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the scores."""
        return (*self.query.shape[:-1], self.key.shape[-2])

    @cached_property
    def kept(self) -> Array:
        """Where a query sees a key. It broadcasts to the scores."""
        kept = np.tri(self.shape[-2], self.shape[-1]) > 0 if self.causal else np.ones((1, 1), bool)
        if self.mask is not None:
            kept = kept & self.mask
        return kept if self.bias is None else kept & (self.bias != -np.inf)

    @cached_property
    def products(self) -> Array:
        return np.asarray(self.query @ transposed(self.key) * self.scale)

    @cached_property
    def scores(self) -> Array:
        scores = self.products if self.bias is None else self.products + self.bias
        return np.where(self.kept, scores, -np.inf)

    @cached_property
    def peak(self) -> Array:
        """Each row's highest score, or 0 if it is fully masked."""
        peak = self.scores.max(-1, keepdims=True, initial=-np.inf)
        return np.where(peak == -np.inf, 0.0, peak)

    @cached_property
    def weights(self) -> Array:
        terms = np.exp(self.scores - self.peak)
        # The highest term is 1, so only a fully masked row has a smaller total.
        return np.asarray(terms / np.maximum(row_sums(terms), 1))

    @cached_property
    def y(self) -> Array:
        return np.asarray(self.weights @ self.value)

    @cached_property
    def grad_weights(self) -> Array:
        return np.asarray(self.grad @ transposed(self.value))

    @cached_property
    def grad_mean(self) -> Array:
        """Each row's weighted mean of `grad_weights`, which equals `sum(grad * y)`."""
        return row_sums(self.weights * self.grad_weights)

    @cached_property
    def grad_scores(self) -> Array:
        return np.asarray(self.weights * (self.grad_weights - self.grad_mean))

    def gradients(self) -> list[Array]:
        """Those of query, key, value and, if there is one, bias."""
        return self.summed(
            self.grad_scores @ self.key * self.scale,
            transposed(self.grad_scores) @ self.query * self.scale,
            transposed(self.weights) @ self.grad,
            self.grad_scores,
        )

    def summed(self, *by_query_head: Array) -> list[Array]:
        """Something for each input's gradient, summed over the heads and rows that share it."""
        inputs = zip(by_query_head, (self.query, self.key, self.value, self.bias), strict=True)
        return [
            part.sum(tuple(axis for axis, n in enumerate(own.shape) if n == 1), keepdims=True)
            for part, own in inputs
            if own is not None
        ]

    def in_slabs(
        self, work: Callable[["Heads"], Sequence[Array]], like: Sequence[str]
    ) -> list[Array]:
        """The results of `work`, each with the batch and head axes of the tensor named for it."""
        axis = next((axis for axis, size in enumerate(self.shape[:-2]) if size > 1), None)
        if axis is None or math.prod(self.shape) <= _SLAB_SCORES:
            return list(work(self))
        middle = self.shape[axis] // 2
        first, second = (
            self._slab(axis, part).in_slabs(work, like) for part in (np.s_[:middle], np.s_[middle:])
        )
        return [
            np.concatenate((a, b), axis) if getattr(self, name).shape[axis] > 1 else a + b
            for name, a, b in zip(like, first, second, strict=False)
        ]

    def _slab(self, axis: int, part: slice) -> "Heads":
        tensors = {name: getattr(self, name) for name in _TENSORS}
        cut = {
            name: array[(np.s_[:],) * axis + (part,)]
            for name, array in tensors.items()
            if array is not None and array.shape[axis] > 1
        }
        return replace(self, **cut)


def row_sums(array: Array) -> Array:
    return np.asarray(array.sum(-1, keepdims=True))
