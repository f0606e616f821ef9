import jax
import jax.numpy as jnp
from jax import Array

from opspec.adapter_kit.bindings import Binding
from opspec_jax.ops._shared import SUMS_NOTHING


def stock_embedding(indices: Array, weight: Array, *, padding_index: int | None) -> Array:
    """As Flax's `Embed`, which has no padding row."""
    indices = indices.astype(jnp.int32) if indices.dtype.itemsize < 4 else indices
    rows = jnp.take(weight, indices, axis=0)
    if padding_index is None:
        return rows
    return jnp.where((indices == padding_index)[..., None], jax.lax.stop_gradient(rows), rows)


EMBEDDING = Binding("embedding", stock_embedding)
CONCAT = Binding("concat", lambda *xs, axis: jnp.concatenate(xs, axis), own_halves=SUMS_NOTHING)
