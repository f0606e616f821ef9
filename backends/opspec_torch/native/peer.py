"""Stock torch as `opspec bench` times it against the native kernels."""

from torch import Tensor
from torch.nn import functional

from opspec_torch.backend.adapter import RawTorchBackend


class InPlacePeer(RawTorchBackend):
    """Models follow batch norm with an in-place activation, so inplace_abn must beat that."""

    def leaky_relu(self, x: Tensor, *, slope: float) -> Tensor:
        return functional.leaky_relu_(x, slope)
