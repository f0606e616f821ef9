"""A weight's gradient is a long sum, whose terms carry the rounding of a whole backward pass.

Frameworks add such terms up in a half type. While that moves the sum no further than the terms'
own errors can, it changes no result beyond rounding.
"""

import math
from collections.abc import Sequence

import numpy as np

from opspec.expected import gradient_name
from opspec.ops import OPS
from opspec.spec.dtypes import FORMATS, Array, widen
from opspec.trace.calls import Link, Node
from opspec_conformance.causes.narrow_sums import NARROW
from opspec_conformance.compare.replayed.model import Model
from opspec_conformance.engine.assess import Assessor
from opspec_conformance.engine.outcome import Outcome

# The roundings in a term: at least its two factors', and several once it is some layers deep.
# Only an error that is known to come from a narrow sum is held to the second.
_FEWEST, _USUAL = 2, 8


def is_within_its_terms(
    model: Model, node: Node, outcome: Outcome, accuracy: Sequence[str]
) -> bool:
    feeds = {gradient_name(name): link for name, link in (node.arguments or node.feeds).items()}
    tensors = [fault.tensor for fault in outcome.faults]
    if not tensors or not all(x in feeds and _is_summed(model, node, feeds[x]) for x in tensors):
        return False
    if any(node.outputs[x].info != feeds[x].stored.info for x in tensors):
        return False
    roundings = max(_roundings(model, node, tensor) for tensor in tensors)
    if not _FEWEST < roundings <= _USUAL:
        return roundings <= _FEWEST
    actual = {name: model.side.load(node.outputs[name]) for name in tensors}
    assessor = Assessor(model.side.trace.call(node), accept=[NARROW.id])
    return not assessor.assess(actual, accuracy, diagnose=False).is_bad


def _is_summed(model: Model, node: Node, link: Link) -> bool:
    """A weight, or an operand that was broadcast."""
    is_smaller = math.prod(link.stored.shape) < math.prod(node.outputs["y"].shape)
    is_weight = model.program.symbols[link] not in model.varying
    return is_weight or (is_smaller and node.op not in OPS and not node.arguments)


def _roundings(model: Model, node: Node, tensor: str) -> float:
    """The gradient's largest error, in roundings of the sum of its terms' magnitudes."""
    call = model.side.trace.call(node)
    if call.grad is None:
        return math.inf
    op, grad, inputs = call.op, widen(call.grad), [widen(x) for x in call.inputs]
    number = [*map(gradient_name, op.differentiable)].index(tensor)

    def result(arrays: list[Array]) -> Array:
        return np.asarray(op.name_outputs(op.forward(*arrays, **call.attrs))["y"])

    with np.errstate(all="ignore"):
        named = zip(op.inputs, inputs, strict=True)
        moved = [x + 2.0**-10 if name == op.differentiable[number] else x for name, x in named]
        aligned = np.abs(grad) * np.sign(result(moved) - result(inputs))
        right, terms = (op.backward(x, *inputs, **call.attrs)[number] for x in (grad, aligned))
        off = np.abs(widen(model.side.load(node.outputs[tensor])) - right)
        shares = np.where(off == 0, 0.0, off / np.abs(terms)) / FORMATS[call.grad.dtype.name].u
    return float(np.nan_to_num(shares, nan=math.inf).max(initial=0))
