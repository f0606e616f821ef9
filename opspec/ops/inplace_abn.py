from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from opspec.ops import elu, leaky_relu
from opspec.ops._normalisation import Normalisation, Normalised, NormalisedError, SteppedNormalised
from opspec.spec.argument_types import Tensor, TensorT
from opspec.spec.attributes import choice, finite_number
from opspec.spec.dtypes import Array
from opspec.spec.op import Arguments, Attrs
from opspec.spec.rounding import UNSPECIFIED, Precision, finite, magnitude
from opspec.spec.sharing import once
from opspec.spec.steps import Stepped, choose, either

_ACTIVATIONS = {name: name for name in ("leaky_relu", "elu", "identity")} | {"none": "identity"}


class InplaceAbn(Normalisation):
    """`activation(normalised * (abs(weight) + eps) + bias)`, invertible so that `x` can go.

    Returns like batch_norm, with the unbiased running variance. With no weight the scale is
    exactly 1. The slope of `abs` at 0 is +1, so a weight that starts at zero trains. The
    activations are `leaky_relu`, `elu` and `identity` (also `none`). Afterwards the contents of `x`
    are unspecified; a read-only or self-overlapping `x` is computed out of place. Under a
    framework's autodiff, backward keeps only `y` and per-channel values. Within rounding of the
    kink either slope is right, and where ELU saturates the gradients stay finite.
    """

    name = "inplace_abn"
    takes = (replace(Normalisation.takes[0], overwritten=True), *Normalisation.takes[1:])
    attributes: ClassVar = Normalisation.attributes | {
        "activation": '"leaky_relu", "elu" or "identity".',
        "activation_param": "The slope of leaky_relu, or the alpha of elu.",
    }
    rules: ClassVar = Normalisation.rules | {
        "activation": "activation is leaky_relu, elu or identity",
        "invertible": "relu cannot be inverted: use leaky_relu, elu or identity, or batch_norm "
        "followed by relu",
        "activation_param": "activation_param is a finite number, above 0 for leaky_relu and elu",
    }

    def arguments(
        self,
        x: TensorT,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        running_mean: Tensor | None = None,
        running_var: Tensor | None = None,
        *,
        training: bool,
        momentum: float = 0.1,
        eps: float = 1e-5,
        activation: str = "leaky_relu",
        activation_param: float = 0.01,
        layout: str = "NCHW",
    ) -> Arguments:
        attrs = {"training": training, "momentum": momentum, "eps": eps, "layout": layout}
        attrs |= {"activation": activation, "activation_param": activation_param}
        return (x, weight, bias, running_mean, running_var), attrs

    def check(self, *infos: Any, activation: Any, activation_param: Any, **attrs: Any) -> Attrs:
        return self.check_shared(*infos, **attrs) | self.check_activation(
            activation, activation_param
        )

    def check_activation(self, activation: Any, parameter: Any) -> Attrs:
        is_relu = isinstance(activation, str) and activation.lower() == "relu"
        self.require(not is_relu, "invertible", activation=activation)
        activation = choice(self, "activation", activation, _ACTIVATIONS)
        parameter = finite_number(self, "activation_param", parameter)
        invertible = activation == "identity" or parameter > 0
        self.require(invertible, "activation_param", activation_param=parameter)
        return {"activation": activation, "activation_param": parameter}

    def forward(self, *arrays: Any, **attrs: Any) -> tuple[Any, ...]:
        call = once(_Activated, *arrays, **attrs)
        return call.y, *call.normalised.running()

    def backward(self, grad: Array, *arrays: Any, **attrs: Any) -> tuple[Any, ...]:
        call, weight = once(_Activated, *arrays, **attrs), arrays[1]
        dx, dscale, dbias = call.normalised.gradients(grad * once(call.slope, call.normalised.z))
        return dx, None if weight is None else np.where(weight < 0, -dscale, dscale), dbias

    def forward_error(self, p: Precision, y: Array, *arrays: Any, **attrs: Any) -> tuple[Any, ...]:
        call = once(_Activated, *arrays, **attrs)
        error = once(NormalisedError, p, call.normalised)
        return call.y_error(p, once(error.z)), *error.running()

    def backward_error(
        self, p: Precision, grad: Array, *arrays: Any, **attrs: Any
    ) -> tuple[Array, ...]:
        call = once(_Activated, *arrays, **attrs)
        n = call.normalised
        error = once(NormalisedError, p, n)
        z_error, slope = once(error.z), once(call.slope, n.z)
        recovered = call.inversion_error(p, z_error)
        dz_error = magnitude(grad) * call.slope_error(p, z_error) + p.flushed(grad) * finite(slope)
        # `z_error` holds the error of `unit` already, which `gradients` counts itself.
        unit_error = (recovered + 4 * p.u * (magnitude(n.z) + magnitude(n.bias))) / n.scale
        dx, dscale, dbias = error.gradients(
            grad * slope, dz_error, unit_error + 6 * p.u * error.spread
        )
        # An output that is not finite in its type cannot be inverted. Nor can an infinite bias be
        # taken off again, though ELU makes the output finite.
        lost = ~(np.abs(call.y) + z_error < p.max) | np.isinf(n.bias)
        channel = lost.any(n.axes, keepdims=True)
        # In training NaN reaches the whole channel by any route.
        poisoned = n.training & np.isnan(n.x).any(n.axes, keepdims=True)
        spoilt = channel & ~poisoned
        return (
            np.where(spoilt if n.training else lost, UNSPECIFIED, dx),
            np.where(spoilt.ravel(), UNSPECIFIED, dscale),
            np.where(channel.ravel(), UNSPECIFIED, dbias),
        )

    def forward_steps(self, *tensors: Any, **attrs: Any) -> Stepped:
        return _SteppedActivated(*tensors, **attrs).y

    def backward_steps(self, grad: Stepped, *tensors: Any, **attrs: Any) -> tuple[Stepped, ...]:
        call = _SteppedActivated(*tensors, **attrs)
        n, (dz, z) = call.normalised, call.inverted(grad)
        return n.gradients(dz, either(n.unit, (z - n.bias) * n.scale.reciprocal()))


