"""The CUDA kernels as backends that run on the CPU, one for each thread order.

OPSPEC_EMULATOR names the library; the default is the one that `make cuda-emulate` builds.
"""

import ctypes
import functools
import math
import os
from collections.abc import Sequence
from ctypes import POINTER, c_char, c_char_p, c_double, c_int, c_int32, c_int64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from opspec import Unsupported
from opspec.spec.dtypes import Array, numpy_dtype
from opspec_native.backend import NativeBackend
from opspec_native.calls import DTYPES, MAX_INPUTS, MAX_OUTPUTS, Launch, output_specs

_DEFAULT_LIBRARY = Path(__file__).parents[3] / "build" / "cuda" / "emulated.so"
_CUDA, _INVALID = 1, 1  # of OpspecDevice and OpspecStatus


class _Tensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("dtype", c_int), ("rank", c_int32), ("shape", c_int64 * 64))


class _Call(ctypes.Structure):
    """OpspecCall of opspec_abi.h."""

    _fields_ = (
        ("kernel", c_char_p),
        ("ints", POINTER(c_int64)),
        ("int_count", c_int64),
        ("floats", POINTER(c_double)),
        ("float_count", c_int64),
        ("skip", c_int64),
        ("inputs", _Tensor * MAX_INPUTS),
        ("outputs", _Tensor * MAX_OUTPUTS),
        ("device", c_int),
        ("device_index", c_int32),
        ("stream", c_void_p),
        ("scratch", c_void_p),
        ("scratch_bytes", c_int64),
        ("message", c_char * 512),
    )


@functools.cache
def _library(path: str) -> ctypes.PyDLL:
    return ctypes.PyDLL(path)  # keeps the GIL, as all launches share one set of fibers


def _raise_unless_ok(status: int, packed: _Call) -> None:
    if status:
        raise (ValueError if status == _INVALID else RuntimeError)(packed.message.decode())


class Forward(NativeBackend):
    name = "cuda-emulated"
    order = 0  # as emulator::Order
    device_index, stream = 1, 2  # not the defaults, so a launch fails unless the device is selected
    offset = 0  # how many elements past a 16-byte boundary each tensor starts
    copies = True  # or else inputs are read where they lie, and must be dense

    def __init__(self) -> None:
        self.library = _library(os.environ.get("OPSPEC_EMULATOR") or str(_DEFAULT_LIBRARY))

    def conv2d(self, *tensors: Any, **attrs: Any) -> Any:
        raise Unsupported("on a GPU, conv2d stays with the framework's cuDNN")

    def _allocate(self, shape: Sequence[int], dtype: str) -> Array:
        """Memory that holds NaN until it is written, and ends where the tensor does."""
        size = (self.offset + math.prod(shape)) * numpy_dtype(dtype).itemsize
        return np.full(size, 0xFF, np.uint8).view(numpy_dtype(dtype))[self.offset :].reshape(shape)

    def _upload(self, array: Array, tensor: _Tensor) -> Array:
        copy = array
        if self.copies:
            copy = self._allocate(array.shape, array.dtype.name)
            copy[...] = array
        tensor.data, tensor.dtype = copy.ctypes.data, DTYPES.index(array.dtype.name)
        tensor.rank, tensor.shape[: array.ndim] = array.ndim, array.shape
        return copy

    def run(self, call: Launch, inputs: Sequence[Any], overwrite: bool = False) -> list[Any]:
        ints, floats = call.ints, call.floats
        packed = _Call(
            call.kernel.encode(),
            *((c_int64 * len(ints))(*ints), len(ints)),
            *((c_double * len(floats))(*floats), len(floats)),
            call.skip,
            device=_CUDA,
            device_index=self.device_index,
            stream=self.stream,
        )
        uploaded = [
            None if array is None else self._upload(np.asarray(array), tensor)
            for array, tensor in zip(inputs, packed.inputs, strict=False)
        ]
        _raise_unless_ok(self.library.emulator_describe(ctypes.byref(packed)), packed)
        specs = output_specs(
            call, [None if a is None else (a.shape, a.dtype.name) for a in uploaded]
        )
        outputs: list[Any] = [
            uploaded[0] if overwrite and slot == 0 else spec and self._allocate(*spec)
            for slot, spec in enumerate(specs)
        ]
        for output, tensor in zip(outputs, packed.outputs, strict=False):
            tensor.data = None if output is None else output.ctypes.data
        scratch = self._allocate((packed.scratch_bytes,), "uint8")
        packed.scratch = scratch.ctypes.data
        _raise_unless_ok(self.library.emulator_run(ctypes.byref(packed), self.order), packed)
        # The suite sees only its own arrays, so it cannot notice a write to these copies.
        for slot, (array, copy) in enumerate(zip(inputs, uploaded, strict=True)):
            is_spare = copy is not array and copy is not outputs[0]
            if copy is not None and is_spare and copy.tobytes() != array.tobytes():
                raise RuntimeError(f"{call.kernel} changed its input {slot}")
        return outputs


class Reverse(Forward):
    name = "cuda-emulated-reverse"
    order = 1


class Shuffled(Forward):
    name = "cuda-emulated-shuffled"
    order = 2


class Unaligned(Shuffled):
    name = "cuda-emulated-unaligned"
    offset = 1
