from typing import Any, ClassVar

import numpy as np

from opspec.ops import softmax
from opspec.spec.argument_types import Tensor, TensorT
from opspec.spec.dtypes import INTEGERS, Array
from opspec.spec.inputs import Input, Role
from opspec.spec.op import Arguments, Attrs, Op, Shape, TensorInfo, same_size
from opspec.spec.rounding import UNSPECIFIED, Precision, finite, magnitude
from opspec.spec.steps import Stepped, choose, either


class CrossEntropy(Op):
    """The mean over the batch of `-log(softmax(logits)[label])`, as a scalar.

    Adding a constant to a row costs no accuracy. A label out of range is refused, or gives NaN
    inside a traced graph. Unspecified: the loss of an empty batch, and a row whose maximum is
    infinite.
    """

    name = "cross_entropy"
    takes = (
        Input("logits", "The scores, as (batch, classes)."),
        Input("labels", "Each row's class, as an integer from 0.", Role.INDEX),
    )
    sums_terms = True
    rules: ClassVar = {
        "logits": "logits is (batch, classes) with at least one class",
        "labels": "labels holds one integer for each row of logits",
        "label-range": "every label is at least 0 and below the number of classes",
    }

    def arguments(self, logits: TensorT, labels: Tensor) -> Arguments:
        return (logits, labels), {}

    def check(self, logits: TensorInfo, labels: TensorInfo) -> Attrs:
        self.check_floats(logits=logits)
        self.require(len(logits.shape) == 2 and logits.shape[1] != 0, "logits", logits=logits)
        matches = len(labels.shape) == 1 and same_size(labels.shape[0], logits.shape[0])
        self.require(matches and labels.dtype in INTEGERS, "labels", logits=logits, labels=labels)
        return {}

    def check_values(self, *tensors: Any) -> None:
        logits, labels = tensors
        if labels.shape[0] == 0:
            return
        values = labels.tolist()
        for label in (min(values), max(values)):
            classes = logits.shape[1]
            self.require(0 <= label < classes, "label-range", label=label, classes=classes)

    def shape(self, logits: TensorInfo, labels: TensorInfo) -> Shape:
        return ()

    def forward(self, logits: Array, labels: Array) -> Array:
        return np.asarray(_row_losses(logits, labels).sum() / len(labels))

    def backward(self, grad: Array, logits: Array, labels: Array) -> tuple[Array]:
        slope = softmax.OP.forward(logits, axis=1) - _one_hot(logits, labels)
        return (slope * (grad / len(labels)),)

    def forward_error(self, p: Precision, y: Array, logits: Array, labels: Array) -> Any:
        if len(labels) == 0 or softmax.has_infinite_maximum(logits, 1).any():
            return UNSPECIFIED
        losses = _row_losses(logits, labels)
        _, total = softmax.relative_errors(p, softmax.OP.forward(logits, axis=1), logits, 1)
        # The relative error of the sum is the absolute error of its logarithm.
        rows = total.sum() + (p.exp_error + 3 * p.u + p.fast.division) * magnitude(losses).sum()
        return (rows + p.sum_error(losses, [0])[0]) / len(labels)

    def backward_error(
        self, p: Precision, grad: Array, logits: Array, labels: Array
    ) -> tuple[Array]:
        y, hot = softmax.OP.forward(logits, axis=1), _one_hot(logits, labels)
        error = softmax.OP.forward_error(p, y, logits, axis=1)
        error = error + (4 * p.u + p.fast.division) * (finite(y) + hot)
        slope_error = p.slope_error(grad / len(labels), finite(y) - hot, error + p.tiny)
        return (np.where(np.isinf(error), UNSPECIFIED, slope_error),)

    def forward_steps(self, logits: Stepped, labels: Array) -> Stepped:
        centred, _, total = softmax.stepped_terms(logits, 1)
        picked = choose(_one_hot(logits.value, labels), centred, Stepped(logits.p, 0.0)).sum([1])
        by_logarithm = total.log() - picked
        # The logarithm of a rounded probability has two more roundings, as absolute errors.
        probability = by_logarithm.through(np.exp(-by_logarithm.value), 0).apart()
        lost = probability.rounded().rounded().through(0.0, 1 / probability.value)
        lost = choose(probability.value > logits.p.tiny, lost, Stepped(logits.p, 0.0))
        return by_logarithm.plus_unrounded(lost).mean([0, 1]).reshape(())

    def backward_steps(self, grad: Stepped, logits: Stepped, labels: Array) -> tuple[Stepped]:
        y, share = softmax.OP.forward_steps(logits, axis=1), grad * (1 / len(labels))
        scaled = y * share
        labelled = either((y + -1.0) * share, scaled - share)
        return (choose(_one_hot(logits.value, labels), labelled, scaled).rounded(),)


def _one_hot(logits: Array, labels: Array) -> Array:
    return np.asarray(np.arange(logits.shape[1]) == labels[:, None])


def _row_losses(logits: Array, labels: Array) -> Array:
    shifted = softmax.shifted(logits, 1)
    return np.asarray(np.log(np.exp(shifted).sum(1)) - shifted[np.arange(len(labels)), labels])


OP = CrossEntropy()
