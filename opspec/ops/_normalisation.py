"""What batch_norm and inplace_abn share: their rules, their arithmetic and its error."""

import math
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from opspec.ops._standardisation import (
    EPS_ATTRIBUTE,
    EPS_RULE,
    Standardised,
    StandardisedError,
    SteppedStandardised,
    check_eps,
    may_accompany,
)
from opspec.spec.attributes import LAYOUT_ATTRIBUTE, LAYOUT_RULE, check_layout, finite_number, flag
from opspec.spec.dtypes import Array
from opspec.spec.inputs import Autocast, Input, Role
from opspec.spec.layout import channel_axis, channel_shape, other_axes
from opspec.spec.op import Attrs, Op, TensorInfo
from opspec.spec.rounding import Precision, magnitude
from opspec.spec.steps import Stepped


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
        **EPS_ATTRIBUTE,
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
        **EPS_RULE,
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
                self.require(may_accompany(info, x), "per-channel-dtype", x=x, **{name: info})
        training = flag(self, "training", training)
        mean, variance = others[2:]
        complete = (mean is None) == (variance is None) and (training or mean is not None)
        self.require(
            complete, "statistics", running_mean=mean, running_var=variance, training=training
        )
        momentum = finite_number(self, "momentum", momentum)
        self.require(0 <= momentum <= 1, "momentum", momentum=momentum)
        eps = check_eps(self, eps)
        sizes = [x.shape[axis] for axis in other_axes(rank, layout)]
        if training and all(size is not None for size in sizes):
            self.require(math.prod(sizes) >= 2, "count", x=x, layout=layout)
        return {"training": training, "momentum": momentum, "eps": eps, "layout": layout}


class Normalised(Standardised):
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
        self.momentum = momentum
        self.present = (scale is not None, bias is not None)
        self.scale = np.ones(()) if scale is None else scale.reshape(shape)
        self.bias = np.zeros(()) if bias is None else bias.reshape(shape)
        self.old = [old.reshape(shape) for old in (running_mean, running_var) if old is not None]
        super().__init__(x, other_axes(x.ndim, layout), eps, None if training else self.old)
        self.correction = self.count / (self.count - 1) if training and unbiased else 1.0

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
        dx, dscale, dbias = self.pulled_back(dz, self.scale)
        return (
            dx,
            dscale.ravel() if self.present[0] else None,
            dbias.ravel() if self.present[1] else None,
        )


class NormalisedError(StandardisedError):
    def __init__(self, p: Precision, n: Normalised) -> None:
        super().__init__(p, n)
        self.n = n

    def z(self) -> Array:
        return self.of_affine(self.n.scale, self.n.bias)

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
            errors.append(self.specified(n.momentum * error + blend + p.flushed(old), skipped))
        return [error.ravel() for error in errors]

    def gradients(self, dz: Array, dz_error: Any, unit_error: Any = 0.0) -> tuple[Array, ...]:
        """The errors of dx, dscale and dbias, given those of `dz` and of recovering `unit`."""
        p, n = self.p, self.n
        size, unit, unit_error = magnitude(dz), magnitude(n.unit), self.unit + unit_error
        dscale, dbias = self.of_sums(dz, dz_error, unit_error, n.axes)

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
            self.specified(dx, dx_free),
            self.specified(dscale, infinite | np.isinf(n.x).any(n.axes, keepdims=True)).ravel(),
            self.specified(dbias, odd_x & np.isnan(dz).any(n.axes, keepdims=True)).ravel(),
        )


class SteppedNormalised(SteppedStandardised):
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
        scale, bias = (
            None if vector is None else vector.reshape(shape) for vector in (scale, bias)
        )
        given = None if training else [old.reshape(shape) for old in running]
        super().__init__(x, scale, bias, other_axes(x.value.ndim, layout), eps, given)

    def gradients(self, dz: Stepped, unit: Stepped) -> tuple[Stepped, Stepped, Stepped]:
        """dx, dscale and dbias, from the normalised `x` as the backward pass has it."""
        products = (dz * unit).rounded()
        dx = self.projected(dz, unit, products) * self.gain
        dscale, dbias = products.sum(self.axes).rounded(), dz.sum(self.axes)
        return dx, dscale.reshape((-1,)), dbias.reshape((-1,))
