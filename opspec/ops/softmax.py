from typing import Any, ClassVar

import numpy as np

from opspec.spec.argument_types import Int, TensorT
from opspec.spec.attributes import is_int
from opspec.spec.dtypes import Array
from opspec.spec.op import Arguments, Attrs, Op, TensorInfo
from opspec.spec.rounding import UNSPECIFIED, Precision, finite, magnitude
from opspec.spec.sharing import once
from opspec.spec.steps import Stepped, choose, either


class Softmax(Op):
    """`exp(x) / sum(exp(x))` along `axis`.

    Adding a constant to a row costs no accuracy, and -inf gives 0. A backend gets `axis` counted
    from the front. Unspecified: a row whose maximum is infinite, or whose incoming gradient holds
    an infinity.
    """

    name = "softmax"
    attributes: ClassVar = {"axis": "The axis along which the results add up to 1."}
    rules: ClassVar = {"axis": "axis is an int that names an axis of x"}

    def arguments(self, x: TensorT, *, axis: Int = -1) -> Arguments:
        return (x,), {"axis": axis}

    def check(self, x: TensorInfo, *, axis: Any) -> Attrs:
        self.check_floats(x=x)
        rank = len(x.shape)
        self.require(is_int(axis) and -rank <= axis < rank, "axis", x=x, axis=axis)
        return {"axis": int(axis) % rank}

    def forward(self, x: Array, *, axis: int) -> Array:
        terms = np.exp(shifted(x, axis))
        return np.asarray(terms / terms.sum(axis, keepdims=True))

    def backward(self, grad: Array, x: Array, *, axis: int) -> tuple[Array]:
        y = once(self.forward, x, axis=axis)
        return (y * (grad - (grad * y).sum(axis, keepdims=True)),)

    def forward_error(self, p: Precision, y: Array, x: Array, *, axis: int) -> Array:
        term, total = relative_errors(p, y, x, axis)
        error = finite(y * (term + total)) + p.sum_tiny  # `exp` may bottom out in the subnormals
        return np.where(has_infinite_maximum(x, axis), UNSPECIFIED, error)

    def backward_error(self, p: Precision, grad: Array, x: Array, *, axis: int) -> tuple[Array]:
        y = once(self.forward, x, axis=axis)
        stored = finite(once(self.forward_error, p, y, x, axis=axis))
        stored = stored + p.saved_u * finite(y) + p.tiny
        y, size = finite(y), magnitude(grad)
        weighted = (size * y).sum(axis, keepdims=True)
        weighted_error = (size * stored + p.flushed(grad) * y).sum(axis, keepdims=True)
        weighted_error += p.sum_error(grad * y, [axis]) + 2 * p.u * weighted
        error = (stored + 3 * p.u * y) * (size + weighted) + y * (weighted_error + p.flushed(grad))
        free = has_infinite_maximum(x, axis) | np.isinf(grad).any(axis, keepdims=True)
        return (np.where(free, UNSPECIFIED, error),)

    def forward_steps(self, x: Stepped, *, axis: int) -> Stepped:
        centred, terms, total = stepped_terms(x, axis)
        # An error of a term returns in the total, where it cancels.
        return either(terms * total.apart().reciprocal(), (centred - total.log().apart()).exp())

    def backward_steps(self, grad: Stepped, x: Stepped, *, axis: int) -> tuple[Stepped]:
        y = self.forward_steps(x, axis=axis)
        weighted = grad * y
        total = weighted.sum([axis])
        return (either(y * (grad - total), weighted - y * total).rounded(),)


def stepped_terms(x: Stepped, axis: int) -> tuple[Stepped, Stepped, Stepped]:
    """`x - max`, its exponentials and their sum. Masked elements add nothing."""
    peak = Stepped(x.p, x.value.max(axis, keepdims=True))
    centred = x - peak
    terms = choose(x.value == -np.inf, Stepped(x.p, 0.0), centred.exp())
    return centred, terms, terms.sum([axis])


def shifted(x: Array, axis: int) -> Array:
    return np.asarray(x - x.max(axis, keepdims=True, initial=-np.inf))


def has_infinite_maximum(x: Array, axis: int) -> Array:
    return np.asarray(np.isinf(x.max(axis, keepdims=True, initial=-np.inf)))


def relative_errors(p: Precision, y: Array, x: Array, axis: int) -> tuple[Array, Array]:
    """The relative errors of each `exp(x - max)` and of their sum."""
    count = x.shape[axis]
    # log(count) admits the route through log-softmax, which rounds log(sum) too.
    exponent = magnitude(shifted(x, axis)) + np.log(max(count, 1))
    term = p.exp_error + 3 * p.u * exponent + p.fast.exp(exponent)
    total = finite(y * term).sum(axis, keepdims=True) + p.sum_error(y, [axis]) + 3 * p.u
    return term, total + p.fast.division + p.fast.log(max(count, 1))


OP = Softmax()
