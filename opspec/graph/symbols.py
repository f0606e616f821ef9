"""A value in a graph: its shape and dtype, and the call that makes it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opspec.primitives import find
from opspec.spec.dtypes import FLOATS, Array, name_of, numpy_dtype
from opspec.spec.op import Attrs, Op, TensorInfo


@dataclass(eq=False, repr=False)
class Symbol:
    """With no `op` it is a leaf: a constant if it has an `array`, and else an input."""

    info: TensorInfo
    op: Op | None = None
    inputs: tuple["Symbol | None", ...] = ()
    attrs: Attrs = field(default_factory=dict)
    array: Array | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.info.shape

    @property
    def ndim(self) -> int:
        return len(self.info.shape)

    @property
    def dtype(self) -> str:
        return self.info.dtype

    def __repr__(self) -> str:
        return f"<{self.op.name if self.op else 'leaf'} {self.dtype}{list(self.shape)}>"


def constant(value: Any, dtype: str | None = None) -> Symbol:
    with np.errstate(all="ignore"):
        array = np.asarray(value) if dtype is None else np.asarray(value).astype(numpy_dtype(dtype))
    return Symbol(TensorInfo(array.shape, name_of(array.dtype)), array=array)


def apply(name: str, /, *args: Any, **kwargs: Any) -> Symbol:
    """The result `y` of an op or a primitive, from its public arguments. Raises `SpecError`.

    A Python number in a tensor's place keeps its digits beside floating tensors, as a float64 of
    rank 0. Beside integers and booleans it takes their dtype.
    """
    op = find(name)
    tensors, attrs = op.arguments(*args, **kwargs)
    op = op.taking(len(tensors))
    named = zip(op.inputs, tensors, strict=True)
    dtypes = [x.dtype for key, x in named if isinstance(x, Symbol) and key not in op.indices]
    number = dtypes[0] if dtypes and dtypes[0] not in FLOATS else "float64"
    inputs = tuple(
        x if x is None or isinstance(x, Symbol) else constant(x, number) for x in tensors
    )
    for key, tensor in zip(op.inputs, inputs, strict=True):
        op.require(tensor is not None or key in op.optional, "tensor", **{key: None})
    infos = [None if x is None else x.info for x in inputs]
    attrs = op.check(*infos, **attrs)
    return Symbol(op.results(infos, attrs)["y"], op, inputs, attrs)


def in_order(
    results: Iterable[Symbol], is_given: Callable[[Symbol], bool] = lambda _: False
) -> list[Symbol]:
    """All that `results` depend on, each after its inputs, going no further back than is given."""
    done: dict[Symbol, None] = {}
    pending = list(results)[::-1]
    while pending:  # no recursion, as a recurrent layer is thousands of calls deep
        symbol = pending[-1]
        inputs = () if symbol in done or is_given(symbol) else symbol.inputs
        if missing := [x for x in inputs if x is not None and x not in done]:
            pending += missing[::-1]
        else:
            done[pending.pop()] = None
    return list(done)
