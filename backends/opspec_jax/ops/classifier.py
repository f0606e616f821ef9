import jax
import jax.numpy as jnp
from jax import Array

from opspec.adapter_kit.bindings import Binding, correction


def stock_linear(x: Array, weight: Array, bias: Array | None) -> Array:
    y = jnp.matmul(x, weight.T)
    return y if bias is None else y + bias


def stock_cross_entropy(logits: Array, labels: Array) -> Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1).mean()


@correction
def bad_label_gives_nan(logits: Array, labels: Array) -> Array:
    """A negative index wraps around."""
    labels = labels.astype(jnp.int32) if labels.dtype.itemsize < 4 else labels
    loss = stock_cross_entropy(logits, labels)
    return loss * jnp.where((labels >= 0).all(), 1, jnp.nan).astype(logits.dtype)


LINEAR = Binding("linear", stock_linear)
SOFTMAX = Binding("softmax", jax.nn.softmax)
CROSS_ENTROPY = Binding("cross_entropy", stock_cross_entropy, bad_label_gives_nan)
