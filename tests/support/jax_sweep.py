"""Record many JAX functions, and audit and replay each trace. Run by hand, this tries them all:

PYTHONPATH=tests python -m support.jax_sweep [--dtype=NAME] [NAME ...]
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn

import opspec_jax
from support.imported import examine

ROWS = np.array([[2, 0, 3], [1, 1, -1]])
WILD = np.array([7, -9, 1, 3])


def unary(function, before=lambda x: x):
    return lambda x, y: function(before(x))


def images(x):
    return jnp.tile(x, (2, 3, 1)).reshape(2, 6, 5, 6)


def filters(x, *shape):
    return jnp.resize(x, shape)


def conv(x, y, taps=(3, 2), strides=(1, 1), padding="SAME", groups=1, **options):
    layout = ("NHWC", "HWIO", "NHWC")
    weight = filters(y, *taps, 6 // groups, 6)
    options |= {"dimension_numbers": layout, "feature_group_count": groups}
    return lax.conv_general_dilated(images(x), weight, strides, padding, **options)


def pool(x, start, fold, window, strides=(1, 2, 2, 1), padding="SAME", **options):
    return lax.reduce_window(images(x), start, fold, window, strides, padding, **options)


def whole(x):
    return (x * 9).astype(jnp.int32)


@jax.custom_vjp
def straight_through(x):
    return jnp.round(x)


straight_through.defvjp(lambda x: (straight_through(x), None), lambda _, grad: (grad,))


@jax.custom_jvp
def softened(x, y):
    return jnp.log(1 + jnp.exp(x * y))


@softened.defjvp
def _(given, tangents):
    (x, y), (dx, dy) = given, tangents
    return softened(x, y), nn.sigmoid(x * y) * (dx * y + x * dy)


ANY = "abs sign negative exp exp2 expm1 sin cos tan arctan sinh cosh tanh arcsinh floor ceil round"
ANY += " trunc square sinc isnan isinf isfinite nan_to_num deg2rad sum mean var std max min prod"
ANY += " argmax argmin any all cumsum cumprod sort argsort median ravel flip tril triu diff ptp"
ANY += " transpose diagonal trace count_nonzero nanmean nanmax nansum ones_like"
POSITIVE = "log log2 log10 log1p sqrt reciprocal arcsin arccos arctanh cbrt"
BINARY = "add subtract multiply divide maximum minimum fmod mod floor_divide arctan2 hypot less"
BINARY += " logaddexp logaddexp2 equal greater_equal logical_and logical_xor heaviside inner kron"
BINARY += " isclose fmax vdot copysign"
ACTIVATIONS = "relu relu6 sigmoid softplus soft_sign silu mish log_sigmoid leaky_relu hard_tanh elu"
ACTIVATIONS += " celu selu gelu hard_sigmoid hard_silu softmax log_softmax standardize squareplus"
ACTIVATIONS += " sparse_plus logsumexp"

# Each takes two arrays of shape (3, 4, 5).
FUNCTIONS = {
    **{name: unary(getattr(jnp, name)) for name in ANY.split()},
    **{name: unary(getattr(jnp, name), nn.sigmoid) for name in POSITIVE.split()},
    **{name: getattr(jnp, name) for name in BINARY.split()},
    **{name: unary(getattr(nn, name), lambda x: x * 3) for name in ACTIVATIONS.split()},
    "numbers": lambda x, y: jnp.where(x > 0.3, 0.1 * x - 1e-3, -0.7) / 3 + jnp.clip(y, -0.2, 0.9),
    "powers": lambda x, y: (x**3, x**-2, abs(x) ** 0.3, 1.7**x, abs(x) ** y, lax.rsqrt(abs(y))),
    "exact gelu": lambda x, y: nn.gelu(nn.gelu(x, approximate=False), approximate=False),
    "softmax axes": lambda x, y: (nn.softmax(x, 0), nn.softmax(x, (0, 2)), nn.log_softmax(y, 1)),
    "masked softmax": lambda x, y: nn.softmax(x, where=y > -1),
    "glu": lambda x, y: nn.glu(x, 1),
    "one_hot": lambda x, y: nn.one_hot(x.argmax(-1), 5, dtype=y.dtype) * y,
    "erf": lambda x, y: (lax.erf(x), lax.erfc(y)),
    "round away": lambda x, y: lax.round(jnp.round(x * 4) / 2),
    "clamp": lambda x, y: (lax.clamp(-abs(y), x, abs(y)), lax.select_n(whole(x) % 3, x, y, -x)),
    "casts": lambda x, y: (x.astype("float16").astype("float32"), x.astype(bool), whole(x) * y),
    "reduce_precision": lambda x, y: lax.reduce_precision(x, 8, 7),
    "integers": lambda x, y: (whole(x) // 4, whole(x) % -3, ~whole(x) & 6, whole(y) ** 2),
    "shifts": lambda x, y: (whole(x) << 2, whole(x) >> 1, lax.shift_right_logical(whole(x), 3)),
    "stop_gradient": lambda x, y: x * lax.stop_gradient(x + y),
    "norm": lambda x, y: (jnp.linalg.norm(x, axis=1), jnp.var(y, (0, 2), ddof=1)),
    "cummax": lambda x, y: (lax.cummax(x, 2), lax.cummin(y, 1, True), lax.cumsum(x, 1, True)),
    "top_k": lambda x, y: lax.top_k(x, 3),
    "sorts": lambda x, y: (jnp.argsort(x, 1, descending=True), jnp.lexsort((x, whole(y)))),
    "matmul": lambda x, y: (x @ y.mT, x[0] @ y[0, 0], jnp.outer(x[0], y[1])),
    "einsum": lambda x, y: (jnp.einsum("abc,dbe->eadc", x, y), jnp.einsum("abc,abc->ca", x, y)),
    "wide product": lambda x, y: jnp.matmul(x, y.mT, preferred_element_type="float32"),
    "attention": lambda x, y: nn.dot_product_attention(x, y[:, :2], x[:, 2:], is_causal=True),
    "shapes": lambda x, y: (
        jnp.stack([x, y], 1),
        jnp.concatenate([x, y], 2),
        jnp.unstack(x, axis=1),
    ),
    "split": lambda x, y: (jnp.split(x, [1, 3], 2), jnp.tile(y, (2, 1, 1, 3)), jnp.repeat(x, 2, 1)),
    "slices": lambda x, y: (
        x[1:, ::-2, None, 3],
        jnp.roll(y, 2, 2),
        lax.reshape(x, (60,), (2, 0, 1)),
    ),
    "ranges": lambda x, y: x * jnp.arange(5) * jnp.linspace(0, 1, 5) + jnp.eye(4, 5),
    "pad": lambda x, y: [jnp.pad(x, 2, mode) for mode in ("constant", "reflect", "edge", "wrap")],
    "interior": lambda x, y: lax.pad(x, y[0, 0, 0], [(1, -1, 1), (0, 0, 0), (-2, 3, 2)]),
    "index": lambda x, y: (
        x[ROWS % 3],
        x[:, ROWS],
        y[ROWS % 2, :, ROWS],
        x[0][ROWS],
        y[ROWS % 3, 1:3],
    ),
    "take": lambda x, y: [
        jnp.take(x, WILD, 1, mode=m, fill_value=2) for m in ("fill", "clip", "wrap")
    ],
    "take_along_axis": lambda x, y: jnp.take_along_axis(x, abs(whole(y)) % 4, 1),
    "windows": lambda x, y: jax.vmap(lambda a, i: lax.dynamic_slice(a, (i, 1), (2, 3)))(
        x, WILD[1:]
    ),
    "dynamic_slice": lambda x, y: lax.dynamic_slice(x, whole(y[0, 0, :3]), (2, 4, 3)),
    "dynamic_update": lambda x, y: lax.dynamic_update_slice(x, y[:2, :, :3], whole(y[0, 0, :3])),
    "set": lambda x, y: (x.at[1].set(y[0]), x.at[:, 1:3, 2].set(0.5), x.at[:, WILD].set(y)),
    "at": lambda x, y: (x.at[:, ROWS].add(y[0, 0]), x.at[WILD].max(0.5), x.at[1, ::2].multiply(2)),
    "segment_sum": lambda x, y: jax.ops.segment_sum(x[0], WILD, 4),
    "conv": conv,
    "strided conv": lambda x, y: conv(x, y, strides=(2, 3), groups=3, rhs_dilation=(2, 1)),
    "cropped conv": lambda x, y: conv(x, y, padding=[(-1, 2), (0, -1)]),
    "spread conv": lambda x, y: conv(x, y, padding=[(3, 0), (0, 1)], lhs_dilation=(2, 1)),
    "grouped transpose": lambda x, y: conv(
        x, y, (3, 3), (1, 1), [(1, 2)] * 2, 2, lhs_dilation=(2, 2)
    ),
    "conv_transpose": lambda x, y: lax.conv_transpose(
        images(x), filters(y, 4, 3, 6, 2), (2, 2), "SAME"
    ),
    "conv1d": lambda x, y: (lax.conv(x, y[..., :2], (2,), "SAME"), jnp.convolve(x[0, 0], y[0, 0])),
    "conv3d": lambda x, y: lax.conv(images(x)[None], filters(y, 3, 2, 2, 2, 2), (1, 2, 1), "SAME"),
    "max pool": lambda x, y: pool(x, -jnp.inf, lax.max, (1, 3, 3, 1)),
    "min pool": lambda x, y: pool(x, jnp.inf, lax.min, (1, 2, 1, 1), (1, 2, 1, 1)),
    "max pool 3d": lambda x, y: pool(x, -jnp.inf, lax.max, (1, 2, 2, 3), padding="VALID"),
    "sum pool": lambda x, y: pool(x, 0.0, lax.add, (1, 3, 2, 1)),
    "resize": lambda x, y: [
        jax.image.resize(x, (3, 8, 3), m) for m in ("nearest", "linear", "cubic")
    ],
    "jit": lambda x, y: jax.jit(jax.checkpoint(lambda a: nn.gelu(a) * y))(x),
    "scan": lambda x, y: lax.scan(lambda h, a: (jnp.tanh(h * a + y[0]), h), y[1], x, reverse=True),
    "while": lambda x, y: lax.while_loop(lambda a: abs(a).max() < 20, lambda a: a * 2 + y, x),
    "fori": lambda x, y: lax.fori_loop(0, 3, lambda i, a: a.at[i].add(y[i]), x),
    "cond": lambda x, y: lax.switch(whole(y[0, 0, 0]), [jnp.sin, jnp.cos, jnp.tanh], x),
    "associative_scan": lambda x, y: lax.associative_scan(jnp.multiply, x, axis=2),
    "custom_vjp": lambda x, y: straight_through(x * 3) * y,
    "custom_jvp": softened,
    "grad": lambda x, y: jax.grad(lambda a: (nn.silu(a @ y.mT)[:, ROWS] ** 2).sum())(x),
    "grad of conv": lambda x, y: jax.grad(lambda *a: (conv(*a, groups=2) ** 2).sum(), (0, 1))(x, y),
    "dropout": lambda x, y: jnp.where(jax.random.bernoulli(jax.random.key(0), 0.8, x.shape), x, 0),
    "fft": lambda x, y: abs(jnp.fft.rfft(x.astype("float32"))) * y[..., :3],
}


def recorded(name, dtype):
    x, y = jnp.asarray(np.random.default_rng(1).standard_normal((2, 3, 4, 5)), dtype)
    return opspec_jax.record(FUNCTIONS[name], x, y)


if __name__ == "__main__":
    dtypes = [x.partition("=")[2] for x in sys.argv[1:] if x.startswith("--dtype=")]
    for name in [x for x in sys.argv[1:] if x in FUNCTIONS] or FUNCTIONS:
        for dtype in dtypes or ("float32", "bfloat16"):
            if found := str(examine(recorded(name, dtype), replays=dtype == "float32")):
                print(f"{name}, {dtype}: {found}", flush=True)
