"""What several ops use."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opspec import Unsupported
from opspec.adapter_kit.bindings import Kernel, correction
from opspec.spec.windows import Padding

ROUNDS_ONCE = "torch's kernel rounds a half type once"


def has_autocast(x: Tensor) -> bool:
    kind = x.device.type
    offered = kind in ("cpu", "cuda") or torch.amp.is_autocast_available(kind)
    return bool(offered and torch.is_autocast_enabled(kind))


@correction
def sums_in_float32(kernel: Kernel, /, *tensors: Any, **attrs: Any) -> Any:
    """Several half-precision kernels add their terms up in the half type."""
    if tensors[0].dtype == torch.float32:  # the usual case, found at once
        return kernel(*tensors, **attrs)
    floating = [t for t in tensors if t is not None and t.is_floating_point()]
    if not floating or floating[0].dtype not in (torch.float16, torch.bfloat16):
        return kernel(*tensors, **attrs)
    wide = [t.float() if t is not None and t.is_floating_point() else t for t in tensors]
    if not has_autocast(floating[0]):
        return kernel(*wide, **attrs).to(floating[0].dtype)
    with torch.autocast(floating[0].device.type, enabled=False):
        return kernel(*wide, **attrs).to(floating[0].dtype)


def in_layout(function: Callable[[Tensor], Tensor], x: Tensor, layout: str) -> Tensor:
    """Apply a channels-first `function` to a tensor in either layout."""
    if layout == "NCHW":
        return function(x)
    rank = x.dim()
    return function(x.permute(0, rank - 1, *range(1, rank - 1))).permute(0, *range(2, rank), 1)


def is_symmetric(padding: Padding) -> bool:
    return all(before == after for before, after in padding)


def one_amount_an_axis(padding: Padding) -> list[int]:
    if not is_symmetric(padding):
        raise Unsupported("torch takes one padding amount for each axis")
    return [padding[0][0], padding[1][0]]


def pair(value: Any) -> Any:
    """torch takes a list of one size for both axes."""
    return value[0] if isinstance(value, (list, tuple)) and len(value) == 1 else value
