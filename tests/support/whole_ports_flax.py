"""The Flax ports of `whole_ports`, with channels last: the U-Net in Linen, and the other in NNX."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx, traverse_util

import opspec_jax
from support.porting_mistakes import planted

ONE = ((1, 1), (1, 1))


class Layer(linen.Module):
    mistake: str | None


class Waves(Layer):
    def __call__(self, t):
        steps = jnp.arange(8, dtype="float32") / (8 - (self.mistake == "frequency-shift"))
        angles = t[:, None].astype("float32") * jnp.exp(-math.log(10000) * steps)
        waves = [jnp.sin(angles), jnp.cos(angles)]
        return jnp.concatenate(waves[:: -1 if self.mistake == "sin-cos-order" else 1], -1)


class Time(Layer):
    @linen.compact
    def __call__(self, t, dtype):
        waves = Waves(self.mistake, name="waves")(t).astype(dtype)
        return linen.Dense(16, name="fc2")(linen.silu(linen.Dense(16, name="fc1")(waves)))


class Residual(Layer):
    @linen.compact
    def __call__(self, x, time):
        def wrong(layer):
            return planted(self.mistake, f"{self.name}.{layer}")

        h = linen.GroupNorm(4, epsilon=1e-6 if wrong("norm1") else 1e-5, name="norm1")(x)
        gap = 2 if wrong("conv1") == "dilation" else 1
        h = linen.Conv(8, (3, 3), kernel_dilation=gap, name="conv1")(linen.silu(h))
        h = h + linen.Dense(8, name="time")(time)[:, None, None]
        h = linen.GroupNorm(4, epsilon=1e-5, name="norm2")(h)
        h = linen.relu(h) if wrong("act2") else linen.silu(h)
        h = linen.Conv(8, (3, 3), use_bias=not wrong("conv2"), name="conv2")(h)
        return h + (x if x.shape[-1] == 8 else linen.Conv(8, (1, 1), name="skip")(x))


class Middle(Layer):
    @linen.compact
    def __call__(self, x):
        groups = 2 if self.mistake == "norm-groups" else 4
        tokens = linen.GroupNorm(groups, epsilon=1e-5, name="norm")(x).reshape(len(x), -1, 16)
        qkv = linen.Dense(48, name="qkv")(tokens).reshape(len(x), -1, 3, 2, 8)
        scale = 2 / math.sqrt(8) if self.mistake == "double-scale" else None
        mixed = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), scale=scale)
        y = linen.Dense(16, name="out")(mixed.reshape(tokens.shape)).reshape(x.shape)
        return y if self.mistake == "no-residual" else x + y


class Pool(Layer):
    def __call__(self, x):
        if self.mistake == "max-pool":
            return linen.max_pool(x, (3, 3), (2, 2), ONE)
        counts = self.mistake != "pool-divisor"
        # XLA adds a window up in the tensor's own type.
        return linen.avg_pool(x.astype("float32"), (3, 3), (2, 2), ONE, counts).astype(x.dtype)


class Resize(Layer):
    def __call__(self, x):
        count, size, _, channels = x.shape
        shape = (count, 2 * size, 2 * size, channels)
        if self.mistake != "align-corners":
            method = "nearest" if self.mistake == "nearest-resize" else "bilinear"
            return jax.image.resize(x, shape, method)
        scale = jnp.full(2, (2 * size - 1) / (size - 1))
        return jax.image.scale_and_translate(x, shape, (1, 2), scale, (1 - scale) / 2, "bilinear")


class Join(Layer):
    def __call__(self, x, skip):
        parts = [x, jax.lax.stop_gradient(skip) if self.mistake == "detached-skip" else skip]
        return jnp.concatenate(parts[:: -1 if self.mistake == "skip-order" else 1], -1)


class UNet(Layer):
    channels_last: bool

    @linen.compact
    def __call__(self, x, t):
        mistake, x = self.mistake, x if self.channels_last else x.transpose(0, 2, 3, 1)
        time = Time(mistake, name="time")(t, x.dtype)
        padding = "REFLECT" if mistake == "reflect-padding" else "SAME"
        x = linen.Conv(8, (3, 3), padding=padding, name="stem")(x)
        skip = Residual(mistake, name="down")(x, time)
        padding = "SAME" if mistake == "same-padding" else ONE
        low = linen.Conv(16, (3, 3), 2, padding, name="reduce")(skip)
        mixed = Middle(mistake, name="mid")(Pool(mistake, name="pool")(low))
        low = low + Resize(mistake, name="resize")(mixed)
        high = linen.ConvTranspose(8, (4, 4), (2, 2), name="up")(low)
        y = Residual(mistake, name="merge")(Join(mistake, name="join")(high, skip), time)
        y = linen.Conv(3, (1, 1), name="head")(y)
        return y if self.channels_last else y.transpose(0, 3, 1, 2)


class Norm(nnx.LayerNorm):
    def __init__(self, mistake, rngs):
        super().__init__(16, epsilon=1e-6 if mistake == "layer-norm-eps" else 1e-12, rngs=rngs)
        self.mistake = mistake

    def __call__(self, x):
        if self.mistake == "rms-norm":
            unit = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-12)
        elif self.mistake == "unbiased-variance":
            spread = jnp.sqrt(x.var(-1, keepdims=True, ddof=1) + 1e-12)
            unit = (x - x.mean(-1, keepdims=True)) / spread
        else:
            return super().__call__(x)
        return unit * self.scale + self.bias


class Activation(nnx.Module):
    def __init__(self, mistake):
        self.mistake = mistake

    def __call__(self, x):
        if self.mistake == "quick-gelu":
            return x * nnx.sigmoid(1.702 * x)
        return nnx.gelu(x, approximate=self.mistake == "tanh-gelu")


class Attention(nnx.Module):
    def __init__(self, mistake, rngs):
        self.query, self.key, self.value, self.out = (nnx.Linear(16, 16, rngs=rngs) for _ in "qkvo")
        self.mistake, self.heads = mistake, 2 if mistake == "heads" else 4

    def __call__(self, x, mask):
        layers = (self.query, self.key, self.value)
        q, k, v = (layer(x).reshape(*x.shape[:2], self.heads, -1) for layer in layers)
        keep = None if self.mistake == "no-mask" else mask[:, None, None, :] > 0
        if self.mistake == "causal":
            keep = keep & jnp.tri(x.shape[1], dtype=bool)
        if self.mistake == "softmax-axis":
            scores = jnp.where(keep, jnp.einsum("bqhd,bkhd->bhqk", q, k) / 2, -1e4)
            mixed = jnp.einsum("bhqk,bkhd->bqhd", nnx.softmax(scores, -2), v)
        else:
            q = q / 2 if self.mistake == "scale-by-width" else q
            mixed = linen.dot_product_attention(q, k, v, mask=keep)
        return self.out(mixed.reshape(x.shape))


class Block(nnx.Module):
    def __init__(self, path, mistake, rngs):
        self.attention = Attention(planted(mistake, f"{path}.attention"), rngs)
        self.norm1, self.norm2 = (Norm(planted(mistake, f"{path}.norm{n}"), rngs) for n in (1, 2))
        self.fc1, self.fc2 = nnx.Linear(16, 32, rngs=rngs), nnx.Linear(32, 16, rngs=rngs)
        self.act = Activation(planted(mistake, f"{path}.act"))

    def __call__(self, x, mask):
        x = self.norm1(x + self.attention(x, mask))
        return self.norm2(x + self.fc2(self.act(self.fc1(x))))


class Head(nnx.Module):
    def __init__(self, embedding):
        self.embedding = nnx.Param(jnp.zeros((40, 16))) if embedding is None else embedding

    def __call__(self, x):
        return x @ self.embedding[...].T


class Transformer(nnx.Module):
    def __init__(self, mistake, rngs):
        self.words, self.positions = nnx.Embed(40, 16, rngs=rngs), nnx.Embed(12, 16, rngs=rngs)
        self.words.dtype = self.positions.dtype = None
        self.norm, self.mistake = Norm(planted(mistake, "norm"), rngs), mistake
        self.blocks = nnx.List([Block(f"blocks.{n}", mistake, rngs) for n in range(2)])
        self.head = Head(None if mistake == "untied-head" else self.words.embedding)

    def __call__(self, ids, mask):
        first = int(self.mistake == "position-offset")
        x = self.words(ids) * 4 if self.mistake == "embedding-scale" else self.words(ids)
        x = embedded = self.norm(x + self.positions(jnp.arange(first, first + ids.shape[1])))
        for block in self.blocks:
            x = block(x, mask)
        states = (x, embedded)[:: -1 if self.mistake == "swapped-outputs" else 1]
        return self.head(x), *states


def _carried(weights):
    """By Flax's paths, in its layouts."""
    found = {}
    for name, array in weights.items():
        *path, kind = name.split(".")
        if kind == "weight" and array.ndim == 1:
            kind = "scale"
        elif kind == "weight" and path[0] in ("words", "positions", "head") and array.ndim == 2:
            kind = "embedding"
        elif kind == "weight" and path == ["up"]:
            kind, array = "kernel", array.transpose(2, 3, 0, 1)[::-1, ::-1]
        elif kind == "weight":
            kind, array = "kernel", array.transpose(*range(2, array.ndim), 1, 0)
        found[(*path, kind)] = jnp.asarray(array)
    return found


