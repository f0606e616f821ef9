"""`(x - mean) / sqrt(var + eps)` over some axes: the arithmetic of every norm, and its error."""

import math
from typing import Any

import numpy as np

from opspec.spec.attributes import finite_number
from opspec.spec.dtypes import HALVES, Array
from opspec.spec.op import Op, TensorInfo
from opspec.spec.rounding import UNSPECIFIED, Precision, finite, magnitude
from opspec.spec.steps import Stepped, either

EPS_ATTRIBUTE = {"eps": "Added to the variance, inside the square root."}
EPS_RULE = {"eps": "eps is a finite number, 0 or more"}


def check_eps(op: Op, value: Any) -> float:
    eps = finite_number(op, "eps", value)
    op.require(eps >= 0, "eps", eps=eps)
    return eps


def may_accompany(parameter: TensorInfo, x: TensorInfo) -> bool:
    """Whether a parameter has the dtype of `x`, or float32 beside a half `x`."""
    return parameter.dtype == x.dtype or (x.dtype in HALVES and parameter.dtype == "float32")


class Standardised:
    """`unit = (x - mean) / sqrt(var + eps)`. The statistics keep `axes`, with size 1.

    They are those of `x` unless `given`. Without `centres` the mean is taken to be 0.
    """

    def __init__(
        self,
        x: Array,
        axes: tuple[int, ...],
        eps: float,
        given: list[Array] | None = None,
        centres: bool = True,
    ) -> None:
        self.x, self.axes, self.eps = x, axes, eps
        self.training, self.centres = given is None, centres
        self.count = math.prod(x.shape[axis] for axis in axes)
        if given is not None:
            self.mean, self.var = given
        elif centres:
            rough = self.average(x)
            self.mean = rough + finite(self.average(x - rough))
            self.var = self.average(np.square(x - self.mean))
        else:
            self.var = self.average(np.square(x))
            self.mean = np.zeros_like(self.var)
        self.inverse_std = 1 / np.sqrt(self.var + eps)
        self.unit = (x - self.mean) * self.inverse_std

    def total(self, values: Array) -> Array:
        return np.asarray(values.sum(self.axes, keepdims=True))

    def average(self, values: Array) -> Array:
        return self.total(values) / self.count

    def pulled_back(self, dz: Array, scale: Any = 1.0) -> tuple[Array, Array, Array]:
        """dx, dscale and dbias of `unit * scale + bias`, for a scale that is constant on `axes`."""
        dscale, dbias = self.total(dz * self.unit), self.total(dz)
        if self.training:
            dz = dz - ((dbias if self.centres else 0.0) + self.unit * dscale) / self.count
        return dz * (scale * self.inverse_std), dscale, dbias


