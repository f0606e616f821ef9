"""The values that a failure comes down to: for an elementwise op, those of one element."""

from dataclasses import replace

import numpy as np

from opspec.ops._elementwise import Elementwise
from opspec.ops.add import Add
from opspec.spec.call import Call
from opspec.spec.dtypes import widen
from opspec_conformance.engine.outcome import Outcome

_SHOWN_VALUES = 24


def worst_element(call: Call, outcome: Outcome) -> tuple[int, ...] | None:
    """Its position, if the op is elementwise and the call has others."""
    if not (isinstance(call.op, (Elementwise, Add)) and outcome.faults):
        return None
    fault = outcome.faults[0]
    return fault.position if fault.position and fault.size > 1 else None


def only(call: Call, position: tuple[int, ...]) -> Call:
    tensors = {name: np.array([array[position]]) for name, array in call.tensors.items()}
    return replace(call.with_tensors(**tensors), views={})


def shown_values(call: Call, outcome: Outcome) -> list[str]:
    """The inputs of the worst element if the op is elementwise, or else those that are short."""
    tensors = call.tensors if outcome.fails_backward else call.named
    digits = 17 if call.dtype == "float64" else 9
    if position := worst_element(call, outcome):
        return [
            f"{k}{list(position)} = {widen(x)[position]:.{digits}g}" for k, x in tensors.items()
        ]
    return [
        f"{name} = [{', '.join(f'{value:.{digits}g}' for value in np.ravel(widen(array)))}]"
        for name, array in tensors.items()
        if array.size <= _SHOWN_VALUES
    ]
