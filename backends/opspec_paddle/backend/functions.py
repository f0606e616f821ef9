"""Run, differentiate and record a plain function of Paddle tensors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import paddle
from paddle import Tensor

from opspec.runtime.functions import Flat, Functions, Run, Seeds, readable
from opspec.spec.dtypes import Array
from opspec.trace import Trace
from opspec.trace.tensors import to_array
from opspec_paddle.backend.base import Backend
from opspec_paddle.recorder.custom_gradients import spelled_gradients
from opspec_paddle.recorder.watcher import record


class PaddleFunctions(Functions):
    def run(self, function: Flat, inputs: Sequence[Tensor], seeds: Seeds) -> Run:
        copies = list(map(_copy, inputs))
        wanted = {number: x for number, x in enumerate(copies) if not x.stop_gradient}
        with paddle.set_grad_enabled(bool(wanted)):
            outputs = function(*copies)
        arrays = readable(list(map(to_array, outputs)))
        followed = [bool(wanted) and not y.stop_gradient for y in outputs]
        pairs = [
            (y, seed)
            for number, (y, array) in enumerate(zip(outputs, arrays, strict=True))
            if followed[number] and (seed := seeds(number, array)) is not None
        ]
        found = gradients_of(pairs, list(wanted.values()))
        filled = [
            paddle.zeros_like(x) if grad is None else grad
            for x, grad in zip(wanted.values(), found, strict=True)
        ]
        gradients = readable(list(map(to_array, filled)))
        return Run(arrays, followed, dict(zip(wanted, gradients, strict=True)))

    def record(
        self, function: Flat, inputs: Sequence[Tensor], spells_gradients: bool = False
    ) -> Trace:
        class Function(paddle.nn.Layer):  # type: ignore[misc]
            def forward(self, *tensors: Tensor) -> list[Tensor]:
                return function(*tensors)

        model, copies = Function(), list(map(_copy, inputs))
        wanted = not all(x.stop_gradient for x in copies)
        spelling = spelled_gradients() if spells_gradients else nullcontext()
        with paddle.set_grad_enabled(wanted), spelling, record(model) as trace:
            model(*copies)
        return trace

    @contextmanager
    def widened(self, inputs: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        with paddle.enable_grad():
            yield [x.astype("float64") if x.is_floating_point() else x for x in inputs]


def gradients_of(
    seeded: Sequence[tuple[Tensor, Array]], inputs: Sequence[Tensor]
) -> list[Tensor | None]:
    """None for an input that is not reached. A tensor may be seeded more than once."""
    if not seeded or not inputs:
        return [None] * len(inputs)
    with paddle.enable_grad():
        ys = [y.clone() for y, _ in seeded]
    grads = [Backend().from_numpy(seed)._copy_to(y.place, True) for y, seed in seeded]
    return list(paddle.grad(ys, list(inputs), grads, allow_unused=True))


def _copy(tensor: Tensor) -> Tensor:
    copy = tensor.detach().clone()
    copy.stop_gradient = tensor.stop_gradient
    return copy
