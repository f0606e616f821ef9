"""torch's spelling of the functions that `opspec.adapter_kit.composed` needs."""

import math

import torch

from opspec.adapter_kit.composed import Arrays
from opspec.spec.dtypes import Array, numpy_dtype


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def elements(tensor: torch.Tensor) -> Array:
    """On the CPU, the array shares the tensor's memory."""
    tensor = tensor.detach().cpu().resolve_neg()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(numpy_dtype("bfloat16"))
    return tensor.numpy()


TORCH = Arrays(
    dtype=dtype_name,
    cast=lambda x, name: x.to(getattr(torch, name)),
    sum=lambda x, axes: x.sum(axes),
    count=lambda x, axes: math.prod([x.shape[axis] for axis in axes]),
    detach=lambda x: x.detach(),
    where=torch.where,
    rsqrt=torch.rsqrt,
    expm1=torch.expm1,
    log1p=torch.log1p,
)
