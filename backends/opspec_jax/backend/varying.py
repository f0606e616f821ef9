"""Along which axes of a `shard_map` arrays differ."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax import Array, lax


def varying_axes(array: Array) -> frozenset[Hashable]:
    """The axes of a `shard_map` along which an array is known to differ."""
    kind: Any = jax.typeof(array)
    return frozenset(kind.mat.varying if hasattr(kind, "mat") else kind.vma)


def vary(array: Any, axes: frozenset[Hashable]) -> Any:
    missing = () if array is None else tuple(axes - varying_axes(array))
    return lax.pcast(array, missing, to="varying") if missing else array


def varying_in_any(arrays: Sequence[Array | None]) -> frozenset[Hashable]:
    return frozenset[Hashable]().union(*(varying_axes(a) for a in arrays if a is not None))


def alike(arrays: Sequence[Array | None]) -> list[Any]:
    """The arrays, all marked to differ along the same axes, which a custom gradient needs."""
    return [vary(array, varying_in_any(arrays)) for array in arrays]
