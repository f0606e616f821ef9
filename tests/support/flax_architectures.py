"""Record stock Flax models, and audit and replay each trace:

PYTHONPATH=tests python -m support.flax_architectures [--dtype=NAME] [NAME ...]
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

import opspec_jax
from support.imported import examine

IMAGES, STEPS = (2, 8, 8, 3), (2, 4, 6)


class ResNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        def unit(x, size, stride=1):
            x = linen.Conv(4, (size, size), stride, use_bias=False)(x)
            return linen.BatchNorm(use_running_average=False)(x)

        x = linen.max_pool(linen.relu(unit(x, 3)), (3, 3), (2, 2), "SAME")
        x = linen.relu(unit(linen.relu(unit(x, 3, 2)), 3) + unit(x, 1, 2))
        return linen.log_softmax(linen.Dense(5)(x.mean((1, 2))))


class Detector(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.hard_swish(linen.Conv(6, (3, 3), feature_group_count=3)(x))
        x = jax.image.resize(linen.avg_pool(x, (2, 2), (2, 2)), (2, 8, 8, 6), "nearest")
        y = linen.sigmoid(linen.Conv(6, (1, 1))(linen.PReLU()(x)))
        y = y.at[..., :2].add(jnp.stack(jnp.mgrid[:8, :8], -1).astype(y.dtype)).reshape(2, -1, 6)
        scores, places = jax.lax.top_k(y[..., 4:].max(-1), 3)
        return jnp.take_along_axis(y, places[..., None], 1), scores


class Recurrent(linen.Module):
    @linen.compact
    def __call__(self, x):
        lstm, gru = (
            linen.OptimizedLSTMCell(6, param_dtype=x.dtype),
            linen.GRUCell(6, param_dtype=x.dtype),
        )
        both = linen.Bidirectional(linen.RNN(lstm), linen.RNN(gru))
        return both(x, seq_lengths=jnp.array([4, 2]))


class Layer(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        attention = linen.MultiHeadDotProductAttention(2, dropout_rate=0.1, deterministic=False)
        x = x + attention(linen.RMSNorm()(x), mask=linen.make_causal_mask(x[..., 0]))
        return x + linen.Dense(6)(linen.gelu(linen.LayerNorm()(x))), None


class Scanned(linen.Module):
    @linen.compact
    def __call__(self, x):
        keys = {"params": True, "dropout": True}
        stack = linen.scan(
            linen.remat(Layer), variable_axes={"params": 0}, split_rngs=keys, length=2
        )
        return stack()(x, None)[0]


class Stacked(nnx.Module):
    def __init__(self, rngs, dtype):
        def attention(rngs):
            return nnx.MultiHeadAttention(2, 6, decode=False, param_dtype=dtype, rngs=rngs)

        self.layers = nnx.vmap(attention)(rngs.fork(split=2))
        self.rnn = nnx.RNN(nnx.LSTMCell(6, 6, param_dtype=dtype, rngs=rngs))

    def __call__(self, x):
        step = nnx.scan(lambda x, layer: x + layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.rnn(step(x, self.layers))


MODELS = {
    "ResNet": IMAGES,
    "Detector": IMAGES,
    "Recurrent": STEPS,
    "Scanned": STEPS,
    "Stacked": STEPS,
}


def recorded(name, dtype):
    random, key = np.random.default_rng(0), jax.random.key(0)
    x = jnp.asarray(random.standard_normal(MODELS[name]), dtype)
    if name == "Stacked":
        return opspec_jax.record(Stacked(nnx.Rngs(0), x.dtype), x)
    model = globals()[name]()
    shapes = jax.eval_shape(model.init, key, x.astype("float32"))
    variables = jax.tree.map(lambda x: jnp.asarray(random.normal(0, 0.5, x.shape), dtype), shapes)
    return opspec_jax.record(
        model.apply, variables, x, rngs={"dropout": key}, mutable="batch_stats"
    )


if __name__ == "__main__":
    dtype = next((x.partition("=")[2] for x in sys.argv if x.startswith("--dtype=")), "float32")
    for name in [x for x in sys.argv[1:] if x in MODELS] or MODELS:
        trace = recorded(name, dtype)
        found = examine(trace, dtype == "float32", 1e-3)
        layers = sorted({node.layer for node in trace._nodes if node.is_call})
        print(f"{name}: {found.calls} calls in {layers}. {found}", flush=True)
