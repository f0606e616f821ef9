"""What batch_norm and inplace_abn share: their rules, their arithmetic and its error."""

import math
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from opspec.spec.attributes import LAYOUT_ATTRIBUTE, LAYOUT_RULE, check_layout, finite_number, flag
from opspec.spec.dtypes import HALVES, Array
from opspec.spec.inputs import Autocast, Input, Role
from opspec.spec.layout import channel_axis, channel_shape, other_axes
from opspec.spec.op import Attrs, Op, TensorInfo
from opspec.spec.rounding import UNSPECIFIED, Precision, finite, magnitude
from opspec.spec.steps import Stepped, either


class Normalisation(Op):
    takes: ClassVar[tuple[Input, ...]] = (
        Input("x", "A tensor of rank 2 to 5, with the batch on axis 0."),
        Input("weight", "Each channel's scale.", Role.PARAMETER, optional=True, neutral=1),
        Input("bias", "Each channel's shift.", Role.PARAMETER, optional=True, neutral=0),
        Input("running_mean", "Each channel's mean so far.", Role.STATE, optional=True),
        Input("running_var", "Each channel's variance so far.", Role.STATE, optional=True),
    )
    attributes: ClassVar = LAYOUT_ATTRIBUTE | {
        "training": "Whether to use the batch's statistics, and update the running ones.",
        "momentum": "The weight of the batch in the new running statistics.",
        "eps": "Added to the variance, inside the square root.",
    }
    autocast = Autocast.ACTIVATIONS
    sums_terms = True
    rules: ClassVar = LAYOUT_RULE | {
        "rank": "x has rank 2 to 5 and at least one channel",
        "per-channel": "weight, bias and the running statistics hold one value for each channel",
        "per-channel-dtype": "a per-channel input has the dtype of x, or float32 beside a half x",
        "statistics": "running_mean and running_var come together, and eval mode needs them",
        "training": "training is True or False",
        "momentum": "momentum is a number from 0 to 1",
        "eps": "eps is a finite number, 0 or more",
        "count": "training needs at least two values for each channel",
    }

    def check_shared(
        self, x: TensorInfo, *others: Any, training: Any, momentum: Any, eps: Any, layout: Any
    ) -> Attrs:
        self.check_floats(x=x)
        layout, rank = check_layout(self, layout), len(x.shape)
        self.require(2 <= rank <= 5 and x.shape[channel_axis(rank, layout)] != 0, "rank", x=x)
        for name, info in zip(self.optional, others, strict=True):
            if info is not None:
                fits = info.shape == (x.shape[channel_axis(rank, layout)],)
                self.require(fits, "per-channel", x=x, **{name: info}, layout=layout)
                typed = info.dtype == x.dtype or (x.dtype in HALVES and info.dtype == "float32")
                self.require(typed, "per-channel-dtype", x=x, **{name: info})
        training = flag(self, "training", training)
        mean, variance = others[2:]
        complete = (mean is None) == (variance is None) and (training or mean is not None)
        self.require(
            complete, "statistics", running_mean=mean, running_var=variance, training=training
        )
        momentum = finite_number(self, "momentum", momentum)
        self.require(0 <= momentum <= 1, "momentum", momentum=momentum)
        eps = finite_number(self, "eps", eps)
        self.require(eps >= 0, "eps", eps=eps)
        sizes = [x.shape[axis] for axis in other_axes(rank, layout)]
        if training and all(size is not None for size in sizes):
            self.require(math.prod(sizes) >= 2, "count", x=x, layout=layout)
        return {"training": training, "momentum": momentum, "eps": eps, "layout": layout}


