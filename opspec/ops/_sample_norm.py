"""What layer_norm, rms_norm and group_norm share: statistics that each sample has to itself."""

import math
from typing import Any, ClassVar, NamedTuple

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
from opspec.spec.attributes import is_int
from opspec.spec.dtypes import Array
from opspec.spec.inputs import Autocast
from opspec.spec.op import Attrs, Op, Shape, TensorInfo, same_size
from opspec.spec.rounding import UNSPECIFIED, Precision, magnitude
from opspec.spec.sharing import once
from opspec.spec.steps import Stepped


class Grouping(NamedTuple):
    """A shape for `x` in which both kinds of sum run over whole axes."""

    shape: tuple[int, ...]
    within: tuple[int, ...]  # the axes of one group, over which its statistics are taken
    across: tuple[int, ...]  # those that share a weight, over which its gradient is summed

    def parameters(self, *given: Any) -> tuple[Any, Any]:
        """The weight and the bias, to broadcast against `shape`. None for an absent one."""
        shape = [1 if axis in self.across else size for axis, size in enumerate(self.shape)]
        weight, bias = (None if one is None else one.reshape(shape) for one in (*given, None)[:2])
        return weight, bias


class SampleNorm(Op):
    """`unit * weight + bias`. The weight varies within a group, so backward applies it first."""

    centres: ClassVar[bool] = True
    autocast = Autocast.ACTIVATIONS
    sums_terms = True
    rules: ClassVar = EPS_RULE | {
        "parameter-dtype": "a parameter has the dtype of x, or float32 beside a half x"
    }

    def grouping(self, shape: Shape, **attrs: Any) -> Grouping:
        raise NotImplementedError

    def check_parameters(self, x: TensorInfo, others: Any, shape: Shape, **shown: Any) -> None:
        for name, info in zip(self.parameters, others, strict=True):
            if info is not None:
                fits = len(info.shape) == len(shape) and all(map(same_size, info.shape, shape))
                self.require(fits, "parameter-shape", x=x, **{name: info}, **shown)
                self.require(may_accompany(info, x), "parameter-dtype", x=x, **{name: info})

    def _parts(self, x: Array, *given: Any, **attrs: Any) -> tuple[Grouping, Any, Array, Array]:
        grouping = self.grouping(x.shape, **attrs)
        weight, bias = grouping.parameters(*given)
        n = Standardised(
            x.reshape(grouping.shape), grouping.within, attrs["eps"], None, self.centres
        )
        weight, bias = (
            np.ones(()) if weight is None else weight,
            np.zeros(()) if bias is None else bias,
        )
        return grouping, n, weight, bias

    def forward(self, x: Array, *given: Any, **attrs: Any) -> Array:
        _, n, weight, bias = once(self._parts, x, *given, **attrs)
        return np.reshape(n.unit * weight + bias, x.shape)

    def backward(self, grad: Array, x: Array, *given: Any, **attrs: Any) -> tuple[Any, ...]:
        grouping, n, weight, _ = once(self._parts, x, *given, **attrs)
        dz = grad.reshape(grouping.shape)
        sums = (dz * n.unit).sum(grouping.across), dz.sum(grouping.across)
        return _shaped((n.pulled_back(dz * weight)[0], *sums), (x, *given))

    def forward_error(self, p: Precision, y: Array, x: Array, *given: Any, **attrs: Any) -> Array:
        _, n, weight, bias = once(self._parts, x, *given, **attrs)
        return once(_Error, p, n).of_affine(weight, bias).reshape(x.shape)

    def backward_error(
        self, p: Precision, grad: Array, x: Array, *given: Any, **attrs: Any
    ) -> tuple[Any, ...]:
        grouping, n, weight, _ = once(self._parts, x, *given, **attrs)
        error, dz = once(_Error, p, n), grad.reshape(grouping.shape)
        scaled, lost = dz * weight, p.flushed(dz)
        scaled_error = lost * magnitude(weight) + magnitude(dz) * p.flushed(weight)
        if given[0] is not None:  # the product is rounded, and so is a weight of a wider type
            scaled_error += 2 * p.u * magnitude(scaled) + p.flushed(scaled)
        dx = error.of_dx(scaled, scaled_error)
        # Kernels group the terms differently, and an infinity then gives either sign or NaN.
        infinite = np.isinf(dz)
        dx = error.specified(dx, (infinite | np.isinf(weight)).any(n.axes, keepdims=True))
        if all(one is None for one in given):
            return _shaped((dx, None, None), (x, *given))
        dweight, dbias = error.of_group_sums(dz, lost, grouping.across)
        free = (infinite | error.free).any(grouping.across, keepdims=True)
        return _shaped((dx, np.where(free, UNSPECIFIED, dweight), dbias), (x, *given))

    def _stepped(self, x: Stepped, *given: Any, **attrs: Any) -> tuple[Grouping, Any]:
        grouping = self.grouping(x.value.shape, **attrs)
        tensors = x.reshape(grouping.shape), *grouping.parameters(*given)
        return grouping, SteppedStandardised(
            *tensors, grouping.within, attrs["eps"], centres=self.centres
        )

    def forward_steps(self, x: Stepped, *given: Any, **attrs: Any) -> Any:
        return self._stepped(x, *given, **attrs)[1].z().reshape(x.value.shape)

    def backward_steps(self, grad: Stepped, *tensors: Any, **attrs: Any) -> tuple[Any, ...]:
        grouping, n = self._stepped(*tensors, **attrs)
        dz = grad.reshape(grouping.shape)
        scaled = dz if tensors[1] is None else dz * n.scale
        dx = n.projected(scaled, n.unit, (scaled * n.unit).rounded()) * n.inverse_std
        dweight = (dz * n.unit).rounded().sum(grouping.across).rounded()
        values = [None if one is None else one.value for one in tensors]
        return _shaped((dx, dweight, dz.sum(grouping.across)), values)


