"""The part of `Plain` that has layer_norm, rms_norm, group_norm and log_softmax."""

import math

import numpy as np

from support.plain_kit import storing, to_first, to_layout


class PlainNorms:
    def mean_square(self, rows):
        return self.mean(rows * rows, 1)

    def standardise(self, rows, eps, centres):
        """Each row's standardised values, and its inverse deviation."""
        mean, variance = self.moments(rows) if centres else (0, self.mean_square(rows))
        gain = self.inverse_std(variance, eps)
        return self.unit(rows, mean, gain), gain

    def unit(self, rows, mean, gain):
        return (rows - mean) * gain

    def weighted(self, unit, weight, bias):
        y = unit if weight is None else unit * weight
        return y if bias is None else y + bias

    def through_statistics(self, dz, unit, centres):
        level = self.mean(dz, 1) if centres else 0
        return dz - level - unit * self.mean(dz * unit, 1)

    def over_rows(self, terms):
        """A parameter's gradient."""
        return self.total(np.asarray(terms), 0)

    def as_rows(self, x, axis):
        return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))

    def trailing(self, x, weight, bias, axis, eps, centres):
        unit, _ = self.standardise(self.as_rows(x, axis), eps, centres)
        return self.weighted(unit.reshape(x.shape), weight, bias)

    def trailing_grad(self, grad, x, weight, axis, eps, centres):
        unit, gain = self.standardise(self.as_rows(x, axis), eps, centres)
        dz, grad = self.as_rows(self.weighted(grad, weight, None), axis), self.as_rows(grad, axis)
        dx = self.through_statistics(dz, unit, centres) * gain
        sums = (self.over_rows(terms).reshape(x.shape[axis:]) for terms in (grad * unit, grad))
        return dx.reshape(x.shape), *sums

    @storing
    def layer_norm(self, x, weight, bias, axis, eps):
        return self.trailing(x, weight, bias, axis, eps, True)

    @storing
    def layer_norm_grad(self, grad, x, weight, bias, axis, eps):
        return self.trailing_grad(grad, x, weight, axis, eps, True)

    @storing
    def rms_norm(self, x, weight, axis, eps):
        return self.trailing(x, weight, None, axis, eps, False)

    @storing
    def rms_norm_grad(self, grad, x, weight, axis, eps):
        return self.trailing_grad(grad, x, weight, axis, eps, False)[:2]

    def into_groups(self, x, groups):
        return x.reshape(len(x) * groups, math.prod(x.shape[1:]) // groups)

    def out_of_groups(self, rows, shape, groups):
        return rows.reshape(shape)

    def by_channel(self, vector, x):
        return None if vector is None else vector.reshape(-1, *[1] * (x.ndim - 2))

    @storing
    def group_norm(self, x, weight, bias, groups, eps, layout):
        x = to_first(x, layout)
        unit, _ = self.standardise(self.into_groups(x, groups), eps, True)
        unit = self.out_of_groups(unit, x.shape, groups)
        y = self.weighted(unit, self.by_channel(weight, x), self.by_channel(bias, x))
        return to_layout(y, layout)

    @storing
    def group_norm_grad(self, grad, x, weight, bias, groups, eps, layout):
        x, grad = to_first(x, layout), to_first(grad, layout)
        unit, gain = self.standardise(self.into_groups(x, groups), eps, True)
        dz = self.into_groups(self.weighted(grad, self.by_channel(weight, x), None), groups)
        dx = self.through_statistics(dz, unit, True) * gain
        dx, unit = (self.out_of_groups(rows, x.shape, groups) for rows in (dx, unit))
        columns = (np.moveaxis(t, 1, -1).reshape(-1, x.shape[1]) for t in (grad * unit, grad))
        return to_layout(dx, layout), *(self.over_rows(terms)[0] for terms in columns)

    def log_probabilities(self, x, axis):
        shifted = self.shift(x, axis)
        return shifted - np.log(self.total(np.exp(shifted), axis))

    @storing
    def log_softmax(self, x, axis):
        return self.log_probabilities(x, axis)

    @storing
    def log_softmax_grad(self, grad, x, axis):
        return (grad - np.exp(self.log_probabilities(x, axis)) * self.total(grad, axis),)
