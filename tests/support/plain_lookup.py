"""The part of `Plain` that has embedding and concat."""

import numpy as np

from support.plain_kit import storing


class PlainLookup:
    @storing
    def embedding(self, indices, weight, padding_index):
        return weight[indices]

    def scatter_rows(self, table, indices, rows):
        np.add.at(table, indices, rows)

    def embedding_grad(self, grad, indices, weight, padding_index):
        self.stored = weight.dtype
        table = np.zeros_like(self.read(weight))
        rows = self.read(grad).reshape(indices.size, weight.shape[1])
        with np.errstate(all="ignore"):
            self.scatter_rows(table, indices.ravel(), rows)
            if padding_index is not None:
                table[padding_index] = 0
            return (self.store(table, weight.dtype),)

    @storing
    def concat(self, *xs, axis):
        fronts = [np.moveaxis(x, axis, 0) for x in xs]
        joined, start = np.empty((sum(map(len, fronts)), *fronts[0].shape[1:]), xs[0].dtype), 0
        for front in fronts:
            joined[start : start + len(front)] = front
            start += len(front)
        return np.moveaxis(joined, 0, axis)

    @storing
    def concat_grad(self, grad, *xs, axis):
        parts, start = [], 0
        for x in xs:
            parts.append(grad.take(range(start, start + x.shape[axis]), axis))
            start += x.shape[axis]
        return parts
