"""Plain references on JAX arrays, with its stock functions and XLA's output as kernels."""

import jax
import jax.numpy as jnp

from support.fused import Problem, normal, rows


def layer_norm(x, gain):
    centred = x - x.mean(-1, keepdims=True)
    return centred / jnp.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * gain


def attention(q, k, v):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 4
    scores = jnp.where(jnp.tril(jnp.ones(scores.shape[-2:], bool)), scores, -jnp.inf)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)


def swiglu(x, gate):
    return x * gate * jax.nn.sigmoid(gate)


PROBLEMS = [
    Problem(
        "layer norm",
        lambda rng: [rows(rng, 48, 72), 1 + normal(rng, 72) / 4],
        layer_norm,
        correct={
            "jit": jax.jit(layer_norm),
            "stock": lambda x, gain: jax.nn.standardize(x, algorithm="stable") * gain,
        },
        faulty={"no gain gradient": lambda x, gain: layer_norm(x, jax.lax.stop_gradient(gain))},
        framework="jax",
    ),
    Problem(
        "causal attention",
        lambda rng: [normal(rng, 1, 24, 2, 16) for _ in range(3)],
        attention,
        correct={
            "jit": jax.jit(attention),
            "stock": lambda q, k, v: jax.nn.dot_product_attention(q, k, v, is_causal=True),
        },
        faulty={"no mask": jax.nn.dot_product_attention},
        framework="jax",
    ),
    Problem(
        "SwiGLU",
        lambda rng: [normal(rng, 48, 72), 2 * normal(rng, 48, 72)],
        swiglu,
        correct={"jit": jax.jit(swiglu), "stock": lambda x, gate: jax.nn.silu(gate) * x},
        faulty={"GELU for SiLU": lambda x, gate: jax.nn.gelu(gate) * x},
        framework="jax",
    ),
]