class TrailingNorm(SampleNorm):
    """A norm over the axes from `axis` to the last."""

    attributes: ClassVar = {
        "axis": "The first of the axes that are normalised together. They run to the last.",
        **EPS_ATTRIBUTE,
    }
    rules: ClassVar = SampleNorm.rules | {
        "axis": "axis is an int that names an axis of x",
        "parameter-shape": "a parameter has the shape of the axes of x from axis on",
    }

    def check(self, x: TensorInfo, *others: Any, axis: Any, eps: Any) -> Attrs:
        self.check_floats(x=x)
        rank = len(x.shape)
        self.require(is_int(axis) and -rank <= axis < rank, "axis", x=x, axis=axis)
        self.check_parameters(x, others, x.shape[int(axis) :], axis=axis)
        return {"axis": int(axis) % rank, "eps": check_eps(self, eps)}

    def grouping(self, shape: Shape, **attrs: Any) -> Grouping:
        axis = attrs["axis"]
        return Grouping((math.prod(shape[:axis]), math.prod(shape[axis:])), (1,), (0,))


class _Error(StandardisedError):
    """A group has one mean and one deviation, so their errors cancel as the terms of a sum do."""

    def __init__(self, p: Precision, n: Standardised) -> None:
        super().__init__(p, n)
        # With an eps of 0, a variance that may round to 0 divides by nothing.
        self.free |= ~np.isfinite(self.relative_std) & ~np.isnan(n.var)

    def of_group_sums(
        self, dz: Array, dz_error: Array, axes: tuple[int, ...]
    ) -> tuple[Array, Array]:
        """The errors of the sums of `dz * unit` and of `dz` over `axes`."""
        n = self.of
        inner = tuple(axis for axis in axes if axis in n.axes)

        def total(terms: Array, doubt: Array) -> Array:
            return np.asarray(
                magnitude(terms.sum(inner, keepdims=True)) + doubt.sum(inner, keepdims=True)
            )

        common = self.relative_std * total(dz * n.unit, dz_error * magnitude(n.unit))
        common += self.shift * total(dz, dz_error)
        products, plain = self.of_sums(dz, dz_error, self.own, axes)
        return products + common.sum(axes, keepdims=True), plain

    def of_dx(self, dz: Array, dz_error: Array) -> Array:
        """The error of `(dz - level - unit * tilt) * inverse_std`, where those two are means."""
        n, size, unit = self.of, magnitude(dz), magnitude(self.of.unit)
        tilt_error, level_error = (e / n.count for e in self.of_group_sums(dz, dz_error, n.axes))
        tilt = magnitude(n.average(dz * n.unit))
        error = dz_error + (unit + self.unit) * tilt_error + 2 * self.unit * tilt
        terms = size + unit * tilt
        if n.centres:
            # Autodiff takes the mean of the other two terms, after they were rounded.
            error = error + level_error + 6 * self.p.u * n.average(terms)
            terms = terms + magnitude(n.average(dz))
        return np.asarray(self.inverse_std * (error + terms * (self.relative_std + 6 * self.p.u)))


def _shaped(gradients: Any, inputs: Any) -> tuple[Any, ...]:
    """Each gradient in its input's shape. rms_norm has no bias, so the last may be left over."""
    pairs = zip(gradients, inputs, strict=False)
    return tuple(None if like is None else found.reshape(like.shape) for found, like in pairs)
