"""Stock torch as its users call it, for `opspec bench`. Images are NCHW, in any memory format."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from opspec_torch.backend import graphs
from opspec_torch.backend.adapter import RawTorchBackend

Tensors = dict[str, Tensor]


class Peer(RawTorchBackend):
    """Nothing stands between a method and torch, as a microsecond shows on a small tensor."""

    def hswish(self, x: Tensor) -> Tensor:
        return F.hardswish(x)

    def relu(self, x: Tensor) -> Tensor:
        return F.relu_(x)

    def leaky_relu(self, x: Tensor, *, slope: float) -> Tensor:
        return F.leaky_relu_(x, slope)

    def batch_norm(self, x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, **a: Any) -> Any:
        y = F.batch_norm(x, mean, var, weight, bias, a["training"], a["momentum"], a["eps"])
        return y, mean, var

    def max_pool2d(self, x: Tensor, **a: Any) -> Any:
        return F.max_pool2d(x, a["kernel"], a["stride"], a["padding"][0][0])

    def pad(self, x: Tensor, *, widths: Any, mode: str, value: float) -> Tensor:
        return F.pad(x, (*widths[3], *widths[2]), mode)

    def conv2d(self, x: Tensor, weight: Tensor, bias: Any, **a: Any) -> Tensor:
        return F.conv2d(x, weight, bias, a["stride"], a["padding"][0][0], 1, a["groups"])

    def gradient_step(
        self, forward: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor, compiled: bool
    ) -> Callable[[], object]:
        leaves = [tensor.requires_grad_() for tensor in inputs]
        function = _compiled(forward) if compiled else forward
        return lambda: torch.autograd.grad(function(*leaves), leaves, grad)

    def training_step(
        self, loss: Any, parameters: Tensors, state: Tensors, rate: float, compiled: bool
    ) -> Callable[[], object]:
        leaves = [tensor.requires_grad_() for tensor in parameters.values()]
        optimiser = torch.optim.SGD(leaves, rate, momentum=0.9)
        function = _compiled(loss) if compiled else loss

        def step() -> object:
            optimiser.zero_grad()
            value, statistics = function(parameters, state)
            value.backward()
            optimiser.step()
            state.update(statistics)
            return value.detach()

        return step


def _compiled(function: Callable[..., Any]) -> Any:
    return graphs.apart(function, torch.compile(fullgraph=True, dynamic=False))
