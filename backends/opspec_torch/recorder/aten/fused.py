"""The kernels that run a whole attention, transformer, bilinear or LSTM layer.

A nested tensor, which holds sequences of unequal length, stands as its padding with zeros.
"""

import math

from opspec.graph.products import einsum
from opspec.graph.recurrent import lstm, unrolled
from opspec.graph.spelling import NotSpelled, cast, padded, sliced, split, swapped, viewed
from opspec.graph.symbols import Symbol, apply
from opspec.lowering.given import Given, Rule

_LSTM = 2  # among oneDNN's kinds of recurrent layer


def _scaled_dot_product(a: Given) -> Symbol:
    if a.dropout_p:
        raise NotSpelled
    bias = a.get("attn_mask", a.get("attn_bias"))
    return apply(
        "attention", a.query, a.key, a.value, None, bias, scale=a.scale, causal=a.is_causal
    )


def _kept_keys(a: Given) -> Symbol | None:
    """These kernels drop every key whose mask is not 0, whatever its type."""
    if (present := a.get("present")) is not None:
        return viewed(present, (present.shape[0], 1, 1, -1))
    if a.mask is None:
        return None
    kept = apply("bitwise_not", cast(a.mask, "bool"))
    return viewed(kept, (kept.shape[0], 1, 1, -1)) if a.mask_type == 1 else kept


def _heads(a: Given, count: int, *inputs: Symbol) -> list[Symbol]:
    weights, biases = (split(x, [a.embed_dim] * 3, 0) for x in (a.qkv_weight, a.qkv_bias))
    projected = (apply("linear", *group) for group in zip(inputs, weights, biases, strict=True))
    return [swapped(viewed(x, (*x.shape[:2], count, -1)), 1, 2) for x in projected]


def _attended(a: Given, heads: list[Symbol]) -> Symbol:
    y = swapped(apply("attention", *heads, _kept_keys(a)), 1, 2)
    return apply("linear", viewed(y, (*y.shape[:2], -1)), a.proj_weight, a.proj_bias)


def _only_present(a: Given, y: Symbol) -> Symbol:
    present = a.get("present")
    return y if present is None else apply("where", viewed(present, (*present.shape, 1)), y, 0.0)


def _multi_head(a: Given) -> list[Symbol]:
    heads = _heads(a, a.num_head, a.query, a.key, a.value)
    y = _only_present(a, _attended(a, heads))
    if not a.need_weights or a.get("present"):
        return [y]
    scores = apply("matmul", heads[0], swapped(heads[1], 2, 3))
    scores = apply("mul", scores, heads[0].shape[-1] ** -0.5)
    if kept := _kept_keys(a):
        scores = apply("where", kept, scores, -math.inf)
    weights = apply("softmax", scores)
    return [y, apply("mean", weights, axes=(1,)) if a.average_attn_weights else weights]


def _encoder_layer(a: Given) -> Symbol:
    def attend(x: Symbol) -> Symbol:
        return _attended(a, _heads(a, a.num_heads, x, x, x))

    def feed_forward(x: Symbol) -> Symbol:
        hidden = apply("linear", x, a.ffn_weight_1, a.ffn_bias_1)
        hidden = apply("gelu" if a.use_gelu else "relu", hidden)
        return apply("linear", hidden, a.ffn_weight_2, a.ffn_bias_2)

    x = a.src
    for number, block in enumerate((attend, feed_forward), 1):
        norm = a.get(f"norm_weight_{number}"), a.get(f"norm_bias_{number}")
        if a.norm_first:
            x = apply("add", x, block(apply("layer_norm", x, *norm, eps=a.eps)))
        else:
            x = apply("layer_norm", apply("add", x, block(x)), *norm, eps=a.eps)
    return _only_present(a, x)


def _nested_from_mask(a: Given) -> Symbol:
    y = apply("where", viewed(a.mask, (*a.mask.shape, 1)), a.x, 0.0)
    return sliced(y, {1: slice(a.y.shape[1])})


def _to_padded(a: Given) -> Symbol:
    if a.padding != 0:
        raise NotSpelled
    return padded(a.x, [(0, new - old) for new, old in zip(a.y.shape, a.x.shape, strict=True)])


def _trilinear(a: Given) -> Symbol:
    """Each factor lacks the axes that it lists."""
    axes = "abcdefgh"[: a.i1.ndim + len(a.expand1)]
    lacking = a.expand1, a.expand2, a.expand3, a.sumdim
    *terms, result = ("".join(c for n, c in enumerate(axes) if n not in gaps) for gaps in lacking)
    return einsum(f"{','.join(terms)}->{result}", a.i1, a.i2, a.i3)


def _rnn_layer(a: Given) -> list[Symbol]:
    if a.mode != _LSTM or a.batch_sizes:
        raise NotSpelled
    biases = (a.weight2, a.weight3) if a.has_biases else (None, None)
    state = [viewed(x, (-1, a.hidden_size)) for x in (a.hx_, a.cx_)]
    found = unrolled(lstm, a.input, state, (a.weight0, a.weight1, *biases), reverse=a.reverse)
    return [viewed(y, like.shape) for y, like in zip(found, a.results, strict=False)]


# The only rules that may be given a nested tensor. `present` marks its real positions.
ON_NESTED: dict[str, Rule] = {
    "native_multi_head_attention": _multi_head,
    "transformer_encoder_layer_fwd": _encoder_layer,
    "nested_tensor_from_mask": _nested_from_mask,
    "to_padded_tensor": _to_padded,
}
RULES: dict[str, Rule] = {
    **ON_NESTED,
    **{
        f"scaled_dot_product_{kernel}": _scaled_dot_product
        for kernel in (
            "flash_attention_for_cpu",
            "flash_attention",
            "efficient_attention",
            "cudnn_attention",
        )
    },
    "trilinear": _trilinear,
    "mkldnn_rnn_layer": _rnn_layer,
}
