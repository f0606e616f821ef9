"""What the activations share: a gradient that is the incoming one times a slope."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opspec.spec.argument_types import TensorT
from opspec.spec.dtypes import Array
from opspec.spec.op import Arguments, Op
from opspec.spec.rounding import Precision, magnitude
from opspec.spec.sharing import once


class Elementwise(Op):
    slope: Callable[..., Array]
    slope_error: Callable[..., Any]

    def _only_x(self, x: TensorT) -> Arguments:
        return (x,), {}

    arguments: Callable[..., Arguments] = _only_x

    def backward(self, grad: Array, x: Array, **attrs: Any) -> tuple[Array]:
        return (grad * once(self.slope, x, **attrs),)

    def backward_error(self, p: Precision, grad: Array, x: Array, **attrs: Any) -> tuple[Array]:
        return (p.slope_error(grad, once(self.slope, x, **attrs), self.slope_error(p, x, **attrs)),)


class SelfGated(Elementwise):
    """`x * gate(x)`, whose gradient autodiff takes as `grad * gate + (grad * x) * gate'`."""

    gradient_sums_terms = True

    def backward_error(self, p: Precision, grad: Array, x: Array, **attrs: Any) -> tuple[Array]:
        (error,) = super().backward_error(p, grad, x, **attrs)
        # Either term may be flushed before they are added.
        flushed = np.minimum(2 * p.tiny, magnitude(grad))
        return (p.unless_overflow(2 * magnitude(grad) * magnitude(x), error + flushed),)