def _unet(weights, mistake, channels_last):
    def apply(variables, x, t):
        params = variables["params"]
        if mistake == "frozen-norm":
            frozen = jax.lax.stop_gradient(params["merge"]["norm2"])
            params = params | {"merge": params["merge"] | {"norm2": frozen}}
        return UNet(mistake, channels_last).apply({"params": params}, x, t)

    return apply, {"params": traverse_util.unflatten_dict(_carried(weights))}


def _transformer(weights, mistake):
    built, carried = nnx.eval_shape(lambda: Transformer(mistake, nnx.Rngs(0))), _carried(weights)
    for path, node in nnx.iter_graph(built):
        if isinstance(node, nnx.Param):
            key = tuple(map(str, path))
            node.set_value(carried[key if key in carried else ("words", "embedding")])
    return (built,)


def record(model, weights, inputs, dtype, incoming, mistake, channels_last=False):
    is_unet = model == "unet"
    called = _unet(weights, mistake, channels_last) if is_unet else _transformer(weights, mistake)
    turn = partial(np.transpose, axes=(0, 2, 3, 1)) if is_unet and channels_last else np.asarray
    first, second = inputs.values()
    gradients = False
    if incoming and is_unet:
        gradients = turn(*incoming([first.shape]))
    elif incoming:
        gradients = incoming([(*first.shape, width) for width in (40, 16, 16)])
    return opspec_jax.record(*called, turn(first), second, gradients=gradients)
