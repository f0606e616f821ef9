from typing import Any, ClassVar

from opspec.ops._normalisation import Normalisation, Normalised, NormalisedError, SteppedNormalised
from opspec.spec.argument_types import Tensor, TensorT
from opspec.spec.attributes import flag
from opspec.spec.dtypes import Array
from opspec.spec.op import Arguments, Attrs
from opspec.spec.rounding import Precision
from opspec.spec.sharing import once
from opspec.spec.steps import Stepped


class BatchNorm(Normalisation):
    """`(x - mean) / sqrt(var + eps) * weight + bias` for each channel, for rank 2 to 5.

    Returns `(y, running_mean, running_var)` as new values, None where none came in. Training uses
    the batch's mean and biased variance, and stores `(1 - momentum) * old + momentum * batch`;
    `unbiased` multiplies the stored variance by `n / (n - 1)`. Eval mode uses the running
    statistics and may return the same objects. Per-channel inputs may be float32 beside a half
    `x`. Unspecified: in training, a channel that holds an infinity.
    """

    name = "batch_norm"
    attributes: ClassVar = Normalisation.attributes | {
        "unbiased": "Whether the running variance takes the batch's unbiased one."
    }
    rules: ClassVar = Normalisation.rules | {"unbiased": "unbiased is True or False"}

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
        unbiased: bool = True,
        layout: str = "NCHW",
    ) -> Arguments:
        attrs = {"training": training, "momentum": momentum, "eps": eps, "layout": layout}
        return (x, weight, bias, running_mean, running_var), attrs | {"unbiased": unbiased}

    def check(self, *infos: Any, unbiased: Any, **attrs: Any) -> Attrs:
        return self.check_shared(*infos, **attrs) | {"unbiased": flag(self, "unbiased", unbiased)}

    def forward(self, *arrays: Any, **attrs: Any) -> tuple[Any, ...]:
        normalised = once(Normalised, *arrays, **attrs)
        return normalised.z, *normalised.running()

    def backward(self, grad: Array, *arrays: Any, **attrs: Any) -> tuple[Any, ...]:
        return once(Normalised, *arrays, **attrs).gradients(grad)

    def forward_error(self, p: Precision, y: Array, *arrays: Any, **attrs: Any) -> tuple[Any, ...]:
        error = once(NormalisedError, p, once(Normalised, *arrays, **attrs))
        return error.z(), *error.running()

    def backward_error(
        self, p: Precision, grad: Array, *arrays: Any, **attrs: Any
    ) -> tuple[Array, ...]:
        error = once(NormalisedError, p, once(Normalised, *arrays, **attrs))
        return error.gradients(grad, p.flushed(grad))

    def forward_steps(self, *tensors: Any, **attrs: Any) -> Stepped:
        return SteppedNormalised(*tensors, **attrs).z()

    def backward_steps(self, grad: Stepped, *tensors: Any, **attrs: Any) -> tuple[Stepped, ...]:
        normalised = SteppedNormalised(*tensors, **attrs)
        return normalised.gradients(grad, normalised.unit)


OP = BatchNorm()
