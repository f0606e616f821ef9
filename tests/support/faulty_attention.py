"""Faults of matmul and attention."""

import numpy as np

from support.correct_attention import Flash
from support.plain import Plain
from support.plain_attention import swapped
from support.planting import around, fault, only_in_half_types, with_attrs, with_result, with_tensor


def causal(offset):
    return lambda self, queries, keys: (
        np.arange(keys) <= np.arange(queries)[:, None] + offset(queries, keys)
    )


def uniform_when_masked(self, scores):
    empty = (scores == -np.inf).all(-1, keepdims=True)
    return Plain.attention_weights(self, np.where(empty, np.zeros_like(scores), scores))


def bias_scaled(self, query, key, mask, bias, scale, causal):
    bias = None if bias is None else bias * scale
    return Plain.attention_scores(self, query, key, mask, bias, scale, causal)


def half_accumulator(self, a, b):
    total = np.zeros_like(a[..., :0] @ b[..., :0, :])
    for start in range(0, a.shape[-1], 16):
        some = np.s_[start : start + 16]
        total = (total + a[..., some] @ b[..., some, :]).astype(self.stored).astype(a.dtype)
    return total


def first_copy(self, grad, shape):
    padded = (1,) * (grad.ndim - len(shape)) + shape
    if not grad.size:
        return Plain.unbroadcast(self, grad, shape)
    return grad[tuple(slice(size) for size in padded)].reshape(shape)


def whole_tiles(self, a, b):
    depth = a.shape[-1] // 32 * 32 if a.shape[-1] > 128 else None
    return a[..., :depth] @ b[..., :depth, :]


with_attrs("attention-unscaled", "attention", lambda **_: {"scale": 1.0}, "scale-one")
around(
    "attention-usual-scale",
    "attention",
    lambda run, q, *t, **a: run(q, *t, **a | {"scale": q.shape[-1] ** -0.5}),
    "scale-ignored",
)
with_attrs(
    "attention-never-causal", "attention_grad", lambda **_: {"causal": False}, "causal-ignored"
)
fault(
    "causal-bottom-right",
    "attention",
    "causal-bottom-right",
    causal_mask=causal(lambda q, k: k - q),
)
fault("causal-sees-next", "attention", "causal-off-by-one", causal_mask=causal(lambda q, k: 1))
fault("causal-hides-own", "attention", "causal-off-by-one", causal_mask=causal(lambda q, k: -1))
with_tensor("attention-mask-inverted", "attention", 3, np.logical_not, "mask-inverted")
with_tensor("attention-mask-ignored", "attention", 3, np.ones_like, "mask-ignored")
fault("attention-bias-scaled", "attention", "bias-scaled", attention_scores=bias_scaled)
fault(
    "attention-heads-cycled",
    "attention",
    "heads-cycled",
    key_head=lambda self, heads, key_heads: np.arange(heads) % key_heads,
)
fault(
    "attention-masked-row-uniform",
    "attention",
    "masked-row-uniform",
    attention_weights=uniform_when_masked,
)
fault(
    "attention-masked-row-nan",
    "attention",
    "masked-row-nan",
    attention_weights=lambda self, scores: self.probabilities(scores, scores.ndim - 1),
)
fault(
    "attention-mask-of-10000",
    "attention",
    "mask-finite",
    drop=lambda self, scores, kept: scores - np.float32(1e4) * ~kept,
)
fault(
    "attention-shared-head-keeps-one",
    "attention",
    by_key_head=lambda self, grad, key: grad[..., :: grad.shape[-3] // key.shape[-3], :, :],
)
fault(
    "attention-gradient-lacks-mean",
    "attention",
    weights_and_mean=lambda self, scores, *_: (self.attention_weights(scores), 0),
)
fault(
    "attention-half-scores",
    "attention",
    scaled_products=lambda self, a, b, scale: half_accumulator(self, a, swapped(b)) * scale,
)
fault("flash-result-not-rescaled", "attention", None, Flash, next_result=lambda s, r, _, p: r + p)
fault(
    "flash-total-not-rescaled",
    "attention",
    None,
    Flash,
    next_total=lambda self, total, rescale, terms: total + terms.sum(-1, keepdims=True),
)
fault("flash-masked-block-nan", "attention", None, Flash, shift_of=lambda self, peak: peak)
fault(
    "flash-last-block-dropped",
    "attention",
    None,
    Flash,
    starts=lambda self, keys: range(0, keys // 64 * 64 or keys, 64),
)
fault("matmul-half-sums", "matmul", "narrow-sums", product=half_accumulator)
fault("matmul-broadcast-keeps-one", "matmul", unbroadcast=first_copy)
fault("matmul-tail-dropped", "matmul", product=whole_tiles)
with_result(
    "matmul-batch-reversed",
    "matmul",
    lambda y: y[::-1],
    when=lambda x, y: x.ndim > 3 and y.ndim == 2,
)
only_in_half_types("attention-half-scores", "matmul-half-sums")
