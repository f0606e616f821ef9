"""Paddle's spelling of the functions that the composed ops need, for Tensors and Values."""

import math
from typing import Any

import paddle

from opspec.adapter_kit.composed import Arrays


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("paddle.")


def _cast(x: Any, name: str) -> Any:
    if dtype_name(x) == name:
        return x
    # Paddle turns some float32 values far below float16's range into about 1e-4. These exact
    # scalings underflow them to 0 first: on the way down, or for a gradient on the way back.
    if name == "float16":
        return paddle.cast(x * 2.0**-111 * 2.0**111, name)
    wide = paddle.cast(x, name)
    return wide * 2.0**111 * 2.0**-111 if dtype_name(x) == "float16" else wide


def _sum(x: Any, axes: tuple[int, ...]) -> Any:
    # Paddle adds one term after another, which loses digits on a long float32 axis.
    return _cast(_cast(x, "float64").sum(list(axes)), dtype_name(x))


def zero_from(*tensors: Any) -> Any:
    """A 0 that autograd sees as a function of the tensors, whatever values they hold."""
    return paddle.add_n([t.flatten()[:0].sum() for t in tensors if t is not None])


def _count(x: Any, axes: tuple[int, ...]) -> Any:
    count = paddle.full([], math.prod(abs(x.shape[axis]) for axis in axes), x.dtype)
    unknown_batch = 0 in axes and x.shape[0] == -1
    return count * paddle.shape(x)[0].astype(x.dtype) if unknown_batch else count


def _detach(x: Any) -> Any:
    if paddle.in_dynamic_mode():
        return x.detach()
    copy = paddle.assign(x)
    copy.stop_gradient = True
    return copy


PADDLE = Arrays(
    dtype=dtype_name,
    cast=_cast,
    sum=_sum,
    count=_count,
    detach=_detach,
    where=paddle.where,
    rsqrt=paddle.rsqrt,
    expm1=paddle.expm1,
    log1p=paddle.log1p,
)
