"""The six ops as backend methods, for any framework that can apply a `Launch`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from opspec import Backend, BackendError
from opspec.ops import OPS
from opspec_native import calls
from opspec_native.calls import Launch
from opspec_native.library import REINSTALL, compiled, info


class NativeOps(Backend, ABC):
    """Goes before an adapter in a backend's bases; the adapter supplies the other ops."""

    @abstractmethod
    def apply(self, call: Launch, *inputs: Any) -> Sequence[Any]:
        """A forward kernel's outputs, the first one differentiable."""

    @property
    def borrowed(self) -> frozenset[str]:
        own = vars(NativeOps).keys() - (
            () if self.device.partition(":")[0] == "cpu" else ("conv2d",)
        )
        return frozenset(OPS.keys() - own)

    def environment(self) -> dict[str, str]:
        kernels = info()
        facts = {"vector target": kernels.target, "threads": kernels.threads, "CUDA": kernels.cuda}
        return super().environment() | {name: str(value) for name, value in facts.items()}

    def use_device(self, device: str) -> None:
        kind = device.partition(":")[0]
        if kind not in ("cpu", "cuda", "gpu"):
            raise BackendError(f"the native kernels run on cpu and cuda, not on {device}")
        super().use_device(device)
        if kind != "cpu" and compiled().cuda_status() == "not built":
            raise BackendError(f"the CUDA kernels were not built; run `OPSPEC_CUDA=ON {REINSTALL}`")

    def by_device(self, x: Any, cpu: Callable[[], Any], gpu: Callable[[], Any]) -> Any:
        """The result of the function for the device that holds `x`."""
        return cpu()

    def hswish(self, x: Any) -> Any:
        return self.apply(Launch("hswish"), x)[0]

    def pad(self, x: Any, **attrs: Any) -> Any:
        return self.apply(calls.pad(**attrs), x)[0]

    def max_pool2d(self, x: Any, **attrs: Any) -> Any:
        return self.apply(calls.max_pool2d(x.shape, **attrs), x)[0]

    def conv2d(self, x: Any, weight: Any, bias: Any, **attrs: Any) -> Any:
        adapter: Any = super()  # on a GPU, conv2d stays with the framework's cuDNN
        return self.by_device(
            x,
            cpu=lambda: self.apply(calls.conv2d(**attrs), x, weight, bias)[0],
            gpu=lambda: adapter.conv2d(x, weight, bias, **attrs),
        )

    def batch_norm(self, *tensors: Any, **attrs: Any) -> tuple[Any, Any, Any]:
        y, mean, variance, _ = self.apply(calls.norm(**attrs), *tensors)
        return (y, mean, variance) if attrs["training"] else (y, tensors[3], tensors[4])

    def inplace_abn(self, *tensors: Any, **attrs: Any) -> tuple[Any, Any, Any]:
        return NativeOps.batch_norm(self, *tensors, **attrs)
