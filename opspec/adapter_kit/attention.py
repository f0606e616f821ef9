"""What the adapters share in fitting attention to stock ops that take one batch axis."""

import math
from collections.abc import Callable
from typing import Any


def with_one_batch_axis(
    tensor: Any, query: Any, broadcast_to: Callable[[Any, tuple[int, ...]], Any]
) -> Any:
    """Any of attention's inputs at rank 4, with the query's batch axes merged."""
    if tensor is None or len(tensor.shape) == len(query.shape) == 4:
        return tensor
    batch, last = tuple(query.shape[:-3]), (1, 1, 1, *tensor.shape)[-3:]
    if len(tensor.shape) <= 3:
        return tensor.reshape((1, *last))
    return broadcast_to(tensor, (*batch, *last)).reshape((math.prod(batch), *last))
