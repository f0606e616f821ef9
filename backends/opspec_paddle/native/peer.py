"""Stock Paddle in dygraph, for `opspec bench`."""

from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from opspec_paddle.backend.adapter import RawPaddleBackend
from opspec_paddle.backend.base import differentiable

Tensors = dict[str, Tensor]


class _NextLayer(paddle.autograd.PyLayer):  # type: ignore[misc]
    """Hands back a gradient as a model would. Paddle copies one that a caller passes in."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, give: Callable[[], Tensor]) -> Tensor:
        ctx.grad = give()
        return paddle.zeros([])

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        return ctx.grad


class Peer(RawPaddleBackend):
    def gradient_step(
        self, forward: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor, compiled: bool
    ) -> Callable[[], object]:
        leaves = [differentiable(tensor) for tensor in inputs]
        return lambda: paddle.grad([_NextLayer.apply(forward(*leaves), lambda: grad)], leaves)

    def training_step(
        self, loss: Any, parameters: Tensors, state: Tensors, rate: float, compiled: bool
    ) -> Callable[[], object]:
        learnt = {name: paddle.nn.Parameter(tensor) for name, tensor in parameters.items()}
        optimiser = paddle.optimizer.Momentum(rate, 0.9, list(learnt.values()))

        def step() -> object:
            optimiser.clear_grad(set_to_zero=False)
            value, statistics = loss(learnt, state)
            value.backward()
            optimiser.step()
            state.update(statistics)
            return value.detach()

        return step
