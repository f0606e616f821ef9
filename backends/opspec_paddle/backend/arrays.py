"""Paddle's spelling of the functions that the composed ops need, for Tensors and Values."""

import math

import numpy as np
import paddle
from paddle import Tensor

from opspec.adapter_kit.composed import Arrays
from opspec.spec.dtypes import Array, numpy_dtype
from opspec.spec.op import TensorInfo


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("paddle.")


def describe(tensor: Tensor) -> TensorInfo:
    return TensorInfo(tuple(None if n == -1 else n for n in tensor.shape), dtype_name(tensor))


def elements(tensor: Tensor) -> Array:
    array, name = np.asarray(tensor.numpy()), dtype_name(tensor)
    return array.view(numpy_dtype(name)) if name == "bfloat16" else array


def _cast(x: Tensor, name: str) -> Tensor:
    if dtype_name(x) == name:
        return x
    # Paddle turns some float32 values far below float16's range into about 1e-4. These exact
    # scalings underflow them to 0 first: on the way down, or for a gradient on the way back.
    if name == "float16":
        return paddle.cast(x * 2.0**-111 * 2.0**111, name)
    wide = paddle.cast(x, name)
    return wide * 2.0**111 * 2.0**-111 if dtype_name(x) == "float16" else wide


def _sum(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    # Paddle adds one term after another, which loses digits on a long float32 axis.
    return _cast(_cast(x, "float64").sum(list(axes)), dtype_name(x))


def _count(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    count = paddle.full([], math.prod(abs(x.shape[axis]) for axis in axes), x.dtype)
    unknown_batch = 0 in axes and x.shape[0] == -1
    return count * paddle.shape(x)[0].astype(x.dtype) if unknown_batch else count


def _detach(x: Tensor) -> Tensor:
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
