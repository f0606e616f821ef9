from typing import ClassVar

import numpy as np

from opspec.ops.softmax import Softmax, has_infinite_maximum, shifted, stepped_terms
from opspec.spec.dtypes import Array
from opspec.spec.rounding import UNSPECIFIED, Precision, finite, magnitude
from opspec.spec.sharing import once
from opspec.spec.steps import Stepped, choose, either


class LogSoftmax(Softmax):
    """`x - log(sum(exp(x)))` along `axis`.

    Adding a constant to a row costs no accuracy. The result stays finite where the probability
    underflows, and -inf gives -inf. A backend gets `axis` counted from the front. Unspecified: a
    row whose maximum is infinite, or whose incoming gradient holds an infinity.
    """

    name = "log_softmax"
    attributes: ClassVar = {"axis": "The axis along which the results' exponentials add up to 1."}

    def forward(self, x: Array, *, axis: int) -> Array:
        centred = shifted(x, axis)
        return np.asarray(centred - np.log(np.exp(centred).sum(axis, keepdims=True)))

    def backward(self, grad: Array, x: Array, *, axis: int) -> tuple[Array]:
        y = once(self.forward, x, axis=axis)
        return (grad - np.exp(y) * grad.sum(axis, keepdims=True),)

    def forward_error(self, p: Precision, y: Array, x: Array, *, axis: int) -> Array:
        share = finite(np.exp(y))
        # The relative error of the sum is the absolute error of its logarithm.
        centred = shifted(x, axis)
        term = p.exp_error + 3 * p.u * magnitude(centred) + p.fast.exp(centred)
        total = (share * term).sum(axis, keepdims=True) + p.sum_error(share, [axis]) + p.u
        total = total + p.fast.log(max(x.shape[axis], 1))
        # `x - max` and the logarithm have one sign, so neither is larger than the result. The last
        # term admits the logarithm of a rounded probability.
        error = total + (p.exp_error + 3 * p.u) * magnitude(y) + (p.exp_error + 2 * p.u)
        return np.where(has_infinite_maximum(x, axis), UNSPECIFIED, error)

    def backward_error(self, p: Precision, grad: Array, x: Array, *, axis: int) -> tuple[Array]:
        y = once(self.forward, x, axis=axis)
        share, size = finite(np.exp(y)), magnitude(grad)
        # The probability is the exponential of the stored result, whose argument is rounded again.
        drift = finite(once(self.forward_error, p, y, x, axis=axis))
        drift = drift + (p.saved_u + 2 * p.u) * magnitude(y)
        relative = p.exp_error + p.fast.exp(y) - np.expm1(-drift)
        share_error = finite(np.exp(y + drift) * relative) + p.tiny
        total = magnitude(grad.sum(axis, keepdims=True))
        # Autodiff through the probabilities divides each term by its own, and multiplies it back.
        total_error = (2 * p.u * size + p.flushed(grad)).sum(axis, keepdims=True)
        total_error = total_error + p.sum_error(grad, [axis])
        error = share_error * (total + total_error) + share * (total_error + 3 * p.u * total)
        error = error + 3 * p.u * size + p.flushed(grad) + p.flushed(share * total)
        free = has_infinite_maximum(x, axis) | np.isinf(grad).any(axis, keepdims=True)
        return (np.where(free, UNSPECIFIED, error),)

    def forward_steps(self, x: Stepped, *, axis: int) -> Stepped:
        centred, terms, total = stepped_terms(x, axis)
        # An error of a term returns in the total, where it cancels.
        direct, share = centred - total.log().apart(), terms * total.apart().reciprocal()
        return choose(share.value > 2 * x.p.tiny, either(direct, share.log()), direct)

    def backward_steps(self, grad: Stepped, x: Stepped, *, axis: int) -> tuple[Stepped]:
        share = choose(
            x.value == -np.inf, Stepped(x.p, 0.0), self.forward_steps(x, axis=axis).exp()
        )
        # Two more roundings of each term admit autodiff through the probabilities.
        terms = grad.rounded(even_if_exact=True).rounded()
        return ((terms - share * terms.sum([axis])).rounded(),)


OP = LogSoftmax()
