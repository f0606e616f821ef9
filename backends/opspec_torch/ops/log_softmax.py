from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opspec.adapter_kit.bindings import Binding
from opspec.trace.recording import Sighting


def seen(input: Tensor, dim: Any, dtype: Any = None) -> Sighting | None:
    uncast = dtype in (None, input.dtype)
    return Sighting("log_softmax", (input,), {"axis": dim}) if uncast else None


def seen_functional(
    input: Tensor, dim: Any = None, _stacklevel: int = 3, dtype: Any = None
) -> Sighting | None:
    implicit = 0 if input.ndim in (0, 1, 3) else 1
    return seen(input, implicit if dim is None else dim, dtype)


LOG_SOFTMAX = Binding(
    "log_softmax",
    lambda x, *, axis: torch.log_softmax(x, axis),
    recorded={
        (F.log_softmax,): seen_functional,
        (torch.log_softmax, Tensor.log_softmax, torch.special.log_softmax): seen,
    },
)
