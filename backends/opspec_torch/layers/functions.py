"""Functions with the signatures of the `inplace_abn` package, and those behind our layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import opspec
from opspec.adapter_kit import layers
from opspec.adapter_kit.composed import Abn
from opspec.ops.inplace_abn import OP as INPLACE_ABN
from opspec.runtime.frameworks import is_traced
from opspec.spec.op import Attrs
from opspec_native import calls, gpus
from opspec_torch.backend import checkpoints
from opspec_torch.backend.arrays import TORCH
from opspec_torch.layers import sync

__all__ = ["inplace_abn", "inplace_abn_sync"]

_STOCK, _NATIVE = opspec.load("torch"), layers.native_ops("torch")
_NATIVE_DEVICES: tuple[str, ...] = ()
if _NATIVE is not None:
    from opspec_torch.native import autograd as native_autograd
    from opspec_torch.native import kernels as native_kernels

    _NATIVE_DEVICES = ("cpu", "cuda")

_MAX_REMEMBERED = 4096
_valid_calls: dict[bytes, tuple[Attrs, bool]] = {}  # by fingerprint


def _assign(value: Tensor, target: Tensor) -> None:
    with torch.no_grad():
        target.copy_(value)


LIBRARY = layers.Library(TORCH, torch.stack, torch.zeros_like, _assign)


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
) -> Tensor:
    """Overwrite `x` with `activation(normalised * (abs(weight) + eps) + bias)`, and return it.

    In training it also updates the running statistics. Backward keeps only the result. Inside a
    checkpointed segment, a call whose result is used leaves `x` alone.
    """
    state = (weight, bias, running_mean, running_var)
    settings = (training, momentum, eps, activation, activation_param)
    return checkpoints.uninterrupted(activated, x, *state, *settings)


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
    group: sync.Group | None = None,
) -> Tensor:
    """`inplace_abn` on the statistics of every process in `group`, by default all of them."""
    state = (weight, bias, running_mean, running_var)
    settings = (training, momentum, eps, activation, activation_param)
    group = sync.shared_group(group)
    return checkpoints.uninterrupted(activated, x, *state, *settings, group=group)


def activated(
    x: Tensor, *rest: Any, group: sync.Group | None = None, inplace: bool = True
) -> Tensor:
    """`inplace_abn`'s arguments by position. With no group, nothing is synchronised."""
    if isinstance(x, Tensor) and x.ndim > 5:  # the kernels' limit
        flat = x.flatten(2)
        y = activated(flat, *rest, group=group, inplace=inplace and x.is_contiguous())
        return x if y is flat else y.reshape(x.shape)
    tensors, attrs = layers.abn_arguments(x, rest, "NCHW")
    is_shard = group is not None and bool(attrs["training"])
    attrs, is_real = _checked(tensors, attrs, is_shard)
    if _is_exporting() and not is_shard:
        scale = Abn.of(attrs).scale(TORCH, tensors[1])
        y = stock_batch_norm(x, TORCH.like(scale, tensors[1]), *rest[1:7])
        return activate(y, attrs["activation"], attrs["activation_param"])
    peers = sync.Processes(group, x) if is_shard else None
    passes = layers.Passes(LIBRARY, attrs, _kernel if _has_kernels(x) else None, peers)
    if not is_real:
        # `mark_dirty` gives a graph's input a wrong gradient, and a graph reuses memory itself.
        if is_shard:
            y, *new = _Traced.apply(*tensors, passes)  # type: ignore[no-untyped-call]
        else:
            y, *new = _ops_for(x).inplace_abn(*tensors, **attrs)
        if inplace and _graph_may_overwrite(x):
            y = x.copy_(y)
    else:
        new, in_segment = [], checkpoints.in_segment()
        inplace = inplace and (not in_segment or checkpoints.result_is_dropped())
        if inplace and in_segment:
            checkpoints.check_intact(x)
        overwrites = inplace and _may_overwrite(x, tensors)
        y = _Eager.apply(*tensors, passes, overwrites, new)  # type: ignore[no-untyped-call]
        if overwrites and in_segment:
            checkpoints.note_overwritten(x)
    LIBRARY.store(attrs["training"], new, tensors[3:])
    return y


def _checked(tensors: tuple[Any, ...], attrs: Attrs, is_shard: bool) -> tuple[Attrs, bool]:
    """A valid call's attributes, and whether its tensors hold data. Repeated calls are quick."""
    key = None
    if _NATIVE is not None and not is_shard:
        key = _NATIVE.backend._fingerprint(tensors, (INPLACE_ABN.name, attrs))
    if key is not None and (found := _valid_calls.get(key)) is not None:
        return found
    attrs = layers.check(INPLACE_ABN, _STOCK, tensors, attrs, is_shard=is_shard)
    found = attrs, not any(is_traced(tensor) for tensor in tensors)
    if key is not None:
        if len(_valid_calls) >= _MAX_REMEMBERED:
            _valid_calls.clear()
        _valid_calls[key] = found
    return found