class Normalised:
    """One call's `z = (x - mean) / sqrt(var + eps) * scale + bias`, with its derivatives.

    Per-channel values are kept in the shape that broadcasts against `x`.
    """

    def __init__(
        self,
        x: Array,
        scale: Array | None,
        bias: Array | None,
        running_mean: Array | None,
        running_var: Array | None,
        *,
        training: bool,
        momentum: float,
        eps: float,
        layout: str,
        unbiased: bool = True,
    ) -> None:
        shape = channel_shape(x.ndim, layout)
        self.x, self.training, self.momentum, self.eps = x, training, momentum, eps
        self.axes = other_axes(x.ndim, layout)
        self.count = math.prod(x.shape[axis] for axis in self.axes)
        self.present = (scale is not None, bias is not None)
        self.scale = np.ones(()) if scale is None else scale.reshape(shape)
        self.bias = np.zeros(()) if bias is None else bias.reshape(shape)
        self.old = [old.reshape(shape) for old in (running_mean, running_var) if old is not None]
        if training:
            rough = self.average(x)
            self.mean = rough + finite(self.average(x - rough))
            self.var = self.average(np.square(x - self.mean))
        else:
            self.mean, self.var = self.old
        self.correction = self.count / (self.count - 1) if training and unbiased else 1.0
        self.inverse_std = 1 / np.sqrt(self.var + eps)
        self.unit = (x - self.mean) * self.inverse_std

    def total(self, values: Array) -> Array:
        return np.asarray(values.sum(self.axes, keepdims=True))

    def average(self, values: Array) -> Array:
        return self.total(values) / self.count

    @cached_property
    def z(self) -> Array:
        return np.asarray(self.unit * self.scale + self.bias)

    def running(self) -> list[Any]:
        if not self.old:
            return [None, None]
        if not self.training:
            return [old.ravel() for old in self.old]
        batch = (self.mean, self.var * self.correction)
        pairs = zip(self.old, batch, strict=True)
        return [((1 - self.momentum) * old + self.momentum * new).ravel() for old, new in pairs]

    def gradients(self, dz: Array) -> tuple[Any, ...]:
        dscale, dbias = self.total(dz * self.unit), self.total(dz)
        centred = dz - (dbias + self.unit * dscale) / self.count if self.training else dz
        return (
            centred * (self.scale * self.inverse_std),
            dscale.ravel() if self.present[0] else None,
            dbias.ravel() if self.present[1] else None,
        )


class NormalisedError:
    """First-order errors of a `Normalised`.

    They grow with |mean| / std but not with its square, so the folded form `x * a + b` passes and
    one-pass variance does not.
    """

    def __init__(self, p: Precision, n: Normalised) -> None:
        self.p, self.n = p, n
        mean, var, size = magnitude(n.mean), magnitude(n.var), magnitude(n.x)
        self.free: Array = np.zeros(mean.shape, bool)
        self.mean = 2 * p.u * mean + p.flushed(n.mean)
        self.var = 2 * p.u * var + p.flushed(n.var)
        if n.training:
            squares = np.square(finite(n.x - n.mean))
            self.mean = self.mean + p.sum_error(n.x, n.axes) / n.count + n.average(p.flushed(n.x))
            # Welford's update feeds the mean's error into the variance at first order.
            moved = self.mean + p.u * (mean + np.sqrt(var))
            self.var = self.var + p.sum_error(squares, n.axes) / n.count + p.sum_tiny
            self.var = self.var + 2 * p.u * var + moved * (2 * np.sqrt(var) + moved)
            overflows = np.isinf(p.unless_overflow(n.total(np.square(size)), 0.0))
            self.free = np.isinf(n.x).any(n.axes, keepdims=True) | overflows
        # The larger of the two one-sided changes: the variance cannot go below 0.
        lowest, highest = np.maximum(var - self.var, 0) + n.eps, var + self.var + n.eps
        ratios = np.sqrt((var + n.eps) / lowest) - 1, 1 - np.sqrt((var + n.eps) / highest)
        self.relative_std = np.maximum(*ratios) + 5 * p.u
        self.inverse_std = finite(n.inverse_std) * (1 + self.relative_std)
        self.spread = (size + mean) * self.inverse_std
        self.unit = (self.mean + p.flushed(n.x)) * self.inverse_std + 3 * p.u * self.spread
        self.unit = self.unit + magnitude(n.unit) * self.relative_std

    def _specified(self, error: Any, free: Any = False) -> Array:
        return np.where(self.free | free, UNSPECIFIED, error)

    def z(self) -> Array:
        p, n = self.p, self.n
        scale, unit = magnitude(n.scale), magnitude(n.unit)
        error = scale * self.unit + (3 * p.u * scale + p.flushed(n.scale)) * unit
        error = error + 2 * p.u * magnitude(n.bias) + p.flushed(n.bias)
        return self._specified(p.unless_overflow(np.maximum(scale, 1) * self.spread, error))

    def running(self) -> list[Any]:
        p, n = self.p, self.n
        if not n.old or not n.training:
            return [0.0, 0.0]
        batch = ((n.mean, self.mean), (n.var * n.correction, self.var * n.correction))
        errors = []
        for old, (new, error) in zip(n.old, batch, strict=True):
            # Rounding `1 - momentum` moves either weight by u, whatever its own size.
            blend = 3 * p.u * magnitude(old) + (4 * p.u * n.momentum + p.sum_u) * magnitude(new)
            # With a weight of 0, a non-finite value may or may not be skipped.
            skipped = (n.momentum == 0) & ~np.isfinite(new) | (n.momentum == 1) & ~np.isfinite(old)
            errors.append(self._specified(n.momentum * error + blend + p.flushed(old), skipped))
        return [error.ravel() for error in errors]

    def gradients(self, dz: Array, dz_error: Any, unit_error: Any = 0.0) -> tuple[Array, ...]:
        """The errors of dx, dscale and dbias, given those of `dz` and of recovering `unit`."""
        p, n = self.p, self.n
        size, unit, unit_error = magnitude(dz), magnitude(n.unit), self.unit + unit_error
        dbias = p.sum_error(dz, n.axes) + n.total(dz_error)
        # Summing over `spread` admits `sum(dz * x) - mean * sum(dz)`.
        repeats = np.maximum(p.repeats(dz * n.unit, n.axes), p.repeats(dz * n.x, n.axes))
        terms = n.total(size * self.spread)
        dscale = p.unless_overflow(terms, p.sum_factor(n.count, repeats) * terms)
        dscale = dscale + n.total((size + dz_error) * unit_error + (dz_error + p.u * size) * unit)

        centred, error = size, dz_error
        if n.training:
            level, tilt = n.average(size), magnitude(n.average(dz * n.unit))
            centred = size + level + unit * tilt
            error = error + (dbias + (unit + unit_error) * dscale) / n.count + 2 * unit_error * tilt
        gain = (magnitude(n.scale) + p.flushed(n.scale)) * self.inverse_std
        dx = gain * (error + centred * (3 * self.relative_std + 6 * p.u))
        dx = dx + p.flushed(n.scale) * self.inverse_std * centred

        # Kernels group the terms differently, and an infinity then gives either sign or NaN.
        infinite = np.isinf(dz).any(n.axes, keepdims=True)
        odd_x = (~np.isfinite(n.x)).any(n.axes, keepdims=True)
        dx_free = infinite if n.training else ~np.isfinite(n.x) | ~np.isfinite(dz) & (n.scale == 0)
        return (
            self._specified(dx, dx_free),
            self._specified(dscale, infinite | np.isinf(n.x).any(n.axes, keepdims=True)).ravel(),
            self._specified(dbias, odd_x & np.isnan(dz).any(n.axes, keepdims=True)).ravel(),
        )


