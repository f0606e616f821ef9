"""One concrete call of an op: what is run, judged, saved and replayed."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opspec.errors import SpecError
from opspec.expected import gradient_name
from opspec.spec.dtypes import FORMATS, Array
from opspec.spec.op import Attrs, Op, TensorInfo, describe, public_attrs


@dataclass(frozen=True, eq=False)
class Call:
    op: Op
    inputs: tuple[Array | None, ...]
    attrs: Attrs
    grad: Array | None = None
    # How each input, or "grad", lies in memory. The names are those of the suite's views.
    views: Mapping[str, str] = field(default_factory=dict)
    # None for eager execution, else "graph" or one of the backend's graph modes.
    mode: str | None = None
    # Calls that run first in the same process, to expose state that leaks between calls.
    before: tuple["Call", ...] = ()

    @staticmethod
    def of(op: Op, /, *args: Any, grad: Array | None = None, **kwargs: Any) -> "Call":
        """A call from the op's public arguments. Raises `SpecError` if they break a rule."""
        tensors, attrs = op.arguments(*args, **kwargs)
        op = op.taking(len(tensors))
        inputs = tuple(None if tensor is None else np.asarray(tensor) for tensor in tensors)
        for key, tensor in zip(op.inputs, inputs, strict=True):
            op.require(tensor is not None or key in op.optional, "tensor", **{key: None})
        call = Call(op, inputs, op.check(*map(describe, inputs), **attrs), grad)
        op.check_values(*inputs)
        if grad is not None and describe(grad) != call.results["y"]:
            wanted = call.results["y"]
            raise SpecError(
                f"{op.name}: the incoming gradient has the shape and dtype of the result, "
                f"{wanted.dtype}{list(wanted.shape)}; got {grad.dtype.name}{list(grad.shape)}"
            )
        return call

    @property
    def named(self) -> dict[str, Array]:
        """The inputs that are present, by name."""
        pairs = zip(self.op.inputs, self.inputs, strict=True)
        return {name: array for name, array in pairs if array is not None}

    @property
    def tensors(self) -> dict[str, Array]:
        """Everything that the backend is given: the inputs and the incoming gradient."""
        return self.named if self.grad is None else self.named | {"grad": self.grad}

    @property
    def dtype(self) -> str:
        return self.op.working_dtype([describe(array) for array in self.inputs])

    @property
    def unit_roundoff(self) -> float:
        return FORMATS[self.dtype].u

    @property
    def results(self) -> dict[str, TensorInfo]:
        return self.op.results([describe(array) for array in self.inputs], self.attrs)

    @property
    def signature(self) -> str:
        """Equal for calls that one compiled graph can serve."""
        infos = [describe(array) for array in self.inputs]
        return repr((self.op.name, infos, sorted(self.public_attrs.items()), self.mode))

    @property
    def result_names(self) -> list[str]:
        """The outputs and, with an incoming gradient, the gradients."""
        inputs = [name for name in self.op.differentiable if name in self.named]
        return [*self.results, *(map(gradient_name, inputs) if self.grad is not None else ())]

    def with_tensors(self, **tensors: Array | None) -> "Call":
        named = self.tensors | tensors
        inputs = tuple(named.get(name) for name in self.op.inputs)
        return replace(self, inputs=inputs, grad=named.get("grad"))

    def with_attrs(self, **attrs: Any) -> "Call":
        return replace(self, attrs=self.attrs | attrs)

    @property
    def public_attrs(self) -> Attrs:
        return public_attrs(self.attrs)

    def __str__(self) -> str:
        parts = [
            f"{name}={array.dtype.name}{list(array.shape)}"
            + (f" ({self.views[name]})" if name in self.views else "")
            for name, array in self.tensors.items()
            if name != "grad" or name in self.views
        ]
        defaults = self.op.signature.parameters
        for key, value in self.public_attrs.items():
            if not _is_default(value, defaults[key].default):
                parts.append(f"{key}={value!r}")
        return f"{self.op.name}({', '.join(parts)})" + (
            f" in {self.mode} mode" if self.mode else ""
        )


def _is_default(value: Any, default: Any) -> bool:
    if isinstance(value, tuple) and isinstance(default, int):
        return all(_is_default(item, default) for item in value)
    return bool(value == default)
