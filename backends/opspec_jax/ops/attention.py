import jax
import jax.numpy as jnp
from jax import Array

from opspec.adapter_kit.attention import with_one_batch_axis
from opspec.adapter_kit.bindings import Binding, correction


def stock_attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    bias: Array | None,
    *,
    scale: float,
    causal: bool,
) -> Array:
    tensors = [with_one_batch_axis(x, query, jnp.broadcast_to) for x in (query, key, value)]
    mask, bias = (with_one_batch_axis(x, query, jnp.broadcast_to) for x in (mask, bias))
    q, k, v = (x.swapaxes(1, 2) for x in tensors)
    y = jax.nn.dot_product_attention(q, k, v, bias, mask, scale=scale, is_causal=causal)
    return y.swapaxes(1, 2).reshape(*query.shape[:-1], value.shape[-1])


@correction
def attention_in_three_steps(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    bias: Array | None,
    *,
    scale: float,
    causal: bool,
) -> Array:
    """`dot_product_attention` averages a fully masked row, and has only a float32 softmax."""
    group = query.shape[-3] // key.shape[-3]
    key, value = (jnp.repeat(x, group, axis=-3) for x in (key, value))
    # Scaled last, XLA would fuse that product into `scores - peak`, which could then pass 0.
    scores = query * scale @ key.mT
    if bias is not None:
        scores = scores + bias
    if mask is not None:
        scores = jnp.where(mask, scores, -jnp.inf)
    if causal:
        scores = jnp.where(
            jnp.tri(scores.shape[-2], scores.shape[-1], dtype=bool), scores, -jnp.inf
        )
    peak = jax.lax.stop_gradient(scores).max(-1, keepdims=True, initial=-jnp.inf)
    terms = jnp.exp(scores - jnp.where(peak == -jnp.inf, 0, peak))
    total = terms.sum(-1, keepdims=True)
    return terms / jnp.where(total == 0, 1, total) @ value


ATTENTION = Binding("attention", stock_attention, attention_in_three_steps)
MATMUL = Binding("matmul", jnp.matmul)
