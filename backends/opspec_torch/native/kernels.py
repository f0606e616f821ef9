"""Runs native kernels on torch tensors, with no autograd, and keeps their memory format."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opspec_native import calls
from opspec_native.calls import Launch
from opspec_native.library import native

Order = tuple[int, ...]  # the axes of a tensor from the slowest in memory to the fastest

_DTYPES = {name: getattr(torch, name) for name in calls.DTYPES if name}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
# The slots of conv2d's weight and of its gradient, which have x's rank but not its layout.
_WEIGHT_INPUT = {"conv2d": 1, "conv2d_grad": 2}
_WEIGHT_OUTPUT = {"conv2d_grad": 1}
_capsule = torch._C._to_dlpack  # unlike Tensor.__dlpack__, it is quick and takes any tensor

reader = functools.partial(native.Reader, (Tensor, torch.nn.Parameter), Tensor.is_neg)
_READER = reader()
_fingerprint = _READER.fingerprint
_THREADS = native.openmp_of(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
_MAX_PLANS = 4096
_plans: dict[bytes, Any] = {}


def specs_of(tensors: Sequence[Tensor | None]) -> list[calls.Spec | None]:
    return [None if t is None else (t.shape, _NAMES.get(t.dtype) or str(t.dtype)) for t in tensors]


def _memory_order(call: Launch, inputs: Sequence[Any]) -> Order | None:
    """The axis order that makes the leading tensor dense, if the kernel can work in it."""
    follows_kept = "_grad" in call.kernel and call.kernel != "pad_grad"
    lead = inputs[1 if follows_kept else 0]
    if lead.is_contiguous():
        return None
    last = lead.ndim - 1
    is_channels_last = lead.is_contiguous(memory_format=torch.channels_last)
    if is_channels_last and (call.kernel.startswith(("hswish", "pad")) or not call.ints[0]):
        return (0, 2, 3, 1)  # the usual case, found without making a view
    if call.kernel.startswith(("hswish", "pad")):
        order = tuple(sorted(range(lead.ndim), key=lead.stride, reverse=True))
    elif last < 2:
        return None
    else:
        order = (0, last, *range(1, last)) if call.ints[0] else (0, *range(2, last + 1), 1)
    return order if lead.permute(order).is_contiguous() else None


def _in_order(call: Launch, order: Order) -> Launch:
    """The same call on tensors that are permuted by `order`."""
    if call.kernel.startswith("pad"):
        widths = [call.ints[1 + 2 * axis + side] for axis in order for side in (0, 1)]
        return call._replace(ints=(call.ints[0], *widths))
    return call._replace(ints=(1 - call.ints[0], *call.ints[1:])) if call.ints else call


def can_overwrite(call: Launch, x: Tensor) -> bool:
    """Whether a kernel can write its result straight into x's memory."""
    return not x.is_neg() and (x.is_contiguous() or _memory_order(call, (x,)) is not None)


def allocate(call: Launch, inputs: Sequence[Any]) -> list[Any]:
    """A kernel's outputs, unset. Also works on fake tensors."""
    return _allocate(call, inputs, _memory_order(call, inputs), None)


def _allocate(call: Launch, inputs: Sequence[Any], order: Order | None, into: Any) -> list[Any]:
    device = inputs[0].device
    outputs: list[Tensor | None] = []
    for slot, spec in enumerate(calls.output_specs(call, specs_of(inputs))):
        if spec is None or (slot == 0 and into is not None):
            outputs.append(spec and into)
            continue
        shape, dtype = spec[0], _DTYPES.get(spec[1], torch.uint8)  # `run` refuses other dtypes
        if order and len(shape) == len(order) and slot != _WEIGHT_OUTPUT.get(call.kernel):
            outputs.append(torch.empty_permuted(shape, order, dtype=dtype, device=device))
        else:
            outputs.append(torch.empty(shape, dtype=dtype, device=device))
    return outputs


def _permuted(tensors: Sequence[Any], order: Order, weight_slot: int | None) -> list[Any]:
    return [
        t if t is None or t.ndim != len(order) or slot == weight_slot else t.permute(order)
        for slot, t in enumerate(tensors)
    ]


def _dense(tensor: Tensor) -> Tensor:
    if tensor._is_zerotensor():  # autograd's stand-in for zeros, which has no memory
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor.resolve_neg().contiguous()


def plan_for(call: Launch, inputs: tuple[Any, ...]) -> Any:
    """The plan for a call on plain CPU tensors, or else None. Calls of one signature share it."""
    key = _fingerprint(inputs, call[:])
    if key is None or (plan := _plans.get(key)) is not None:
        return key and plan
    if not all(t is None or t.is_cpu for t in inputs):
        return None
    specs = calls.output_specs(call, specs_of(inputs))
    if any(spec and 0 in spec[0] for spec in specs):  # an empty tensor has no memory to read
        return None
    if len(_plans) >= _MAX_PLANS:
        _plans.clear()
    plan = _plans[key] = _new_plan(call, inputs, specs)
    return plan


def _dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


def _new_plan(call: Launch, inputs: Sequence[Any], outputs: Sequence[calls.Spec | None]) -> Any:
    order = _memory_order(call, inputs) or ()

    def axes(rank: int, is_weight: bool) -> Order:
        return order if rank == len(order) and not is_weight else ()

    def reading(slot: int, tensor: Tensor | None) -> tuple[Any, Order]:
        if tensor is None:
            return None, ()
        own = axes(tensor.ndim, slot == _WEIGHT_INPUT.get(call.kernel))
        if (tensor.permute(own) if own else tensor).is_contiguous():
            return None, own
        return (lambda t: t.permute(own).contiguous()) if own else Tensor.contiguous, ()

    def writing(slot: int, spec: calls.Spec | None) -> tuple[Any, Order]:
        if spec is None:
            return None, ()
        shape, dtype = tuple(spec[0]), _DTYPES.get(spec[1], torch.uint8)
        own = axes(len(shape), slot == _WEIGHT_OUTPUT.get(call.kernel))
        strides = _dense_strides(shape, own or range(len(shape)))
        like = torch.empty(0, dtype=dtype, device="cpu")  # as keywords are slow to parse
        return functools.partial(like.new_empty_strided, shape, strides), own

    return native.Plan(
        _READER,
        *(_in_order(call, order) if order else call),
        [reading(*item) for item in enumerate(inputs)],
        [writing(*item) for item in enumerate(outputs)],
        _THREADS,
    )


def run(call: Launch, inputs: Sequence[Any], into: Tensor | None = None) -> list[Any]:
    """Run any kernel. `into` is the first input itself, to compute in place."""
    inputs = tuple(inputs)
    if (plan := plan_for(call, inputs)) is not None:
        planned: list[Any] = plan.run(inputs, into)
        return planned
    order, device = _memory_order(call, inputs), inputs[0].device
    outputs = written = _allocate(call, inputs, order, into)
    if order:
        inputs = _permuted(inputs, order, _WEIGHT_INPUT.get(call.kernel))
        written = _permuted(outputs, order, _WEIGHT_OUTPUT.get(call.kernel))
        call = _in_order(call, order)
    scratch, stream = None, 0
    if device.type == "cuda":
        size = native.scratch_bytes(*call, specs_of(inputs), "cuda")
        scratch = _capsule(torch.empty(size, dtype=torch.uint8, device=device))
        stream = torch.cuda.current_stream(device).cuda_stream
    native.run(
        *call,
        [None if t is None else _capsule(_dense(t)) for t in inputs],
        [None if t is None else _capsule(t) for t in written],
        scratch,
        stream,
        _THREADS,
    )
    return outputs
