"""What several ops use."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, SupportsInt

import numpy as np
import paddle
from paddle import Tensor

from opspec.adapter_kit.bindings import Kernel, correction
from opspec.spec.dtypes import FLOATS, HALVES
from opspec.spec.op import Op, Shape
from opspec.spec.windows import Padding
from opspec_paddle.backend.arrays import PADDLE, describe, dtype_name


def _floating(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [t for t in tensors if t is not None and dtype_name(t) in FLOATS]


@correction
def half_in_float32(kernel: Kernel, /, *tensors: Tensor | None, **attrs: Any) -> Tensor:
    """On the CPU, float16 and bfloat16 have almost no kernels."""
    for tensor in tensors:
        if tensor is not None and dtype_name(tensor) in HALVES:
            return PADDLE.like(kernel(*map(PADDLE.widen, tensors), **attrs), tensor)
    return kernel(*tensors, **attrs)


def filled(shape: Shape, fill: float, *tensors: Tensor | None) -> Tensor:
    """A constant that autograd sees as a function of the tensors, whatever values they hold."""
    floating = _floating(tensors)
    zero = paddle.add_n([tensor.flatten()[:0].sum() for tensor in floating])
    return paddle.full(shape, fill, floating[0].dtype) + zero


def unless_empty(op: Op, kernel: Kernel, /, *tensors: Tensor | None, **attrs: Any) -> Tensor:
    """The corrections' reductions would fail on an empty tensor.

    With no element to compute from, the result is the op's `value`, as in `pad`, or else NaN.
    """
    op, infos = op.taking(len(tensors)), [None if t is None else describe(t) for t in tensors]
    shape = op.shape(*infos, **attrs)
    empty = [0 in tensors[op.inputs.index(name)].shape for name in op.activations]  # type: ignore[union-attr]
    if 0 in shape or (empty and all(empty)):
        return filled(shape, attrs.get("value", math.nan), *tensors)
    return kernel(*tensors, **attrs)


def stock_padding(padding: Padding) -> str | list[int]:
    if padding.name in ("same", "valid"):
        return padding.name.upper()
    (top, bottom), (left, right) = padding
    return [top, left] if (top, left) == (bottom, right) else [top, bottom, left, right]


def seen_padding(amounts: Any, algorithm: str) -> object:
    if algorithm != "EXPLICIT":
        return algorithm
    return (amounts[:2], amounts[2:]) if len(amounts) == 4 else amounts


def as_received(value: float, x: Tensor) -> float:
    """Kernels take scalars as float32, which only a float64 bound is tight enough to notice."""
    return float(np.float32(value)) if x.dtype == paddle.float64 else value


def ints(values: Iterable[SupportsInt]) -> list[int]:
    return [int(value) for value in values]
