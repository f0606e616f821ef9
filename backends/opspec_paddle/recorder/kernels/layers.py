"""The kernels of products, windows, recurrent layers and losses that are not one op."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from opspec.graph import recurrent, windows
from opspec.graph.losses import picked_loss
from opspec.graph.products import einsum
from opspec.graph.spelling import (
    NotSpelled,
    arithmetic,
    cast,
    chosen,
    joined,
    split,
    swapped,
    transposed,
    viewed,
    with_axis,
    without_axis,
)
from opspec.graph.symbols import Symbol, apply
from opspec.lowering.given import Given, Rule
from opspec.lowering.losses import smooth_relu
from opspec.spec.dtypes import FLOATS
from opspec.spec.op import Shape
from opspec_paddle.recorder.kernels.kernel import Kernel

_CELLS: dict[str, recurrent.Cell] = {"LSTM": recurrent.lstm, "GRU": recurrent.gru}
_CELLS |= {"RNN_TANH": recurrent.plain("tanh"), "RNN_RELU": recurrent.plain("relu")}


def _matmul(a: Given) -> Symbol:
    pairs = (a.x, a.get("transpose_x")), (a.other, a.get("transpose_y"))
    xs = (swapped(x, -1, -2) if turned and x.ndim > 1 else x for x, turned in pairs)
    return apply("matmul", *(cast(x, a.y.dtype) for x in xs))


def channels_first(rule: Callable[[Given, Symbol, Shape], Symbol], a: Given) -> Symbol:
    """The rule gets the input, and the result's spatial sizes."""
    x, rank = cast(a.x, a.y.dtype), a.x.ndim
    if a.get("layout", "NC").startswith("NC"):
        return rule(a, x, a.y.shape[2:])
    y = rule(a, transposed(x, (0, rank - 1, *range(1, rank - 1))), a.y.shape[1:-1])
    return transposed(y, (0, *range(2, rank), 1))


