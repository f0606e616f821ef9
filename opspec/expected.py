"""What a correct backend may return for one call: a value and a bound for every element."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np

from opspec.spec.dtypes import FORMATS, HALVES, Array, round_to, ulp, widen
from opspec.spec.op import Attrs, Op, describe
from opspec.spec.rounding import ROUNDS_ONCE, Precision, magnitude
from opspec.spec.sharing import once, sharing
from opspec.spec.steps import Stepped, given
from opspec.spec.whole import Excess, excess

_PIECE = 1 << 15
# With fewer elements in every input, errors have no room to average out.
_FEWEST_FOR_STEPS = 256


@dataclass(frozen=True)
class Expected:
    """A float64 `value`, and how far a result of type `dtype` may lie from it.

    A bound of 0 demands the exact value, and an infinite bound accepts anything. An integer or
    boolean result has one of those two, and its `value` keeps its own type.
    """

    value: Array
    bound: Array
    dtype: str
    nan_for_inf: bool = False
    # The errors of a kernel that rounds every step, worked out on demand.
    steps: Callable[[], Stepped | None] | None = field(default=None, repr=False, compare=False)
    # Every right answer, where a kernel has a choice. A changed copy must not inherit them.
    choices: Callable[[Array], Iterator["Expected"]] | None = field(
        default=None, init=False, repr=False, compare=False
    )

    def share_of_bound(self, actual: Array) -> Array:
        """Each element's error over its bound. Above 1 is a fault."""
        shares = self._share(actual)
        if self.choices is None or np.shape(actual) != self.value.shape or not (shares > 1).any():
            return shares
        with np.errstate(all="ignore"):
            others = (choice._share(actual) for choice in self.choices(actual))
            return np.asarray(reduce(np.minimum, others, next(others, shares)))

    def largest_share(self, actual: Array) -> float:
        """A piece at a time, as whole temporaries of a large tensor leave the cache."""
        if self.choices is not None or actual.size <= _PIECE:
            return float(self.share_of_bound(actual).max(initial=0))
        flat = [np.ravel(x) for x in (self.value, self.bound, actual)]
        pieces = ([x[n : n + _PIECE] for x in flat] for n in range(0, actual.size, _PIECE))
        return max(float(replace(self, value=v, bound=b)._share(x).max()) for v, b, x in pieces)

    def _share(self, actual: Array) -> Array:
        if self.dtype not in FORMATS:
            return np.where((actual == self.value) | np.isinf(self.bound), 0.0, np.inf)
        number = FORMATS[self.dtype]
        got = widen(actual)
        with np.errstate(all="ignore"):
            error = np.abs(got - self.value)
            if not np.isfinite(error).all():
                # An overflow stands for every value past the largest finite one.
                short = np.maximum(number.max - np.sign(got) * self.value, 0)
                error = np.where(np.isinf(got), short, error)
                agrees = (got == self.value) | (np.isnan(got) & np.isnan(self.value))
                if self.nan_for_inf:
                    agrees |= np.isnan(got) & np.isinf(self.value)
                error = np.where(agrees, 0.0, np.where(np.isnan(error), np.inf, error))
            # NaN stands for 0 / 0 or inf / inf here, and both pass.
            return np.asarray(np.fmax(error / self.bound, 0.0))

    def excess(self, actual: Array) -> Excess | None:
        """How a result of a half type is wrong as a whole, though each element may pass."""
        if self.steps is None and (self.dtype not in HALVES or actual.size < 2):
            return None
        with np.errstate(all="ignore"):
            return excess(widen(actual), self.value, self.bound, self.dtype, self.steps)

    @cached_property
    def proves_something(self) -> bool:
        """False when the bound is so wide that an answer with no right digit would pass."""
        if self.dtype not in FORMATS:
            return self.value.size == 0 or not np.isinf(self.bound).all()
        if self.value.size == 0 or self.bound.flat[0] <= abs(self.value.flat[0]) / 2 < np.inf:
            return True
        scale = max(magnitude(self.value).max() / 2, 4 * FORMATS[self.dtype].tiny)
        return bool(self.bound.min() <= scale)


def gradient_name(input_name: str) -> str:
    return f"grad_{input_name}"


def is_gradient(tensor_name: str) -> bool:
    return tensor_name.startswith("grad_")


def expect(
    op: Op,
    inputs: Sequence[Array | None],
    attrs: Attrs,
    grad: Array | None = None,
    accuracy: Sequence[str] = (),
) -> dict[str, Expected]:
    """The outputs of a valid call by name and, given the incoming `grad`, its gradients."""
    op = op.taking(len(inputs))
    inputs, attrs = op.completed(inputs, attrs)
    infos = [describe(array) for array in inputs]
    dtypes = {name: info.dtype for name, info in zip(op.inputs, infos, strict=True) if info}
    precision = Precision(op.working_dtype(infos), tuple(accuracy))
    result_dtype = op.result_dtype(*infos, **attrs)
    reference = _Reference(op, precision, dtypes, result_dtype, grad)
    arrays = [widen(array) for array in inputs]
    with np.errstate(all="ignore"), sharing():
        found = reference.outputs(arrays, attrs)
        if grad is not None and precision.dtype in FORMATS and result_dtype in FORMATS:
            found |= reference.gradients(arrays, attrs)
    largest = max(array.size for array in inputs if array is not None)
    if precision.dtype in HALVES and precision.u > precision.sum_u and largest >= _FEWEST_FOR_STEPS:
        steps = _Steps(op, precision, inputs, attrs, grad)
        for name in found.keys() & steps.names:
            found[name] = replace(found[name], steps=partial(steps.of, name))
    for name in found if hasattr(op, "choices") else ():
        object.__setattr__(found[name], "choices", partial(reference.choices, name, inputs, attrs))
    return found


