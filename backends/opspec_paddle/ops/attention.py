import math
from typing import Any

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from opspec.adapter_kit.attention import with_one_batch_axis
from opspec.adapter_kit.bindings import Binding, Missing, correction
from opspec.runtime.frameworks import constant_like
from opspec.spec.dtypes import FLOATS, FORMATS
from opspec.trace.recording import Sighting
from opspec_paddle.backend.arrays import PADDLE, dtype_name
from opspec_paddle.ops._shared import filled

_NO_TERMS = "a sum of no terms is 0, whichever input is empty"


def _dropped(scores: Tensor, kept: Tensor) -> Tensor:
    return paddle.where(kept, scores, constant_like(-math.inf, scores))


def _causal_mask(query: Tensor, key: Tensor) -> Tensor:
    return paddle.arange(query.shape[-2]).unsqueeze(1) >= paddle.arange(key.shape[-2])


def stock_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    *,
    scale: float,
    causal: bool,
) -> Tensor:
    """Paddle takes one of a mask, a bias and `is_causal`, and has the heads after the length."""
    if causal and (mask is not None or bias is not None):
        seen = _causal_mask(query, key)
        mask, causal = seen if mask is None else paddle.logical_and(seen, mask), False
    if bias is not None:
        mask = bias if mask is None else _dropped(bias, mask)
    q, k, v, mask = (
        with_one_batch_axis(x, query, paddle.broadcast_to) for x in (query, key, value, mask)
    )
    q, k, v = (x.transpose([0, 2, 1, 3]) for x in (q, k, v))
    y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale)
    return y.transpose([0, 2, 1, 3]).reshape([*query.shape[:-1], value.shape[-1]])


@correction
def attention_in_three_steps(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    *,
    scale: float,
    causal: bool,
) -> Tensor:
    """`scaled_dot_product_attention` clips its softmax, and its causal mask is only -10,000."""
    if 0 in (*query.shape, *value.shape):
        return filled((*query.shape[:-1], value.shape[-1]), 0.0, query, key, value, bias)
    if (group := query.shape[-3] // key.shape[-3]) > 1:
        key, value = (_repeated(x, group) for x in (key, value))
    scores = paddle.matmul(query, key, transpose_y=True) * constant_like(scale, query)
    if bias is not None:
        scores = scores + bias
    if mask is not None:
        scores = _dropped(scores, mask)
    if causal:
        scores = _dropped(scores, _causal_mask(query, key))
    peak, last = PADDLE.detach(scores).max(-1, keepdim=True), len(query.shape) - 1
    shifted = scores - paddle.where(paddle.isinf(peak), paddle.zeros_like(peak), peak)
    # Paddle's `exp` never reaches 0, but stops at a subnormal.
    underflows = shifted < math.log(FORMATS[dtype_name(shifted)].tiny)
    terms = paddle.where(underflows, paddle.zeros_like(shifted), shifted.exp())
    total = PADDLE.sum(terms, (last,)).unsqueeze(last)
    return paddle.matmul(terms / paddle.where(total == 0, paddle.ones_like(total), total), value)


def _repeated(x: Tensor, group: int) -> Tensor:
    return paddle.stack([x] * group, -3).flatten(-4, -3)


@correction
def matmul_at_one_rank(x: Tensor, y: Tensor) -> Tensor:
    """`matmul`'s backward pass may raise if two stacks of matrices differ in rank."""
    ranks = len(x.shape), len(y.shape)
    if min(ranks) > 2 and ranks[0] != ranks[1]:
        added = list(range(abs(ranks[0] - ranks[1])))
        x, y = (x.unsqueeze(added), y) if ranks[0] < ranks[1] else (x, y.unsqueeze(added))
    return paddle.matmul(x, y)


def seen_matmul(
    x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False, *_: Any, **__: Any
) -> Sighting | None:
    covered = not (transpose_x or transpose_y) and dtype_name(x) in FLOATS
    return Sighting("matmul", (x, y)) if covered else None


ATTENTION = Binding(
    "attention",
    stock_attention,
    attention_in_three_steps,
    Missing("Paddle has the heads after the length, so the recorder follows its steps"),
    own_empties=_NO_TERMS,
)
MATMUL = Binding(
    "matmul",
    paddle.matmul,
    matmul_at_one_rank,
    {("matmul",): seen_matmul, ("bmm",): lambda x, y, *_, **__: seen_matmul(x, y)},
    own_empties=_NO_TERMS,
)