def _padding(a: Given, sizes: Shape, reaches: list[int]) -> list[tuple[int, int]]:
    if a.get("algorithm") == "SAME":
        steps = zip(sizes, a.stride, reaches, strict=True)
        totals = [max((math.ceil(n / step) - 1) * step + reach - n, 0) for n, step, reach in steps]
        return [(total // 2, total - total // 2) for total in totals]
    amounts = [0] * len(sizes) if a.get("algorithm") == "VALID" else a.padding
    paired = len(amounts) > len(sizes)
    return list(
        zip(*((amounts[::2], amounts[1::2]) if paired else (amounts, amounts)), strict=True)
    )


def _convolution(is_transposed: bool, a: Given, x: Symbol, sizes: Shape) -> Symbol:
    weight = cast(a.weight, x.dtype)
    dilation = [1] * len(sizes) if a.algorithm == "SAME" else a.dilation
    reaches = [gap * (n - 1) + 1 for gap, n in zip(dilation, weight.shape[2:], strict=True)]
    padding, more = _padding(a, x.shape[2:], reaches), None
    if is_transposed:
        axes = zip(sizes, x.shape[2:], a.stride, reaches, padding, strict=True)
        more = [size - (n - 1) * step - reach + sum(ends) for size, n, step, reach, ends in axes]
    attrs = {"stride": a.stride, "dilation": dilation, "groups": a.groups}
    return windows.convolution(x, weight, None, padding=padding, output_padding=more, **attrs)


def _pool(a: Given, x: Symbol, sizes: Shape) -> Symbol:
    reduce = "mean" if a.get("kind") == "avg" else "max"
    if a.whole or a.adaptive:
        return windows.adaptively_pooled(x, reduce, sizes)
    padding = _padding(a, x.shape[2:], a.kernel)
    axes = zip(x.shape[2:], sizes, a.kernel, a.stride, padding, strict=True)
    inclusive = not a.get("exclusive", True)
    return windows.pooled(x, reduce, [windows.sliding_windows(*one, 1, inclusive) for one in axes])


def _linear_resize(a: Given, x: Symbol, sizes: Shape) -> Symbol:
    coordinates = "align_corners" if a.aligned else "asymmetric" if a.mode else "half_pixel"
    scale = (1.0, *a.scale) if a.scale and not a.aligned else None
    attrs = {"mode": "bilinear", "coordinates": coordinates, "scale": scale}
    return without_axis(apply("resize", with_axis(x, 2), (1, *sizes), **attrs), 2)


def _rnn(a: Given) -> list[Symbol | None]:
    """The weights of all layers and directions come first, and then their biases."""
    if a.dropout and not a.is_test and a.layers > 1:
        raise NotSpelled
    ways, x = 1 + a.both_ways, a.x
    count = a.layers * ways
    first = [[without_axis(one, 0) for one in split(x, [1] * count, 0)] for x in a.state]
    last: list[list[Symbol]] = []
    for layer in range(a.layers):
        outputs = []
        for way in range(ways):
            at = layer * ways + way
            weights = [*a.weights[2 * at :][:2], *a.weights[2 * (count + at) :][:2], None, None]
            state, options = [kind[at] for kind in first], {"lengths": a.lengths}
            y, *state = recurrent.unrolled(
                _CELLS[a.mode], x, state, weights, reverse=way > 0, **options
            )
            outputs.append(y)
            last.append([with_axis(one, 0) for one in state])
        x = joined(outputs, 2) if ways > 1 else outputs[0]
    working = [None] * (len(a.results) - 1 - len(a.state))
    return [x, *working, *(joined(kind, 0) for kind in zip(*last, strict=True))]


def _flash_attention(a: Given) -> Symbol:
    if (a.dropout and not a.is_test) or (a.causal and a.x.shape[1] != a.key.shape[1]):
        raise NotSpelled
    heads = (swapped(x, 1, 2) for x in (a.x, a.key, a.value))
    return swapped(apply("attention", *heads, None, a.bias, causal=a.causal), 1, 2)


def _softmax_loss(a: Given) -> list[Symbol | None]:
    x = cast(a.x, a.y.dtype)
    logs = apply("log_softmax", x, axis=a.dim) if a.use_softmax else apply("log", x)
    if a.soft:
        loss = apply("neg", apply("sum", apply("mul", logs, cast(a.label, x.dtype)), axes=[a.dim]))
    else:
        labels = without_axis(a.label, a.dim)
        loss = picked_loss(
            logs, labels, axis=a.dim, weight=None, ignore_index=a.ignore_index, reduction="none"
        )
    shares = apply("softmax", x, axis=a.dim) if a.use_softmax else None
    return [shares, viewed(loss, a.results[1].shape)]


def _nll_loss(a: Given) -> Symbol:
    options = {"weight": a.weight, "ignore_index": a.ignore_index, "reduction": a.reduction}
    return picked_loss(a.x, a.label, axis=1, **options)


def _binary_loss(a: Given) -> Symbol:
    logs = (apply("clip", apply("log", p), -100.0) for p in (a.x, apply("sub", 1.0, a.x)))
    terms = map(partial(apply, "mul"), (a.label, apply("sub", 1.0, a.label)), logs)
    return apply("neg", apply("add", *terms))


def _binary_loss_of_logits(a: Given) -> Symbol:
    if a.normalize:
        raise NotSpelled
    softplus = smooth_relu(a.x)
    loss = apply("sub", softplus, apply("mul", a.x, a.label))
    if a.pos_weight:
        extra = apply("sub", a.pos_weight, 1.0)  # the caller has multiplied it by the labels
        loss = apply("add", loss, apply("mul", extra, apply("sub", softplus, a.x)))
    return chosen(apply("equal", a.label, float(a.ignore_index)), 0.0, loss, loss.dtype)


def _huber_loss(a: Given) -> Symbol:
    gap = apply("sub", a.label, a.x)
    size = apply("abs", gap)
    near, far = apply("mul", apply("mul", gap, gap), 0.5), apply("sub", size, a.delta / 2)
    return apply("where", apply("less_equal", size, a.delta), near, apply("mul", far, a.delta))


def _divergence(a: Given) -> Symbol:
    if a.reduction != "none":
        raise NotSpelled
    if a.log_target:
        return apply("mul", apply("exp", a.label), apply("sub", a.label, a.x))
    counts = apply("less", 0.0, a.label)
    label = apply("where", counts, a.label, 1.0)
    return apply("where", counts, apply("mul", label, apply("sub", apply("log", label), a.x)), 0.0)


def _log_loss(a: Given) -> Symbol:
    sides = (a.x, a.label), (apply("sub", 1.0, a.x), apply("sub", 1.0, a.label))
    terms = [apply("mul", t, apply("log", apply("broadcast_add", p, a.eps))) for p, t in sides]
    return apply("neg", apply("add", *terms))


def _of_fixed_labels(rule: Rule, a: Given) -> Symbol | Sequence[Symbol | None]:
    """These kernels give their labels no gradient."""
    return rule(a.changed(label=apply("detach", a.label)) if a.label.dtype in FLOATS else a)


def _layer_norm(a: Given) -> Symbol:
    parameters = (x and viewed(x, a.x.shape[a.dim :]) for x in (a.weight, a.bias))
    return apply("layer_norm", cast(a.x, a.y.dtype), *parameters, axis=a.dim, eps=a.eps)


def _bilinear(a: Given) -> Symbol:
    y = einsum("bi,oij,bj->bo", a.x, a.weight, a.other)
    return arithmetic("add", y.dtype, y, a.bias) if a.bias else y


def _label_smooth(a: Given) -> Symbol:
    prior = a.prior and apply("mul", viewed(a.prior, (-1,)), a.epsilon)
    kept = apply("mul", a.x, 1 - a.epsilon)
    return arithmetic("add", a.y.dtype, kept, prior or a.epsilon / a.x.shape[-1])


RESIZE = "x size! sizes! scales! layout depth height width scale method aligned mode"
_FORWARD = "x weight stride padding algorithm groups dilation layout"
_TRANSPOSED = "x weight stride padding more size! algorithm groups dilation layout"
_POOL = "x kernel! stride padding ceil_mode exclusive layout kind whole adaptive algorithm"
_LOSS = "x label soft use_softmax stable ignore_index dim"
KERNELS = {
    **{
        n: Kernel("x other transpose_x transpose_y", _matmul)
        for n in ("matmul", "__matmul__", "mv")
    },
    **{
        f"{kind}_transpose": Kernel(
            _TRANSPOSED, partial(channels_first, partial(_convolution, True))
        )
        for kind in ("conv2d", "depthwise_conv2d", "conv3d")
    },
    "conv3d": Kernel(_FORWARD, partial(channels_first, partial(_convolution, False))),
    **{f"pool{n}d": Kernel(_POOL, partial(channels_first, _pool)) for n in (2, 3)},
    **{
        f"max_pool{n}d_with_index": Kernel(
            "x kernel stride padding whole adaptive", partial(channels_first, _pool)
        )
        for n in (2, 3)
    },
    "linear_interp": Kernel(
        RESIZE,
        partial(channels_first, _linear_resize),
    ),
    "dot": Kernel("x other", lambda a: apply("sum", apply("mul", a.x, a.other), axes=[-1])),
    "addmm": Kernel("x mat1 mat2 beta alpha", "addmm"),
    "baddbmm": Kernel("x batch1 batch2 beta alpha", "baddbmm"),
    "einsum": Kernel(
        "x equation", lambda a: einsum(a.equation, *(cast(x, a.y.dtype) for x in a.x))
    ),
    "rnn": Kernel(
        "x state weights lengths seeds! dropout both_ways width hidden layers mode seed is_test",
        _rnn,
    ),
    "flash_attn": Kernel("x key value seed! bias dropout causal weights is_test", _flash_attention),
    "cross_entropy_with_softmax": Kernel(_LOSS, partial(_of_fixed_labels, _softmax_loss)),
    "nll_loss": Kernel("x label weight ignore_index reduction", _nll_loss),
    "bce_loss": Kernel("x label", partial(_of_fixed_labels, _binary_loss)),
    "sigmoid_cross_entropy_with_logits": Kernel(
        "x label pos_weight normalize ignore_index",
        partial(_of_fixed_labels, _binary_loss_of_logits),
    ),
    "huber_loss": Kernel("x label delta", _huber_loss),
    "kldiv_loss": Kernel("x label reduction log_target", partial(_of_fixed_labels, _divergence)),
    "log_loss": Kernel("x label eps", partial(_of_fixed_labels, _log_loss)),
    "layer_norm": Kernel("x weight bias eps dim", _layer_norm),
    "bilinear": Kernel("x other weight bias", _bilinear),
    "label_smooth": Kernel("x prior epsilon", _label_smooth),
}
