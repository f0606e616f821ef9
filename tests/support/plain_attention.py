"""The part of `Plain` that has matmul and attention."""

import numpy as np

from support.plain_kit import storing


def swapped(x):
    return x.swapaxes(-1, -2)


class PlainAttention:
    def unbroadcast(self, grad, shape):
        padded = (1,) * (grad.ndim - len(shape)) + shape
        axes = [axis for axis, size in enumerate(padded) if size != grad.shape[axis]]
        if axes:  # in one sum, as the frameworks do: a partial one in a half type is a fault
            copies = np.moveaxis(grad, axes, range(len(axes)))
            count = int(np.prod(copies.shape[: len(axes)]))
            grad = self.total(copies.reshape(count, *copies.shape[len(axes) :]), 0)
        return grad.reshape(shape)

    def matrices(self, x, y):
        return x[None] if x.ndim == 1 else x, y[:, None] if y.ndim == 1 else y

    @storing
    def matmul(self, x, y):
        dropped = (-2,) * (x.ndim == 1) + (-1,) * (y.ndim == 1)
        return self.product(*self.matrices(x, y)).squeeze(dropped)

    @storing
    def matmul_grad(self, grad, x, y):
        grad = np.expand_dims(grad, (-2,) * (x.ndim == 1) + (-1,) * (y.ndim == 1))
        left, right = self.matrices(x, y)
        return (
            self.unbroadcast(self.product(grad, swapped(right)), left.shape).reshape(x.shape),
            self.unbroadcast(self.product(swapped(left), grad), right.shape).reshape(y.shape),
        )

    def key_head(self, heads, key_heads):
        """For each query head."""
        return np.arange(heads) // (heads // key_heads)

    def by_query_head(self, query, *tensors):
        return [x[..., self.key_head(query.shape[-3], x.shape[-3]), :, :] for x in tensors]

    def by_key_head(self, grad, key):
        order = np.argsort(self.key_head(grad.shape[-3], key.shape[-3]), kind="stable")
        shape = (*key.shape[:-2], grad.shape[-3] // key.shape[-3], *grad.shape[-2:])
        return self.total(grad[..., order, :, :].reshape(shape), grad.ndim - 2)[..., 0, :, :]

    def causal_mask(self, queries, keys):
        return np.arange(keys) <= np.arange(queries)[:, None]

    def scaled_products(self, query, key, scale):
        return self.product(query, swapped(key)) * scale

    def drop(self, scores, kept):
        return np.where(kept, scores, np.float32(-np.inf))

    def attention_scores(self, query, key, mask, bias, scale, causal):
        scores = self.scaled_products(query, key, scale)
        if bias is not None:
            scores = scores + bias
        if mask is not None:
            scores = self.drop(scores, mask)
        return self.drop(scores, self.causal_mask(*scores.shape[-2:])) if causal else scores

    def attention_weights(self, scores):
        peak = scores.max(-1, keepdims=True, initial=-np.inf)
        terms = np.exp(scores - np.where(peak == -np.inf, 0, peak))
        total = self.total(terms, terms.ndim - 1)
        return terms / np.where(total == 0, 1, total)

    def attend(self, scores, value):
        return self.product(self.attention_weights(scores), value)

    def weights_and_mean(self, scores, value, grad, grad_weights):
        """The weights as the backward pass has them, and their mean of `grad_weights`."""
        weights = self.attention_weights(scores)
        return weights, self.total(weights * grad_weights, weights.ndim - 1)

    @storing
    def attention(self, query, key, value, mask, bias, scale, causal):
        key, value = self.by_query_head(query, key, value)
        return self.attend(self.attention_scores(query, key, mask, bias, scale, causal), value)

    @storing
    def attention_grad(self, grad, query, key, value, mask, bias, scale, causal):
        keys, values = self.by_query_head(query, key, value)
        scores = self.attention_scores(query, keys, mask, bias, scale, causal)
        grad_weights = self.product(grad, swapped(values))
        weights, mean = self.weights_and_mean(scores, values, grad, grad_weights)
        grad_scores = weights * (grad_weights - mean)
        return (
            self.scaled_products(grad_scores, swapped(keys), scale),
            self.by_key_head(
                self.scaled_products(swapped(grad_scores), swapped(query), scale), key
            ),
            self.by_key_head(self.product(swapped(weights), grad), value),
            None if bias is None else self.unbroadcast(grad_scores, bias.shape),
        )
