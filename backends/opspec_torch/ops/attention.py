import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from opspec.adapter_kit.bindings import Binding, correction
from opspec.trace.recording import Sighting


def stock_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    *,
    scale: float,
    causal: bool,
) -> Tensor:
    """torch takes one of a mask, a bias and `is_causal`, and a mask of rank 2 or more."""
    if causal and (mask is not None or bias is not None):
        shape = query.shape[-2], key.shape[-2]
        seen = torch.ones(shape, dtype=torch.bool, device=query.device).tril()
        mask, causal = seen if mask is None else seen & mask, False
    if bias is not None:
        mask = bias if mask is None else torch.where(mask, bias, -math.inf)
    return F.scaled_dot_product_attention(
        *(query, key, value, None if mask is None else torch.atleast_2d(mask)),
        is_causal=causal,
        scale=scale,
        enable_gqa=query.shape[-3] != key.shape[-3],
    )


@correction
def attention_unfused(*tensors: Any, **attrs: Any) -> Tensor:
    """Fused attention gives 0 for a row of NaN, and NaN if it is causal with a scale below 0."""
    with sdpa_kernel(SDPBackend.MATH):
        return stock_attention(*tensors, **attrs)


def seen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Sighting | None:
    # torch also broadcasts the batch axes and a single query head, and takes tensors with no heads.
    fits = query.ndim >= 3 and key.ndim == query.ndim and query.shape[:-3] == key.shape[:-3]
    if dropout_p or not fits or key.shape[:-1] != value.shape[:-1]:
        return None
    if key.shape[-3] > query.shape[-3]:
        return None
    keeps = attn_mask is not None and attn_mask.dtype == torch.bool
    masks = (attn_mask, None) if keeps else (None, attn_mask)
    return Sighting("attention", (query, key, value, *masks), {"scale": scale, "causal": is_causal})


def seen_matmul(input: Tensor, other: Tensor, *, out: Any = None) -> Sighting | None:
    return Sighting("matmul", (input, other)) if input.is_floating_point() else None


def seen_mm(
    input: Tensor, mat2: Tensor, out_dtype: Any = None, *, out: Any = None
) -> Sighting | None:
    return seen_matmul(input, mat2) if out_dtype is None else None


ATTENTION = Binding(
    "attention",
    stock_attention,
    attention_unfused,
    {(F.scaled_dot_product_attention,): seen_attention},
)
MATMUL = Binding(
    "matmul",
    torch.matmul,
    recorded={
        (torch.matmul, torch.linalg.matmul, Tensor.matmul, Tensor.__matmul__): seen_matmul,
        (torch.mm, torch.bmm, Tensor.mm, Tensor.bmm): seen_mm,
    },
)
