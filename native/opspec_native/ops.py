"""The six ops as backend methods, for any framework that can apply a `Launch`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from opspec import Backend, BackendError
from opspec.ops import OPS
from opspec_native import calls, gpus
from opspec_native.calls import Launch
from opspec_native.library import REINSTALL, info


def norm_result(
    call: Launch, inputs: Sequence[Any], outputs: Sequence[Any]
) -> tuple[Any, Any, Any]:
    """y and the running statistics, which only training changes."""
    mean, variance = outputs[1:3] if call.ints[2] else inputs[3:]
    return outputs[0], mean, variance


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
        kind, _, index = device.partition(":")
        if kind not in ("cpu", "cuda", "gpu"):
            raise BackendError(f"the native kernels run on cpu and cuda, not on {device}")
        super().use_device(device)
        if kind != "cpu" and (reason := gpus.obstacle(int(index or 0))):
            raise BackendError(
                f"the native kernels cannot run on {device}: {reason}. To build them for this "
                f"machine's GPUs and driver, run `OPSPEC_CUDA=ON {REINSTALL}`"
            )

    def by_device(self, x: Any, cpu: Callable[[], Any], gpu: Callable[[], Any]) -> Any:
        """The result of the function for the device that holds `x`."""
        return cpu()

    def hswish(self, x: Any) -> Any:
        return self.apply(calls.HSWISH, x)[0]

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
        call = calls.norm(**attrs)
        return norm_result(call, tensors, self.apply(call, *tensors))

    def inplace_abn(self, *tensors: Any, **attrs: Any) -> tuple[Any, Any, Any]:
        return NativeOps.batch_norm(self, *tensors, **attrs)
