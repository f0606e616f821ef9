import torch
from torch import Tensor

from opspec.adapter_kit.bindings import Binding
from opspec.trace.recording import Sighting
from opspec_torch.ops._shared import pair


def seen(input: Tensor, *sizes: object, shape: object = None) -> Sighting:
    return Sighting("reshape", (input,), {"shape": pair(sizes) if shape is None else shape})


def seen_flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Sighting:
    shape = torch.empty(input.shape, device="meta").flatten(start_dim, end_dim).shape
    return Sighting("reshape", (input,), {"shape": tuple(shape)})


_RESHAPES = (torch.reshape, Tensor.reshape, Tensor.view)
RESHAPE = Binding(
    "reshape",
    lambda x, *, shape: x.reshape(shape),
    recorded={_RESHAPES: seen, (torch.flatten, Tensor.flatten): seen_flatten},
    own_halves="it computes nothing",
)
