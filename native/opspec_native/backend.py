"""The `native` backend: our kernels on NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opspec.runtime.reference import NumpyBackend
from opspec.spec.dtypes import Array, numpy_dtype
from opspec_native import calls
from opspec_native.calls import Launch
from opspec_native.library import native
from opspec_native.ops import NativeOps


def _dense(array: Any) -> Array:
    array = np.asarray(array)
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return np.asarray(array)
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def run(call: Launch, inputs: Sequence[Any], overwrite: bool = False) -> list[Any]:
    """Run any kernel. With `overwrite`, the first output takes the first input's memory."""
    arrays = [None if array is None else _dense(array) for array in inputs]
    specs = calls.output_specs(
        call, [None if a is None else (a.shape, a.dtype.type.__name__) for a in arrays]
    )
    x, *others = arrays
    reuses = overwrite and x is not None and x.flags.writeable
    reuses = reuses and not any(a is not None and np.may_share_memory(a, x) for a in others)
    outputs = [
        x if reuses and slot == 0 else spec and np.empty(spec[0], numpy_dtype(spec[1]))
        for slot, spec in enumerate(specs)
    ]
    native.run(*call, arrays, outputs)
    return outputs


class NativeBackend(NativeOps, NumpyBackend):
    name = "native"
    run = staticmethod(run)  # the CUDA emulator replaces it

    def apply(self, call: Launch, *inputs: Any) -> Sequence[Any]:
        return self.run(call, inputs, overwrite=calls.keeps_output(call))

    def _gradients(self, call: Launch, grad: Array, inputs: Sequence[Any]) -> tuple[Any, ...]:
        # Gradient methods are given the inputs alone, so what forward would have kept is remade.
        outputs = self.run(call, inputs) if call.kernel in ("norm", "max_pool2d") else ()
        backward = calls.backward(call, [array is not None for array in inputs])
        return tuple(self.run(backward, (grad, *calls.kept(call, inputs, outputs))))

    def hswish_grad(self, grad: Array, x: Array) -> tuple[Any, ...]:
        return self._gradients(calls.HSWISH, grad, (x,))

    def pad_grad(self, grad: Array, x: Array, **attrs: Any) -> tuple[Any, ...]:
        return self._gradients(calls.pad(**attrs), grad, (x,))

    def max_pool2d_grad(self, grad: Array, x: Array, **attrs: Any) -> tuple[Any, ...]:
        return self._gradients(calls.max_pool2d(x.shape, **attrs), grad, (x,))

    def conv2d_grad(self, grad: Array, *inputs: Any, **attrs: Any) -> tuple[Any, ...]:
        return self._gradients(calls.conv2d(**attrs), grad, inputs)

    def batch_norm_grad(self, grad: Array, *inputs: Any, **attrs: Any) -> tuple[Any, ...]:
        return self._gradients(calls.norm(**attrs), grad, inputs)

    inplace_abn_grad = batch_norm_grad