class StandardisedError:
    """First-order errors of a `Standardised`.

    They grow with |mean| / std but not with its square, so the folded form `x * a + b` passes and
    one-pass variance does not.
    """

    def __init__(self, p: Precision, n: Standardised) -> None:
        self.p, self.of = p, n
        mean, var, size = magnitude(n.mean), magnitude(n.var), magnitude(n.x)
        self.free: Array = np.zeros(mean.shape, bool)
        self.mean = 2 * p.u * mean + p.flushed(n.mean)
        self.var = 2 * p.u * var + p.flushed(n.var)
        if n.training:
            squares = np.square(finite(n.x - n.mean))
            self.var = self.var + p.sum_error(squares, n.axes) / n.count + p.sum_tiny
            self.var = self.var + 2 * p.u * var
            overflows = np.isinf(p.unless_overflow(n.total(np.square(size)), 0.0))
            self.free = np.isinf(n.x).any(n.axes, keepdims=True) | overflows
        if n.training and n.centres:
            self.mean = self.mean + p.sum_error(n.x, n.axes) / n.count + n.average(p.flushed(n.x))
            # Welford's update feeds the mean's error into the variance at first order.
            moved = self.mean + p.u * (mean + np.sqrt(var))
            self.var = self.var + moved * (2 * np.sqrt(var) + moved)
        # The larger of the two one-sided changes: the variance cannot go below 0.
        lowest, highest = np.maximum(var - self.var, 0) + n.eps, var + self.var + n.eps
        ratios = np.sqrt((var + n.eps) / lowest) - 1, 1 - np.sqrt((var + n.eps) / highest)
        self.relative_std = np.maximum(*ratios) + 5 * p.u + p.fast.rsqrt
        self.inverse_std = finite(n.inverse_std) * (1 + self.relative_std)
        self.spread = (size + mean) * self.inverse_std
        # `unit` errs with the mean and the deviation, alike along `axes`, and by its own roundings.
        self.shift = self.mean * self.inverse_std
        self.own = p.flushed(n.x) * self.inverse_std + 3 * p.u * self.spread
        if n.centres and not p.is_lean:
            # The difference of two normal numbers may be subnormal, and flushed in its turn.
            rest = np.maximum(magnitude(n.x - n.mean) - self.mean - p.flushed(n.x), 0)
            self.own = self.own + np.where(rest < p.sum_tiny, rest, 0.0) * self.inverse_std
        self.unit = self.shift + self.own + magnitude(n.unit) * self.relative_std

    def specified(self, error: Any, free: Any = False) -> Array:
        return np.where(self.free | free, UNSPECIFIED, error)

    def of_affine(self, scale: Array, bias: Array) -> Array:
        """The error of `unit * scale + bias`."""
        p, gain, unit = self.p, magnitude(scale), magnitude(self.of.unit)
        error = gain * self.unit + (3 * p.u * gain + p.flushed(scale)) * unit
        error = error + 2 * p.u * magnitude(bias) + p.flushed(bias)
        return self.specified(p.unless_overflow(np.maximum(gain, 1) * self.spread, error))

    def of_sums(
        self, dz: Array, dz_error: Any, unit_error: Array, axes: tuple[int, ...]
    ) -> tuple[Array, Array]:
        """The errors of the sums of `dz * unit` and of `dz` over `axes`."""
        p, n, size = self.p, self.of, magnitude(dz)

        def total(terms: Array) -> Array:
            return np.asarray(terms.sum(axes, keepdims=True))

        # Summing over `spread` admits `sum(dz * x) - mean * sum(dz)`.
        repeats = np.maximum(p.repeats(dz * n.unit, axes), p.repeats(dz * n.x, axes))
        terms, count = total(size * self.spread), math.prod(dz.shape[axis] for axis in axes)
        summing = p.unless_overflow(terms, p.sum_factor(count, repeats) * terms)
        carried = (size + dz_error) * unit_error + (dz_error + p.u * size) * magnitude(n.unit)
        # A product may underflow before it is scaled by the deviation.
        carried = carried + (size > 0) * p.sum_tiny * p.sum_u * 2 * np.maximum(self.inverse_std, 1)
        return summing + total(carried), p.sum_error(dz, axes) + total(dz_error)


class SteppedStandardised:
    """`unit * scale + bias` as kernels compute it: centred first, or folded into `x * a + b`."""

    def __init__(
        self,
        x: Stepped,
        scale: Stepped | None,
        bias: Stepped | None,
        axes: tuple[int, ...],
        eps: float,
        given: list[Stepped] | None = None,
        centres: bool = True,
    ) -> None:
        self.x, self.axes, self.training, self.centres = x, axes, given is None, centres
        self.scale = Stepped(x.p, 1.0) if scale is None else scale
        self.bias = Stepped(x.p, 0.0) if bias is None else bias
        self.mean = given[0] if given else x.mean(axes) if centres else Stepped(x.p, 0.0)
        centred = x - self.mean
        var = given[1] if given else (centred * centred).mean(axes)
        self.inverse_std = (var + eps).sqrt().reciprocal()
        self.gain = self.inverse_std * self.scale
        folded = x * self.inverse_std - self.mean * self.inverse_std
        self.unit = either(centred * self.inverse_std, folded)

    def z(self) -> Stepped:
        folded = self.x * self.gain + (self.bias - self.mean * self.gain)
        return either(self.unit * self.scale + self.bias, folded)

    def projected(self, dz: Stepped, unit: Stepped, products: Stepped) -> Stepped:
        """`dz` less what the statistics absorb. `products` is `dz * unit`."""
        # One more rounding of each term admits the longer chains of autodiff.
        rest = dz.rounded(even_if_exact=True)
        if not self.training:
            return rest
        if self.centres:
            rest = rest - dz.mean(self.axes)
        return rest - (unit * products.mean(self.axes)).rounded()
