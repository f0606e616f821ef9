"""The base class of every backend. docs/contract.md is its manual."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from opspec.errors import BackendError
from opspec.spec.dtypes import Array
from opspec.spec.op import Attrs, TensorInfo


class Backend:
    """An implementation of some of the ops. It needs `name`, `dtypes` and one op method.

    An op method takes tensors by position and validated attributes by keyword. Gradients come
    from `<op>_grad(grad, *inputs, **attrs)` or from `vjp`.
    """

    name: str
    dtypes: tuple[str, ...]
    device: str = "cpu"
    accuracy: tuple[str, ...] = ()
    # The name of a `Framework`, if the backend takes only that one's tensors.
    framework: str | None = None
    # Values of `compile(fn, mode=...)`, the default first. Each must be able to trace `vjp`.
    graph_modes: tuple[str, ...] = ()
    # Those in which `compile(fn, mode, batched=positions)` leaves these arguments' batch size open.
    open_batch_modes: tuple[str, ...] = ()
    # Whether each new shape costs a compilation. `opspec check` then samples the shapes.
    compiles_shapes: bool = False

    # Optional methods. A backend has those that it defines, and no default stands in for one.
    # vjp(fn, inputs, grad): the gradient of each input, for the gradient `grad` of `fn(*inputs)`.
    vjp: Callable[[Callable[..., Any], Sequence[Any], Any], Sequence[Any]]
    # compile(fn): `fn` in graph mode. With `graph_modes`, it takes the keyword `mode` too.
    compile: Callable[..., Callable[..., Any]]
    # value_and_grad(fn): for `fn` returning (loss, extras), a function that returns
    # ((loss, extras), the gradients of its first argument). Without it, a tape is used.
    value_and_grad: Callable[[Callable[..., Any]], Callable[..., Any]]

    @property
    def borrowed(self) -> frozenset[str]:
        """Ops that this backend hands to another implementation. Reports mark them."""
        return frozenset()

    def environment(self) -> dict[str, str]:
        """Versions, devices and the like, for reports and `opspec doctor`."""
        return {"numpy": np.__version__}

    def use_device(self, device: str) -> None:
        """Move to the device that the user named, or raise `BackendError`."""
        if device != self.device:
            raise BackendError(f"backend {self.name!r} runs on {self.device}, not on {device}")

    def is_on_device(self, tensor: Any) -> bool:
        """Whether a result lies on `device`. `opspec check` fails one that does not."""
        return True

    def from_numpy(self, array: Array) -> Any:
        return array

    def to_numpy(self, tensor: Any) -> Any:
        return tensor

    def describe(self, tensor: Any) -> TensorInfo:
        """A tensor's shape and dtype name, with None for a size that is unknown while tracing."""
        if not isinstance(getattr(tensor, "dtype", None), np.dtype):
            tensor = np.asarray(self.to_numpy(tensor))
        return TensorInfo(tuple(tensor.shape), tensor.dtype.name)

    def autocast(self, op: str, tensors: tuple[Any, ...]) -> tuple[Any, ...]:
        """Apply the framework's mixed-precision casts, before the rules see the tensors."""
        return tensors

    def scope(self, *tensors: Any) -> AbstractContextManager[Any]:
        """A context in which arithmetic on these tensors keeps their precision."""
        return nullcontext()

    def _fingerprint(self, tensors: tuple[Any, ...], settings: tuple[str, Attrs]) -> bytes | None:
        """Equal only for calls that the rules cannot tell apart. None has this one checked."""
        return None

    def _shortcut(
        self, op: str, tensors: tuple[Any, ...], attrs: Attrs
    ) -> Callable[..., Any] | None:
        """A quicker method, which takes only the tensors of calls with this one's fingerprint."""
        return None
