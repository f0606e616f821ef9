"""Other ways to compute embedding and concat."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from opspec.spec.call import Call
from opspec.spec.dtypes import Array, widen
from opspec_conformance.causes.cause import Cause
from opspec_conformance.causes.narrow_sums import Adder, OtherOrder, narrow_sums
from opspec_conformance.causes.theory import (
    Expect,
    Prediction,
    Tensors,
    Theory,
    evaluate,
    formula,
    rewrite,
)

_ZEROED = Cause("padding-row-zeroed", "the padding index gives zeros, whatever its row holds", True)
_OVERWRITTEN = Cause("repeats-overwritten", "a row that is used again keeps only one gradient")
_AVERAGED = Cause("repeats-averaged", "a row's gradient is divided by its number of uses", True)
_NARROW_INDEX = Cause("narrow-index", "an index passes through a type that cannot hold it")
_REVERSED = Cause("order-reversed", "the tensors are joined last to first")


def _padding_zeroed(call: Call) -> Call | None:
    if (row := call.attrs["padding_index"]) is None:
        return None
    weight = call.named["weight"].copy()
    weight[row] = 0
    return call.with_tensors(weight=weight)


def _one_use(order: int, call: Call) -> Call | None:
    """The gradients of all but the first use of each row, or the last, are lost."""
    if call.grad is None:
        return None
    indices = call.named["indices"]
    kept = np.zeros(indices.size, bool)
    kept[::order][np.unique(indices.ravel()[::order], return_index=True)[1]] = True
    grad = np.where(kept.reshape(*indices.shape, 1), call.grad, np.zeros((), call.grad.dtype))
    return None if kept.all() else call.with_tensors(grad=grad)


def _averaged(call: Call) -> Tensors | None:
    if call.grad is None:
        return None
    uses = np.bincount(call.named["indices"].ravel(), minlength=len(call.named["weight"]))
    return {"grad_weight": evaluate(call)["grad_weight"] / np.maximum(uses, 1)[:, None]}


def _narrow_index(through: Callable[[Array], Array], call: Call) -> Call | None:
    indices = call.named["indices"]
    narrowed = np.minimum(through(indices).astype(np.float64), len(call.named["weight"]) - 1)
    if (narrowed == indices).all():
        return None
    return call.with_tensors(indices=np.asarray(narrowed).astype(indices.dtype))


def _added_in_order(call: Call, adder: Adder, actual: Tensors) -> dict[str, Array]:
    if call.grad is None or (adder.block, adder.rounds_terms) != (1, True):
        raise OtherOrder
    table = np.zeros_like(call.named["weight"])
    np.add.at(table, call.named["indices"], call.grad)
    if (row := call.attrs["padding_index"]) is not None:
        table[row] = 0
    return {"grad_weight": widen(table)}


def _reversed(call: Call, actual: Tensors, expect: Expect) -> Prediction | None:
    if "y" not in actual:
        return None
    return expect(call) | {"y": expect(replace(call, inputs=call.inputs[::-1], grad=None))["y"]}


_INDEX_TYPES: tuple[Callable[[Array], Array], ...] = (
    lambda indices: indices.astype(np.uint8),
    lambda indices: indices.astype(np.uint16),
    lambda indices: indices.astype(np.float16),
)
BY_OP = {
    "embedding": (
        rewrite(_ZEROED, _padding_zeroed),
        *(rewrite(_OVERWRITTEN, partial(_one_use, order)) for order in (-1, 1)),
        formula(_AVERAGED, _averaged),
        *(rewrite(_NARROW_INDEX, partial(_narrow_index, through)) for through in _INDEX_TYPES),
        *narrow_sums(_added_in_order),
    ),
    "concat": (Theory(_REVERSED, _reversed),),
}
