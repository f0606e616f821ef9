"""Normalisation composed from a framework's elementary ops, written once for all adapters."""

from collections.abc import Callable
from typing import Any, NamedTuple

from opspec.runtime.frameworks import constant_like
from opspec.spec.dtypes import FORMATS, summing_dtype
from opspec.spec.layout import channel_shape, other_axes

# Why a normalisation goes without an adapter's wrapper for half types.
WIDENS = "it widens each input itself, as they may differ in dtype"


class Arrays:
    """The few functions that the frameworks spell differently.

    A plain class, as Paddle's bytecode translator cannot call the methods of a dataclass.
    """

    def __init__(
        self,
        *,
        dtype: Callable[[Any], str],
        cast: Callable[[Any, str], Any],
        sum: Callable[[Any, tuple[int, ...]], Any],
        count: Callable[[Any, tuple[int, ...]], Any],  # a tensor if the batch size may be unknown
        detach: Callable[[Any], Any],
        where: Callable[[Any, Any, Any], Any],
        rsqrt: Callable[[Any], Any],
        expm1: Callable[[Any], Any],
        log1p: Callable[[Any], Any],
    ) -> None:
        self.dtype, self.cast, self.sum, self.count, self.detach = dtype, cast, sum, count, detach
        self.where, self.rsqrt, self.expm1, self.log1p = where, rsqrt, expm1, log1p

    def widen(self, x: Any) -> Any:
        """`x` in the type that its sums are held in."""
        return None if x is None else self.cast(x, summing_dtype(self.dtype(x)))

    def like(self, x: Any, other: Any) -> Any:
        return None if other is None else self.cast(x, self.dtype(other))


class Activation(NamedTuple):
    """One of inplace_abn's invertible activations."""

    name: str
    parameter: float

    def apply(self, xp: Arrays, z: Any) -> Any:
        if self.name == "identity":
            return z
        negative = xp.expm1(z) if self.name == "elu" else z
        return xp.where(z > 0, z, negative * constant_like(self.parameter, z))

    def invert(self, xp: Arrays, y: Any, grad: Any) -> tuple[Any, Any]:
        """The activation's input, and the gradient with respect to it."""
        if self.name == "identity":
            return y, grad
        parameter = constant_like(self.parameter, y)
        z, slope = y / parameter, parameter
        if self.name == "elu":
            # A saturated output would invert to -inf.
            floor = constant_like(FORMATS[xp.dtype(y)].u - 1, y)
            z, slope = xp.log1p(xp.where(z < floor, floor, z)), y + parameter
        return xp.where(y > 0, y, z), xp.where(y > 0, grad, grad * slope)


def per_channel(vector: Any, x: Any, layout: str) -> Any:
    return vector.reshape(channel_shape(len(x.shape), layout))


def channel_mean(xp: Arrays, x: Any, layout: str) -> Any:
    axes = other_axes(len(x.shape), layout)
    return xp.sum(x, axes) / xp.count(x, axes)


def moments(xp: Arrays, x: Any, layout: str) -> tuple[Any, Any, Any]:
    """Each channel's mean and biased variance, and `x` minus the mean.

    The second pass removes the first one's error, so a constant channel centres on exactly 0.
    """
    rough = xp.detach(channel_mean(xp, x, layout))
    centred = x - per_channel(rough, x, layout)
    rest = channel_mean(xp, centred, layout)
    centred = centred - per_channel(rest, x, layout)
    return rough + rest, channel_mean(xp, centred * centred, layout), centred


def inverse_std(xp: Arrays, variance: Any, eps: float) -> Any:
    return xp.rsqrt(variance + constant_like(eps, variance))


def affine(centred: Any, gain: Any, scale: Any, bias: Any, layout: str) -> Any:
    z = centred * per_channel(gain if scale is None else gain * scale, centred, layout)
    return z if bias is None else z + per_channel(bias, z, layout)


