"""Run, differentiate and record a plain function of torch tensors."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from opspec.runtime.functions import Flat, Functions, Run, Seeds, readable
from opspec.spec.distances import same_bits
from opspec.spec.dtypes import Array
from opspec.trace import Trace
from opspec.trace.tensors import to_array
from opspec_torch.backend.base import Backend
from opspec_torch.recorder.custom_gradients import spelled_gradients
from opspec_torch.recorder.watcher import record


class TorchFunctions(Functions):
    keeps_strides = True

    def run(self, function: Flat, inputs: Sequence[Tensor], seeds: Seeds) -> Run:
        copies = list(map(_copy, inputs))
        wanted = {number: x for number, x in enumerate(copies) if x.requires_grad}
        with torch.set_grad_enabled(bool(wanted)):
            outputs = list(map(_real, function(*copies)))
        arrays = [array.copy() for array in readable(list(map(to_array, outputs)))]
        followed = [bool(wanted) and y.requires_grad for y in outputs]
        incoming = {
            number: Backend().from_numpy(seed).to(y.device)
            for number, (y, array) in enumerate(zip(outputs, arrays, strict=True))
            if followed[number] and (seed := seeds(number, array)) is not None
        }
        written_inputs = _watched(dict(enumerate(copies)) if incoming else {})
        written_seeds = _watched(incoming)
        if incoming:
            ys = [outputs[number] for number in incoming]
            torch.autograd.backward(ys, list(incoming.values()), inputs=list(wanted.values()))
        found = [torch.zeros_like(x) if x.grad is None else x.grad for x in wanted.values()]
        gradients = readable([to_array(_real(x.to_dense())) for x in found])
        by_input = dict(zip(wanted, gradients, strict=True))
        return Run(arrays, followed, by_input, written_inputs(), written_seeds())

    def record(
        self, function: Flat, inputs: Sequence[Tensor], spells_gradients: bool = False
    ) -> Trace:
        class Function(torch.nn.Module):
            def forward(self, *tensors: Tensor) -> list[Tensor]:
                return list(map(_real, function(*tensors)))

        model, copies = Function(), list(map(_copy, inputs))
        with (
            torch.set_grad_enabled(any(x.requires_grad for x in copies)),
            torch.compiler.set_stance("force_eager"),
            spelled_gradients() if spells_gradients else nullcontext(),
            record(model) as trace,
        ):
            model(*copies)
        return trace

    @contextmanager
    def widened(self, inputs: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        with torch.enable_grad():
            yield [x.double() if x.is_floating_point() else x for x in inputs]


def _watched(tensors: dict[int, Tensor]) -> Callable[[], dict[int, Array]]:
    """Gives those that have changed since. A raw write leaves no trace but in the elements."""

    def read() -> dict[int, Array]:
        return {n: array for n, x in tensors.items() if (array := to_array(x)) is not None}

    before = {n: array.copy() for n, array in read().items()}
    return lambda: {n: x for n, x in read().items() if not same_bits(x, before[n])}


def _real(tensor: Tensor) -> Tensor:
    """Complex numbers as pairs, along a last axis."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _copy(tensor: Tensor) -> Tensor:
    """With the same strides and offset, which a kernel may get wrong."""
    return copy.deepcopy(tensor.detach()).requires_grad_(tensor.requires_grad)
