"""The `numpy` backend: each op's reference, computed in float64 and rounded once."""

from collections.abc import Callable, Sequence
from functools import partial, partialmethod
from typing import Any

import numpy as np

from opspec.ops import OPS
from opspec.runtime.backend import Backend
from opspec.spec.dtypes import FLOATS, Array, round_to, widen
from opspec.spec.op import Op, describe


class NumpyBackend(Backend):
    name = "numpy"
    dtypes: tuple[str, ...] = FLOATS
    framework = "numpy"

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Another package's op, or its gradient."""
        op_name = name.removesuffix("_grad")
        if name.startswith("_") or op_name not in OPS:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return partial(_forward if name == op_name else _gradients, self, OPS[op_name])


def _stored(value: Any, dtype: str) -> Array:
    return np.asarray(round_to(value, dtype), order="C")


def _forward(_: Backend, op: Op, /, *given: Array | None, **attrs: Any) -> Any:
    op = op.taking(len(given))
    arrays, attrs = op.completed(given, attrs)
    with np.errstate(all="ignore"):
        y, *state = op.name_outputs(op.forward(*map(widen, arrays), **attrs)).values()
    y = _stored(y, op.result_dtype(*map(describe, arrays), **attrs))
    return (y, *_like_inputs(op, arrays, op.state, state)) if state else y


def _gradients(_: Backend, op: Op, grad: Array, /, *given: Array | None, **attrs: Any) -> Any:
    op = op.taking(len(given))
    arrays, attrs = op.completed(given, attrs)
    with np.errstate(all="ignore"):
        values = op.backward(widen(grad), *map(widen, arrays), **attrs)
    passed = [name for name in op.inputs[: len(given)] if name in op.differentiable]
    return _like_inputs(op, arrays, op.differentiable, values)[: len(passed)]


def _like_inputs(
    op: Op, arrays: Sequence[Any], names: Sequence[str], values: Sequence[Any]
) -> tuple[Array | None, ...]:
    return tuple(
        None if value is None else _stored(value, arrays[op.inputs.index(name)].dtype.name)
        for name, value in zip(names, values, strict=True)
    )


for _op in OPS.own.values():
    setattr(NumpyBackend, _op.name, partialmethod(_forward, _op))
    setattr(NumpyBackend, f"{_op.name}_grad", partialmethod(_gradients, _op))
