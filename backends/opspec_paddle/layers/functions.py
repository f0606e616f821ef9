"""The functions of `opspec_torch.layers.functions` for Paddle, in dygraph and in a Program."""

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.nn import functional

import opspec
from opspec.adapter_kit import layers
from opspec.ops.inplace_abn import OP as INPLACE_ABN
from opspec.spec.layout import channel_axis
from opspec.spec.op import Attrs
from opspec_native import calls, gpus
from opspec_paddle.backend import recompute
from opspec_paddle.backend.arrays import PADDLE
from opspec_paddle.layers import sync

__all__ = ["inplace_abn", "inplace_abn_sync"]

_STOCK, _NATIVE = opspec.load("paddle"), layers.native_ops("paddle")
if _NATIVE is not None:
    from opspec_paddle.native import kernels as native_kernels


def _assign(value: Tensor, target: Tensor) -> None:
    with paddle.no_grad():
        paddle.assign(value, target)


LIBRARY = layers.Library(PADDLE, paddle.stack, paddle.zeros_like, _assign)


def inplace_abn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str = "leaky_relu",
    activation_param: float = 0.01,
    *,
    layout: str = "NCHW",
) -> Tensor:
    """`activation(normalised * (abs(weight) + eps) + bias)`, which may overwrite `x`.

    In training it also updates the running statistics; `momentum` weights the new batch.
    """
    settings = (training, momentum, eps, activation, activation_param)
    return activated(x, weight, bias, running_mean, running_var, *settings, layout=layout)


def inplace_abn_sync(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str = "leaky_relu",
    activation_param: float = 0.01,
    group: Any = None,
    *,
    layout: str = "NCHW",
) -> Tensor:
    """`inplace_abn` on the statistics of every process in `group`, by default all of them."""
    state = (weight, bias, running_mean, running_var)
    settings = (training, momentum, eps, activation, activation_param)
    return activated(x, *state, *settings, layout=layout, group=sync.shared_group(group))


def activated(x: Tensor, *rest: Any, layout: str, group: Any = None) -> Tensor:
    """`inplace_abn`'s arguments by position. With no group, nothing is synchronised."""
    tensors, attrs = layers.abn_arguments(x, rest, layout)
    is_shard = group is not None and bool(attrs["training"])
    attrs = layers.check(INPLACE_ABN, _STOCK, tensors, attrs, is_shard=is_shard)
    is_eager = paddle.in_dynamic_mode()
    in_segment = is_eager and recompute.in_segment()
    may_overwrite = is_eager and not in_segment
    if may_overwrite and paddle.is_grad_enabled() and x.is_leaf and not x.stop_gradient:
        raise layers.OverwriteError
    if is_shard:
        peers = sync.Processes(group, x, x.shape[channel_axis(x.ndim, attrs["layout"])])
        passes = layers.Passes(LIBRARY, attrs, _kernel if _has_kernels(x) else None, peers)
        y, *new = sync.normalise(passes, peers, tensors, may_overwrite)
    else:
        y, *new = _ops_for(x).inplace_abn(*tensors, **attrs)
    if in_segment:
        recompute.refuse_changes(y)
    LIBRARY.store(attrs["training"], new, tensors[3:])
    return y


def batch_norm(x: Tensor, *rest: Any, layout: str, unbiased: bool = True) -> Tensor:
    """By position: weight, bias, running_mean, running_var, training, momentum and eps."""
    attrs = dict(zip(("training", "momentum", "eps"), rest[4:], strict=True))
    y, *new = _ops_for(x).batch_norm(x, *rest[:4], **attrs, layout=layout, unbiased=unbiased)
    LIBRARY.store(attrs["training"], new, rest[2:4])
    return y


def hswish(x: Tensor) -> Tensor:
    return _ops_for(x).hswish(x) if _has_kernels(x) else functional.hardswish(x)


def activate(x: Tensor, name: str, parameter: float) -> Tensor:
    if name == "identity":
        return x
    if name == "relu":
        return _STOCK.relu(x)
    return (
        _STOCK.elu(x, alpha=parameter) if name == "elu" else _STOCK.leaky_relu(x, slope=parameter)
    )


def _has_kernels(x: Tensor) -> bool:
    if _NATIVE is None:
        return False
    # A Program's values have no place until it runs.
    place = x.place if isinstance(x, paddle.Tensor) else paddle.framework._current_expected_place_()
    if isinstance(place, paddle.CUDAPlace):
        return gpus.usable_or_warn(place.get_device_id())
    if isinstance(place, paddle.CPUPlace) or place.is_cpu_place():
        return True
    return bool(place.is_gpu_place() and gpus.usable_or_warn(place.gpu_device_id()))


def _ops_for(x: Tensor) -> opspec.Ops:
    return _NATIVE if _NATIVE is not None and _has_kernels(x) else _STOCK


def _kernel(
    name: str, attrs: Attrs, inputs: Sequence[Tensor], into: Tensor | None, skip: int
) -> Sequence[Any]:
    return native_kernels.run(calls.norm(**attrs).step(name, skip), inputs, into)


# These branch on shapes alone, so `to_static` runs them as they are while it builds its Program.
for _function in (inplace_abn, inplace_abn_sync, activated, batch_norm, hswish, activate, _assign):
    paddle.jit.marker.unified(_function)
