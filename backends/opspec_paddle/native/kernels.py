"""Runs native kernels on Paddle tensors: directly in dygraph, through the shim in a Program."""

import functools
import struct
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.base.dygraph.base import in_sot_simulation_mode

from opspec_native import calls
from opspec_native.calls import MAX_INPUTS, MAX_OUTPUTS, Launch
from opspec_native.library import native
from opspec_paddle.native import shim as native_shim

_READER = native.Reader((Tensor, paddle.base.framework.EagerParamBase), None)
_fingerprint = _READER.fingerprint
_MAX_PLANS = 4096
_plans: dict[bytes, Any] = {}


def fingerprint(tensors: tuple[Any, ...], settings: object) -> bytes | None:
    """None in a Program, and under `to_static`'s translator, which cannot follow a use of it."""
    if in_sot_simulation_mode() or not paddle.in_dynamic_mode():
        return None
    for t in tensors:  # Paddle's DLPack export trusts that a tensor is dense and has memory
        if t is not None and not (
            isinstance(t, Tensor) and t.is_dense() and t._is_initialized() and t.is_contiguous()
        ):
            return None
    return _fingerprint(tensors, settings)


def _specs(tensors: Sequence[Tensor]) -> list[calls.Spec | None]:
    return [
        None if t is None else (tuple(None if n < 0 else n for n in t.shape), t.dtype.name.lower())
        for t in tensors
    ]


def _capsule(tensor: Tensor) -> object:
    return None if tensor is None else tensor.get_tensor()._to_dlpack()


def _dense(tensor: Tensor) -> Tensor:
    if tensor is None or tensor.is_contiguous():
        return tensor
    with paddle.no_grad():
        return tensor.clone()  # `contiguous` would turn the caller's view into a copy


def run(call: Launch, inputs: Sequence[Tensor], into: Tensor | None = None) -> list[Any]:
    """Run any kernel. `into` is the contiguous first input itself, to compute in place in dygraph.

    In a Program a forward kernel's first output is differentiable. In dygraph nothing is.
    """
    if not paddle.in_dynamic_mode():
        return _append_operator(call, inputs)
    inputs = tuple(inputs)
    key = fingerprint(inputs, call[:])
    if key is not None and (plan := _plans.get(key)) is not None:
        planned: list[Any] = plan.run(inputs, into)
        return planned
    place, given = inputs[0].place, _specs(inputs)
    specs = calls.output_specs(call, given)
    outputs = [
        into if slot == 0 and into is not None else spec and _empty(spec, place)
        for slot, spec in enumerate(specs)
    ]
    scratch, stream = None, 0
    if place.is_gpu_place():
        scratch = _empty(((native.scratch_bytes(*call, given, "cuda"),), "uint8"), place)
        stream = paddle.base.core._get_current_stream(place.gpu_device_id()).cuda_stream
    read = [_capsule(_dense(tensor)) for tensor in inputs]
    native.run(*call, read, [_capsule(tensor) for tensor in outputs], _capsule(scratch), stream)
    if key is not None and place.is_cpu_place() and fingerprint(tuple(outputs), None):
        if len(_plans) >= _MAX_PLANS:
            _plans.clear()
        makers = [(spec and functools.partial(_empty, spec, place), ()) for spec in specs]
        _plans[key] = native.Plan(_READER, *call, [(None, ())] * len(inputs), makers, None)
    return outputs


def _empty(spec: calls.Spec, place: Any) -> Tensor:
    return paddle._C_ops.empty(list(spec[0]), getattr(paddle, spec[1]), place)


def _encoded(call: Launch, inputs: Sequence[Tensor], outputs: Sequence[Any]) -> str:
    """The text that `Attributes` in shim.cpp reads."""
    bits = [struct.unpack("q", struct.pack("d", value))[0] for value in call.floats]
    words = [call.kernel, call.skip, len(call.ints), *call.ints, len(bits), *bits]
    for specs, slots in ((inputs, MAX_INPUTS), (outputs, MAX_OUTPUTS)):
        for spec in (*specs, *[None] * (slots - len(specs))):
            shape, dtype = spec or ((1,), None)
            words += [
                calls.DTYPES.index(dtype),
                len(shape),
                *(-1 if n is None else n for n in shape),
            ]
    return " ".join(map(str, words))


def _append_operator(call: Launch, inputs: Sequence[Tensor]) -> list[Any]:
    native_shim.load()
    given = _specs(inputs)
    specs = calls.output_specs(call, given)
    kept = "output" if calls.keeps_output(call) else "input"
    placeholder = paddle.zeros([1], "float32")
    padded = (*inputs, *[None] * (MAX_INPUTS - len(inputs)))
    outputs = paddle._C_ops._run_custom_op(
        f"opspec_keep_{'index' if call.kernel in ('max_pool2d', 'pad') else kept}",
        *(placeholder if tensor is None else tensor for tensor in padded),
        _encoded(call, given, specs),
    )
    for output in outputs[int(call.kernel in calls.DIFFERENTIABLE) :]:
        output.stop_gradient = True
    return [None if spec is None else outputs[slot] for slot, spec in enumerate(specs)]
