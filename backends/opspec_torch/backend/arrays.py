"""torch's spelling of the functions that `opspec.adapter_kit.composed` needs."""

import math

import torch

from opspec.adapter_kit.composed import Arrays


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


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
