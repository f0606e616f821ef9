from typing import Any

import paddle
from paddle import Tensor

from opspec.adapter_kit import composed
from opspec.adapter_kit.bindings import Binding, correction
from opspec.spec.layout import channel_axis, other_axes
from opspec.trace.recording import Sighting
from opspec_paddle.backend.arrays import PADDLE, dtype_name
from opspec_paddle.ops._shared import as_received, filled, half_in_float32

KEEPS_STATE = "an empty batch also returns the running statistics"


def stock(x: Tensor, weight: Tensor, bias: Tensor, *running: Tensor, **attrs: Any) -> Any:
    channels = x.shape[channel_axis(x.ndim, attrs["layout"])]
    # The op needs statistics, and updates them in place.
    mean, variance = (
        paddle.zeros([channels], x.dtype) if old is None else paddle.assign(old) for old in running
    )
    y, mean, variance, *_ = paddle._C_ops.batch_norm(
        *(x, mean, variance, weight, bias),
        *(not attrs["training"], 1 - attrs["momentum"], attrs["eps"], attrs["layout"]),
        *(not attrs["training"], False),
    )
    if running[0] is None or not attrs["training"]:
        return y, *running
    mean.stop_gradient = variance.stop_gradient = True
    return y, mean, variance


def _channel_mean(x: Tensor, layout: str) -> Tensor:
    # In few ops, as the Executor takes time in the square of their number to set a Program up.
    return x.astype("float64").mean(list(other_axes(x.ndim, layout))).astype(x.dtype)


@correction
def batch_norm_centres_first(
    x: Tensor, weight: Tensor, bias: Tensor, *running: Tensor, **attrs: Any
) -> Any:
    """`batch_norm` loses the mean of a long channel, and stores the biased variance."""
    layout, wide = attrs["layout"], PADDLE.widen(x)
    mean = _channel_mean(PADDLE.detach(wide), layout)
    centred = wide - composed.per_channel(mean, x, layout)
    weight = paddle.ones_like(mean) if weight is None else PADDLE.widen(weight)
    bias = paddle.zeros_like(mean) if bias is None else PADDLE.widen(bias)
    # The op sets neither gradient unless both are wanted, so each is made to depend on the other.
    y = stock(centred, *paddle.split(paddle.concat([weight, bias]), 2), None, None, **attrs)[0]
    variance = _channel_mean(PADDLE.detach(centred).square(), layout)
    old, batch = (running[0], running[1]), (mean, variance)
    return PADDLE.like(y, x), *composed.running_statistics(PADDLE, x, old, batch, **attrs)


@correction
def batch_norm_composed(*tensors: Tensor, **attrs: Any) -> Any:
    """`batch_norm` refuses an eps above 0.001 and rounds it to float32."""
    return composed.batch_norm(PADDLE, *tensors, **attrs)


def of_empty_batch(x: Tensor, weight: Tensor, bias: Tensor, *running: Tensor) -> Any:
    return half_in_float32(lambda *wide: filled(x.shape, 0.0, *wide), x, weight, bias), *running


def corrected(x: Tensor, *others: Tensor, **attrs: Any) -> Any:
    if 0 in x.shape:
        return of_empty_batch(x, *others)
    if attrs["training"] and attrs["eps"] <= 1e-3 and dtype_name(x) != "float64":
        return batch_norm_centres_first(x, *others, **attrs)
    return batch_norm_composed(x, *others, **attrs)


def seen(
    x: Tensor, mean: Tensor, var: Tensor, weight: Tensor, bias: Tensor, *rest: Any
) -> Sighting:
    is_test, momentum, eps, layout, use_global_stats, trainable_statistics = rest
    training = not (use_global_stats or (is_test and not trainable_statistics))
    # Paddle's momentum weights the old value, and it stores the biased variance.
    attrs = {"training": training, "momentum": round(1 - as_received(momentum, x), 16)}
    attrs |= {"eps": as_received(eps, x), "unbiased": False, "layout": layout}
    order = ("x", "running_mean", "running_var", "weight", "bias")
    return Sighting("batch_norm", (x, weight, bias, mean, var), attrs, order=order)


BATCH_NORM = Binding(
    "batch_norm", stock, corrected, {("batch_norm",): seen}, composed.WIDENS, KEEPS_STATE
)
