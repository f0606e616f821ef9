"""The types in the ops' public signatures."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import numpy as np


class Tensor(Protocol):
    """A NumPy array, or a tensor of any framework or backend."""

    @property
    def shape(self) -> Any: ...


TensorT = TypeVar("TensorT", bound=Tensor)

Int = int | np.integer[Any]
Ints = Int | Sequence[Int]
Amounts = Int | Sequence[Ints]  # for all axes, for each axis, or (before, after) for each