def batch_norm(x: Tensor, *rest: Any) -> Tensor:
    """By position: weight, bias, running_mean, running_var, training, momentum and eps."""
    if not _has_kernels(x) or _is_exporting():
        return stock_batch_norm(x, *rest)
    training, momentum, eps = rest[4:]
    y, *new = _ops_for(x).batch_norm(x, *rest[:4], training=training, momentum=momentum, eps=eps)
    LIBRARY.store(training, new, rest[2:4])
    return y


def hswish(x: Tensor) -> Tensor:
    if not _has_kernels(x) or _is_exporting():
        return functional.hardswish(x)
    return _ops_for(x).hswish(x)


def activate(x: Tensor, name: str, parameter: float) -> Tensor:
    """Apply an activation to a tensor that nothing else needs."""
    inplace = parameter >= 0  # or backward refuses
    if name == "leaky_relu":
        return functional.leaky_relu(x, parameter, inplace)
    if name == "elu":
        return functional.elu(x, parameter, inplace)
    return functional.relu(x, True) if name == "relu" else x


def _has_kernels(x: object) -> bool:
    if not isinstance(x, Tensor) or x.device.type not in _NATIVE_DEVICES:
        return False
    return not x.is_cuda or gpus.usable_or_warn(x.device.index)


def _ops_for(x: Tensor) -> opspec.Ops:
    return _NATIVE if _NATIVE is not None and _has_kernels(x) else _STOCK


def _is_exporting() -> bool:
    """An exported model holds only torch's own ops, so that it runs without opspec."""
    return bool(torch.compiler.is_exporting() or torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]


def stock_batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Any, var: Any, *rest: Any
) -> Tensor:
    return functional.batch_norm(x, mean, var, weight, bias, *rest)


def _kernel(name: str, attrs: Attrs, inputs: Sequence[Any], into: Any, skip: int) -> Sequence[Any]:
    call = calls.norm(**attrs).step(name, skip)
    if native_autograd._is_intercepted(inputs):
        return native_autograd.apply(call, *inputs)
    fits = into is not None and native_kernels.can_overwrite(call, into)
    return native_kernels.run(call, inputs, into if fits else None)


def _may_overwrite(x: Tensor, tensors: Sequence[Tensor | None]) -> bool:
    """Autograd would object only after `x` was overwritten, so its rules are applied here."""
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        if any(t is not None and t.is_leaf and t.requires_grad for t in (x, x._base)):
            raise layers.OverwriteError
        autograd: Any = torch._C._autograd
        if x._is_view() and autograd._get_creation_meta(x) != autograd.CreationMeta.DEFAULT:
            return False  # such as one of the results of `chunk`
    if x.is_inference() and not torch.is_inference_mode_enabled():
        return False
    return not _overlaps_itself(x)


def _graph_may_overwrite(x: Tensor) -> bool:
    if not torch.compiler.is_compiling() or _overlaps_itself(x):
        return False
    if not torch.compiler.is_dynamo_compiling():
        return True
    return checkpoints.traced_call_may_overwrite(checkpoints.IN_SEGMENT)


def _overlaps_itself(x: Tensor) -> bool:
    if x.is_contiguous():
        return False
    if torch.compiler.is_compiling():  # where sizes may be symbols, which cannot be sorted
        return any(stride == 0 for stride in x.stride())
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def _gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    *saved, count = ctx.saved_tensors
    if ctx.version is not None and saved[0]._version > ctx.version:
        raise RuntimeError(
            "inplace_abn's output was modified by an inplace operation before backward; "
            "write `y = y + shortcut`, not `y += shortcut`"
        )
    skip = sum(1 << slot for slot in range(3) if not ctx.needs_input_grad[slot])
    return tuple(ctx.passes.backward(grad, *saved, count=count, skip=skip))


class _Eager(torch.autograd.Function):
    """Leaves the running statistics in `new`: a function that overwrites a view has one output."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Any:
        *running, ctx.passes, overwrites, new = rest
        into = x if overwrites else None
        y, *new[:], stats, count = ctx.passes.forward(x, weight, bias, *running, into=into)
        if overwrites:
            y = x if y is x else x.copy_(y)
            ctx.mark_dirty(x)
        is_unchecked = checkpoints.recomputes_saved_tensors() and not y.is_inference()
        ctx.version = y._version + overwrites if is_unchecked else None
        ctx.save_for_backward(y, weight, bias, stats, count)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "inplace_abn has no second derivative; drop create_graph=True"
            )
        return *_gradients(ctx, grads[0]), *[None] * 5


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Any:
        *running, ctx.passes = rest
        ctx.version = None
        y, mean, variance, stats, count = ctx.passes.forward(x, weight, bias, *running)
        ctx.save_for_backward(y, weight, bias, stats, count)
        return y, mean, variance

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return *_gradients(ctx, grads[0]), None, None, None
