import math
from functools import partial
from typing import Any, ClassVar

from opspec.ops._attention import Heads
from opspec.ops._attention_error import backward_errors, forward_error
from opspec.ops._attention_steps import stepped_gradients
from opspec.spec import limits
from opspec.spec.argument_types import Tensor, TensorT
from opspec.spec.attributes import finite_number, flag
from opspec.spec.dtypes import Array
from opspec.spec.inputs import Autocast, Input, Role
from opspec.spec.op import Arguments, Attrs, Op, Shape, TensorInfo, same_size
from opspec.spec.rounding import Precision
from opspec.spec.steps import Stepped


class Attention(Op):
    """`softmax(scale * query @ key.T + bias) @ value` for each head, over the keys that are kept.

    With fewer key heads, query head `h` uses key head `h // group`. A key is dropped where `mask`
    is False, where `bias` is -inf, and under `causal` where its position is past the query's, both
    counted from 0. A row with no key left gives 0 and adds nothing to any gradient. A backend
    always gets `scale` as a number.

    A row whose bias is the type's lowest value throughout is not masked, but rounding leaves
    nothing of its scores: any mixture of the values will do, or 0. Unspecified: what depends on an
    infinity other than the bias's -inf, on a score too large for the type, or on a NaN that only
    dropped positions hold; and the gradients that such a row, or one with no scores left, adds to.
    """

    name = "attention"
    takes = (
        Input("query", "As (..., heads, queries, depth)."),
        Input("key", "As (..., key heads, keys, depth)."),
        Input("value", "As (..., key heads, keys, value depth)."),
        Input(
            "mask",
            "Booleans that broadcast to (..., heads, queries, keys). True keeps a key.",
            Role.INDEX,
            optional=True,
            neutral=1,
        ),
        Input(
            "bias", "Added to the scaled scores, to which it broadcasts.", optional=True, neutral=0
        ),
    )
    attributes: ClassVar = {
        "scale": "The factor on `query @ key.T`. None means `1 / sqrt(depth)`.",
        "causal": "Whether query `i` sees only the keys up to `i`.",
    }
    autocast = Autocast.HALF
    sums_terms = True
    rules: ClassVar = {
        "query": "query is (..., heads, queries, depth), with at least one head and a depth over 0",
        "key": "key is (..., key heads, keys, depth), with the batch axes and the depth of query",
        "heads": "the number of key heads divides that of query heads",
        "value": "value has the shape of key, except in its last axis",
        "mask": "mask is boolean, and broadcasts to (..., heads, queries, keys)",
        "bias": "bias broadcasts to (..., heads, queries, keys)",
        "scale": "scale is None or a finite number",
        "causal": "causal is a bool",
        **limits.SIZE_RULE,
    }

    def arguments(
        self,
        query: TensorT,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        scale: float | None = None,
        causal: bool = False,
    ) -> Arguments:
        return (query, key, value, mask, bias), {"scale": scale, "causal": causal}

    def check(
        self,
        query: TensorInfo,
        key: TensorInfo,
        value: TensorInfo,
        mask: TensorInfo | None,
        bias: TensorInfo | None,
        *,
        scale: Any,
        causal: Any,
    ) -> Attrs:
        self.check_floats(query=query, key=key, value=value, bias=bias)
        q, k = query.shape, key.shape
        self.require(len(q) >= 3 and q[-3] != 0 and q[-1] != 0, "query", query=query)
        matches = len(k) == len(q) and _same_sizes(q[:-3], k[:-3]) and q[-1] == k[-1]
        self.require(matches, "key", query=query, key=key)
        divides = q[-3] is None or k[-3] is None or (k[-3] != 0 and q[-3] % k[-3] == 0)
        self.require(divides, "heads", query=query, key=key)
        self.require(_same_sizes(k[:-1], value.shape[:-1]), "value", key=key, value=value)
        scores = (*q[:-1], k[-2])
        if mask is not None:
            fits = mask.dtype == "bool" and _broadcasts(mask.shape, scores)
            self.require(fits, "mask", query=query, key=key, mask=mask)
        if bias is not None:
            self.require(_broadcasts(bias.shape, scores), "bias", query=query, key=key, bias=bias)
        sized = limits.fits(self.shape(query, key, value))
        self.require(sized, "too-large", query=query, value=value)
        return {
            "scale": 1 / math.sqrt(q[-1]) if scale is None else finite_number(self, "scale", scale),
            "causal": flag(self, "causal", causal),
        }

    def shape(
        self, query: TensorInfo, key: TensorInfo, value: TensorInfo, *others: Any, **attrs: Any
    ) -> Shape:
        return (*query.shape[:-1], value.shape[-1])

    def forward(self, *tensors: Any, **attrs: Any) -> Array:
        query, _, value = tensors[:3]
        (y,) = Heads.of(tensors, None, **attrs).in_slabs(lambda heads: [heads.y], ["query"])
        return y.reshape(*query.shape[:-1], value.shape[-1])

    def backward(self, grad: Array, *tensors: Any, **attrs: Any) -> tuple[Any, ...]:
        heads = Heads.of(tensors, grad, **attrs)
        return _as_inputs(heads.in_slabs(Heads.gradients, self.differentiable), tensors)

    def forward_error(self, p: Precision, y: Array, *tensors: Any, **attrs: Any) -> Any:
        heads = Heads.of(tensors, None, **attrs)
        if y.size == 0 or 0 in heads.shape:
            return 0.0
        (error,) = heads.in_slabs(lambda slab: [forward_error(p, slab)], ["query"])
        return error.reshape(y.shape)

    def backward_error(
        self, p: Precision, grad: Array, *tensors: Any, **attrs: Any
    ) -> tuple[Any, ...]:
        heads = Heads.of(tensors, grad, **attrs)
        if grad.size == 0 or 0 in heads.shape:
            return 0.0, 0.0, 0.0, 0.0
        bias_terms = 0 if heads.bias is None else math.prod(heads.shape) // heads.bias.size
        errors = heads.in_slabs(partial(backward_errors, p, bias_terms), self.differentiable)
        return _as_inputs(errors, tensors)

    def backward_steps(self, grad: Stepped, *tensors: Any, **attrs: Any) -> tuple[Any, ...]:
        values = tuple(x.value if isinstance(x, Stepped) else x for x in tensors)
        heads = Heads.of(values, grad.value, **attrs)
        if grad.value.size == 0 or 0 in heads.shape:
            return None, None, None, None
        return _as_inputs(stepped_gradients(grad.p, heads), values)


def _same_sizes(first: Shape, second: Shape) -> bool:
    return len(first) == len(second) and all(
        same_size(first[axis], second[axis]) for axis in range(len(first))
    )


def _broadcasts(shape: Shape, to: Shape) -> bool:
    return len(shape) <= len(to) and all(
        shape[axis] == 1 or same_size(shape[axis], to[axis]) for axis in range(-len(shape), 0)
    )


def _as_inputs(found: list[Any], tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    query, key, value, _, bias = tensors
    shaped = (x.reshape(own.shape) for x, own in zip(found, (query, key, value), strict=False))
    return (*shaped, None if bias is None else found[3].reshape(bias.shape))


OP = Attention()