class SteppedNormalised:
    """A `Normalised` as kernels compute it: centred first, or folded into `x * a + b`."""

    def __init__(
        self,
        x: Stepped,
        scale: Stepped | None,
        bias: Stepped | None,
        *running: Any,
        training: bool,
        eps: float,
        layout: str,
        **_: Any,
    ) -> None:
        shape = channel_shape(x.value.ndim, layout)
        self.x, self.training, self.axes = x, training, other_axes(x.value.ndim, layout)
        self.scale = Stepped(x.p, 1.0) if scale is None else scale.reshape(shape)
        self.bias = Stepped(x.p, 0.0) if bias is None else bias.reshape(shape)
        self.mean = x.mean(self.axes) if training else running[0].reshape(shape)
        centred = x - self.mean
        var = (centred * centred).mean(self.axes) if training else running[1].reshape(shape)
        self.inverse_std = (var + eps).sqrt().reciprocal()
        self.gain = self.inverse_std * self.scale
        folded = x * self.inverse_std - self.mean * self.inverse_std
        self.unit = either(centred * self.inverse_std, folded)

    def z(self) -> Stepped:
        folded = self.x * self.gain + (self.bias - self.mean * self.gain)
        return either(self.unit * self.scale + self.bias, folded)

    def gradients(self, dz: Stepped, unit: Stepped) -> tuple[Stepped, Stepped, Stepped]:
        """dx, dscale and dbias, from the normalised `x` as the backward pass has it."""
        # One more rounding of each term admits the longer chains of autodiff.
        products, centred = (dz * unit).rounded(), dz.rounded(even_if_exact=True)
        if self.training:
            centred = centred - dz.mean(self.axes) - (unit * products.mean(self.axes)).rounded()
        dscale, dbias = products.sum(self.axes).rounded(), dz.sum(self.axes)
        return centred * self.gain, dscale.reshape((-1,)), dbias.reshape((-1,))