class _Activated:
    """The normalisation and the activation of one call."""

    def __init__(
        self,
        x: Array,
        weight: Array | None,
        *others: Any,
        activation: str,
        activation_param: float,
        **attrs: Any,
    ) -> None:
        scale = None if weight is None else np.abs(weight) + attrs["eps"]
        self.normalised = Normalised(x, scale, *others, **attrs)
        self.is_elu = activation == "elu"
        self.parameter = 1.0 if activation == "identity" else activation_param
        self.activation = elu.OP if self.is_elu else leaky_relu.OP
        self.attrs = {"alpha" if self.is_elu else "slope": self.parameter}
        self.y = self.activation.forward(self.normalised.z, **self.attrs)

    def slope(self, z: Array) -> Array:
        return self.activation.slope(z, **self.attrs)

    def y_error(self, p: Precision, z_error: Array) -> Array:
        z = self.normalised.z
        steepest = np.where(z - z_error > 0, 1.0, self.slope(np.minimum(z + z_error, 0)))
        steepest = np.where(z + z_error > 0, np.maximum(steepest, 1.0), steepest)
        own = finite(self.activation.forward_error(p, self.y, z, **self.attrs))
        if self.is_elu:  # a `z` just above 0 may be computed or flushed onto the other side
            own = own + ((z > 0) & (z - z_error < p.tiny)) * self.parameter * p.fast.expm1(0.0)
        return np.where(np.isinf(z_error), UNSPECIFIED, finite(steepest) * z_error + own)

    def slope_error(self, p: Precision, z_error: Array) -> Array:
        z = finite(self.normalised.z)
        error = self.activation.slope_error(p, z, **self.attrs)
        if self.is_elu:
            low, high = np.minimum(z - z_error, 0), np.minimum(z + z_error, 0)
            error = error + self.slope(high) - self.slope(low)
        near_kink = np.abs(z) <= z_error + p.tiny / min(self.parameter, 1)
        return np.where(near_kink, np.maximum(error, abs(1 - self.parameter)) + 8 * p.u, error)

    def inversion_error(self, p: Precision, z_error: Array) -> Array:
        """How far `z` may be off when it is recovered from the stored `y`."""
        z = finite(self.normalised.z)
        own = self.activation.forward_error(p, self.y, z, **self.attrs)
        stored = finite(own) + (3 * p.u + p.saved_u) * magnitude(self.y) + p.tiny
        lowest = z - z_error
        if not self.is_elu:
            return np.asarray(stored / np.where(lowest > 0, 1.0, min(self.parameter, 1)))
        # Where ELU saturates, `y` says only that `z` is low: any finite clamp is right.
        share = stored / np.minimum(self.slope(lowest), 1)
        saturated = np.abs(z) - np.log(p.sum_tiny * p.sum_u)
        return np.where(lowest > 0, stored, np.where(share < 0.5, 2 * share, saturated))


class _SteppedActivated:
    """An `_Activated` as kernels compute it."""

    def __init__(
        self,
        x: Stepped,
        weight: Stepped | None,
        *others: Any,
        activation: str,
        activation_param: float,
        **attrs: Any,
    ) -> None:
        scale = None if weight is None else weight.through(np.abs(weight.value), 1) + attrs["eps"]
        self.normalised = SteppedNormalised(x, scale, *others, **attrs)
        self.is_elu = activation == "elu"
        self.parameter = 1.0 if activation == "identity" else activation_param
        self.z = z = self.normalised.z()
        self.near_kink = ~(np.abs(z.value) > 2 * z.reach + z.p.tiny / min(self.parameter, 1))
        negative = (z.exp(minus_one=True) if self.is_elu else z) * self.parameter
        self.y = self._by_side(z, negative)

    def _by_side(self, positive: Stepped, negative: Stepped) -> Stepped:
        """Nothing is known where rounding may change the side."""
        unknown = np.where(self.near_kink & (self.parameter != 1), np.nan, 0)
        return choose(self.z.value > 0, positive, negative).off_by(unknown)

    def inverted(self, grad: Stepped) -> tuple[Stepped, Stepped]:
        """The gradient before the activation, and `z` as it is recovered from `y`."""
        ratio = self.y * (1 / self.parameter)
        if not self.is_elu:
            return self._by_side(grad, grad * self.parameter), self._by_side(self.z, ratio)
        dz = elu.OP.backward_steps(grad, self.z, alpha=self.parameter)[0]
        dz = dz.off_by(self.near_kink * np.abs(grad.value) * 2 * self.z.reach)
        return self._by_side(dz, dz), self._by_side(self.z, (ratio + 1.0).log())


OP = InplaceAbn()
