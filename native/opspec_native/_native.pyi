from collections.abc import Callable, Sequence
from typing import Any

# For one tensor: a function that gives it, and the order in which to read its axes, if any.
_Slot = tuple[Callable[..., Any] | None, Sequence[int]]

class OpenMp:
    """A framework's threads, for kernels to borrow."""

def openmp_of(library: str) -> OpenMp | None:
    """The OpenMP runtime that a loaded library uses."""

class Reader:
    """Reads tensors of exactly these types through DLPack's C interface, but no odd one."""

    def __init__(
        self,
        types: Sequence[type],
        is_odd: Callable[[Any], bool] | None,
        guards: Sequence[tuple[Callable[[], object], object]] = (),
    ) -> None: ...
    def fingerprint(self, tensors: tuple[Any, ...], settings: object, /) -> bytes | None:
        """Equal for calls that differ only in their tensors' elements and addresses.

        None if a tensor is not plain or is empty, if the settings are not plain Python data, or if
        a guard's function returns anything but the guard's value.
        """

class Plan:
    """A CPU call, with a function to copy each input that is not dense and to make each output."""

    def __init__(
        self,
        reader: Reader,
        kernel: str,
        ints: Sequence[int],
        floats: Sequence[float],
        skip: int,
        inputs: Sequence[_Slot],
        outputs: Sequence[_Slot],
        threads: OpenMp | None,
        /,
    ) -> None: ...
    def run(self, inputs: tuple[Any, ...], into: Any, /) -> list[Any]:
        """The outputs, after the checks of `run`. The first is `into`, unless that is None."""

class Passes:
    """`forward` and `backward` for a `torch.autograd.Function` with one output.

    `kept` holds places among the inputs followed by the outputs. Both functions are given
    (grad, *kept) and `needs_input_grad`. `run_backward` serves where there is no plan.
    """

    def __init__(
        self,
        forward: Plan,
        kept: Sequence[int],
        reader: Reader,
        plan_backward: Callable[..., Plan | None],
        run_backward: Callable[..., tuple[Any, ...]],
        /,
    ) -> None: ...
    def forward(self, ctx: Any, /, *inputs: Any) -> Any: ...
    def backward(self, ctx: Any, grad: Any, /) -> tuple[Any, ...]: ...

def as_method(function: Callable[..., Any], /) -> Any:
    """A class attribute that passes the instance to `function`, with no Python frame between."""

def run(
    kernel: str,
    ints: Sequence[int],
    floats: Sequence[float],
    skip: int,
    inputs: Sequence[object],
    outputs: Sequence[object],
    scratch: object = None,
    stream: int = 0,
    threads: OpenMp | None = None,
) -> None:
    """Check and run a kernel. Tensors are dense NumPy arrays or DLPack capsules, or None."""

def scratch_bytes(
    kernel: str,
    ints: Sequence[int],
    floats: Sequence[float],
    skip: int,
    inputs: Sequence[tuple[Sequence[int], str] | None],
    device: str,
) -> int:
    """The scratch memory that `run` needs for inputs of these shapes and dtypes."""

def api_address() -> int:
    """Where the `OpspecApi` function table lies."""

def xla_handlers() -> dict[str, object]:
    """XLA FFI handlers by device; empty if the build found no jaxlib."""

def available_targets() -> list[str]: ...
def target() -> str: ...
def set_target(name: str) -> None: ...
def thread_count() -> int: ...
def set_thread_count(count: int) -> None: ...
def cuda_status() -> str: ...
def cuda_obstacle(index: int) -> str:
    """Why this GPU cannot run the kernels, or "". Like `cuda_status`, it starts the driver."""