def normalise(
    xp: Arrays,
    x: Any,
    scale: Any,
    bias: Any,
    *running: Any,
    training: bool,
    eps: float,
    layout: str,
) -> tuple[Any, Any, Any]:
    """The normalised `x`, widened, and the mean and biased variance that were used."""
    x = xp.widen(x)
    if training:
        mean, variance, centred = moments(xp, x, layout)
    else:
        mean, variance = (xp.detach(xp.widen(statistic)) for statistic in running)
        centred = x - per_channel(mean, x, layout)
    gain = inverse_std(xp, variance, eps)
    return affine(centred, gain, xp.widen(scale), xp.widen(bias), layout), mean, variance


def running_statistics(
    xp: Arrays,
    x: Any,
    old: tuple[Any, Any],
    batch: tuple[Any, Any],
    *,
    training: bool,
    momentum: float,
    layout: str,
    unbiased: bool = True,
    **_: Any,
) -> tuple[Any, ...]:
    """The new running mean and variance, from the batch's mean and biased variance."""
    if not training or old[0] is None:
        return old
    mean, variance = batch
    if unbiased:
        count = xp.count(xp.widen(x), other_axes(len(x.shape), layout))
        variance = variance * (count / (count - 1))
    keep, take = constant_like(1 - momentum, mean), constant_like(momentum, mean)
    return tuple(
        xp.detach(xp.like(xp.widen(before) * keep + now * take, before))
        for before, now in zip(old, (mean, variance), strict=True)
    )


def batch_norm(xp: Arrays, x: Any, weight: Any, bias: Any, *running: Any, **attrs: Any) -> Any:
    used = {name: attrs[name] for name in ("training", "eps", "layout")}
    z, mean, variance = normalise(xp, x, weight, bias, *running, **used)
    old = (running[0], running[1])
    return xp.like(z, x), *running_statistics(xp, x, old, (mean, variance), **attrs)


class Abn(NamedTuple):
    """inplace_abn's forward pass, and the backward pass that needs only its output."""

    training: bool
    eps: float
    layout: str
    activation: Activation

    @staticmethod
    def of(attrs: dict[str, Any]) -> "Abn":
        activation = Activation(attrs["activation"], attrs["activation_param"])
        return Abn(attrs["training"], attrs["eps"], attrs["layout"], activation)

    def scale(self, xp: Arrays, weight: Any) -> Any:
        if weight is None:
            return None
        weight = xp.widen(weight)
        return xp.where(weight < 0, -weight, weight) + constant_like(self.eps, weight)

    def forward(self, xp: Arrays, x: Any, weight: Any, bias: Any, *running: Any) -> Any:
        """`y`, and the mean and biased variance that were used."""
        used = {"training": self.training, "eps": self.eps, "layout": self.layout}
        z, mean, variance = normalise(xp, x, self.scale(xp, weight), bias, *running, **used)  # type: ignore[arg-type]
        return xp.like(self.activation.apply(xp, z), x), mean, variance

    def recover(self, xp: Arrays, grad: Any, y: Any, weight: Any, bias: Any) -> tuple[Any, Any]:
        """The normalised input, and the gradient before the activation."""
        z, dz = self.activation.invert(xp, xp.widen(y), xp.widen(grad))
        if bias is not None:
            z = z - per_channel(xp.widen(bias), z, self.layout)
        if weight is not None:
            z = z / per_channel(self.scale(xp, weight), z, self.layout)
        return z, dz

    def backward(
        self, xp: Arrays, grad: Any, y: Any, weight: Any, bias: Any, variance: Any
    ) -> tuple[Any, Any, Any]:
        unit, dz = self.recover(xp, grad, y, weight, bias)
        axes = other_axes(len(y.shape), self.layout)
        dscale, dbias = xp.sum(dz * unit, axes), xp.sum(dz, axes)
        if self.training:
            count = xp.count(dz, axes)
            dz = dz - affine(unit, dscale / count, None, dbias / count, self.layout)
        gain = inverse_std(xp, variance, self.eps)
        dx = affine(dz, gain, self.scale(xp, weight), None, self.layout)
        if weight is not None:
            dscale = xp.where(xp.widen(weight) < 0, -dscale, dscale)
        return xp.like(dx, y), xp.like(dscale, weight), xp.like(dbias, bias)
