from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from opspec.adapter_kit.bindings import Binding
from opspec.trace.recording import Sighting


def stock_embedding(indices: Tensor, weight: Tensor, *, padding_index: int | None) -> Tensor:
    taken = indices if indices.dtype == torch.int32 else indices.long()
    return F.embedding(taken, weight, padding_index)


def seen_embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Sighting | None:
    if max_norm is not None or scale_grad_by_freq or sparse:
        return None
    return Sighting("embedding", (input, weight), {"padding_index": padding_idx})


def seen_table_first(
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Sighting | None:
    padding = None if padding_idx < 0 else padding_idx
    return seen_embedding(indices, weight, padding, None, 2.0, scale_grad_by_freq, sparse)


def seen_cat(
    tensors: Sequence[Tensor], dim: int = 0, *, axis: int | None = None
) -> Sighting | None:
    # torch skips a tensor of shape (0,) whatever the others' rank, and caches start as one.
    joined = [x for x in tensors if x.shape != (0,)] or list(tensors)
    if len({x.dtype for x in tensors}) != 1 or not joined[0].is_floating_point():
        return None
    return Sighting("concat", tuple(joined), {"axis": dim if axis is None else axis})


EMBEDDING = Binding(
    "embedding",
    stock_embedding,
    recorded={(F.embedding,): seen_embedding, (torch.embedding,): seen_table_first},
)
CONCAT = Binding(
    "concat",
    lambda *xs, axis: torch.cat(xs, axis),
    recorded={(torch.cat, torch.concat, torch.concatenate): seen_cat},
    own_halves="it only moves data",
)