@dataclass
class _Reference:
    """One call's op and dtypes, for inputs that are already widened."""

    op: Op
    precision: Precision
    dtypes: dict[str, str]
    result_dtype: str
    grad: Array | None

    def outputs(self, arrays: Sequence[Any], attrs: Attrs) -> dict[str, Expected]:
        op, precision, dtypes = self.op, self.precision, self.dtypes | {"y": self.result_dtype}
        values = op.name_outputs(once(op.forward, *arrays, **attrs))
        errors = op.name_outputs(once(op.forward_error, precision, values["y"], *arrays, **attrs))
        return {
            name: with_last_rounding(value, errors[name], dtypes[name], op.sums_terms, precision)
            for name, value in values.items()
            if value is not None
        }

    def gradients(self, arrays: Sequence[Any], attrs: Attrs) -> dict[str, Expected]:
        op, precision, incoming = self.op, self.precision, widen(self.grad)
        sums = op.sums_terms or op.gradient_sums_terms
        values = op.backward(incoming, *arrays, **attrs)
        errors = op.backward_error(precision, incoming, *arrays, **attrs)
        return {
            gradient_name(name): with_last_rounding(
                value, error, self.dtypes[name], sums, precision
            )
            for name, value, error in zip(op.differentiable, values, errors, strict=True)
            if value is not None
        }

    def choices(
        self, name: str, inputs: Sequence[Array | None], attrs: Attrs, actual: Array
    ) -> Iterator[Expected]:
        compute = self.gradients if is_gradient(name) else self.outputs
        arrays = map(widen, inputs)
        for choice in self.op.choices(self.precision, name, widen(actual), *arrays, **attrs):
            with sharing():
                found = compute(*choice)[name]
            yield found


@dataclass
class _Steps:
    """One call, followed step by step. Each pass is worked out once, if at all."""

    op: Op
    precision: Precision
    inputs: Sequence[Array | None]
    attrs: Attrs
    grad: Array | None

    @property
    def names(self) -> list[str]:
        forward, backward = (hasattr(self.op, f"{way}_steps") for way in ("forward", "backward"))
        return ["y"] * forward + [gradient_name(name) for name in self.op.differentiable] * backward

    def of(self, name: str) -> Stepped | None:
        return self._gradients[name] if is_gradient(name) else self._y

    def _given(self, *arrays: Array | None) -> list[Any]:
        return [
            given(self.precision, widen(array))
            if array is not None and array.dtype.name in FORMATS
            else array
            for array in arrays
        ]

    @cached_property
    def _y(self) -> Stepped:
        y: Stepped = self.op.forward_steps(*self._given(*self.inputs), **self.attrs)
        return y

    @cached_property
    def _gradients(self) -> dict[str, Stepped | None]:
        gradients = self.op.backward_steps(*self._given(self.grad, *self.inputs), **self.attrs)
        return dict(zip(map(gradient_name, self.op.differentiable), gradients, strict=True))


def with_last_rounding(
    value: Any, error: Any, dtype: str, is_sum: bool, precision: Precision
) -> Expected:
    """Add the last rounding, and the freedom to flush a subnormal result, to an op's error."""
    if dtype not in FORMATS:
        bound = np.where(np.isinf(error), np.inf, np.zeros(np.shape(value)))
        return Expected(np.asarray(value).astype(dtype), bound, dtype)
    number = FORMATS[dtype]
    value = np.asarray(value, dtype=np.float64)
    exact = np.equal(error, 0)
    any_exact = exact.any()
    if dtype == "float64":
        error = 2 * error  # the reference rounds as much as the backend does
    elif any_exact:
        stored = round_to(value, dtype).astype(np.float64)
        value = stored if exact.all() else np.where(exact, stored, value)
    size = np.abs(value)
    if exact.all():
        return Expected(
            value, np.asarray(number.tiny * ((size < number.tiny) & (size > 0))), dtype, is_sum
        )
    bound = np.asarray(size + error)
    may_flush = (size - error < number.tiny) & (bound > 0)
    # The extra 2^-10 covers a result that reaches a half type by way of float32.
    if ROUNDS_ONCE in precision.accuracy and dtype in HALVES:
        bound = np.asarray(ulp(bound, dtype) * ((bound > 0) * (1 + 2.0**-10) / 2))
    else:
        bound *= number.u * (1 + 2.0**-10)
    bound += error
    if any_exact:
        bound *= ~exact
    np.add(bound, number.tiny, out=bound, where=may_flush)
    if not np.isfinite(bound).all():
        bound = np.where(np.isfinite(value), bound, np.where(np.isinf(error), np.inf, 0.0))
        bound = np.where(np.isnan(bound), np.inf, bound)
    return Expected(value, bound, dtype, is_sum)
