"""One concrete call of an op: what is run, judged, saved and replayed."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opspec.errors import SpecError
from opspec.expected import gradient_name
from opspec.spec.chain import Chain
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
    # One with the same `program` goes through the same compiled function.
    before: tuple["Call", ...] = ()
    # The inputs whose gradients `vjp` is asked for. None asks for all, in the backend's usual way.
    wanted: tuple[str, ...] | None = None
    # What some tensors held when the same objects went through the same call earlier.
    previous: Mapping[str, Array] = field(default_factory=dict)
    # Whether those were then freed and made anew, and not written in place.
    recycled: bool = False
    # How often the call is made, to expose a race.
    runs: int = 1

    @staticmethod
    def of(op: Op, /, *args: Any, grad: Array | None = None, **kwargs: Any) -> "Call":
        """A call from the op's public arguments. Raises `SpecError` if they break a rule."""
        tensors, attrs = op.arguments(*args, **kwargs)
        op = op.taking(len(tensors))
        inputs = tuple(None if tensor is None else np.asarray(tensor) for tensor in tensors)
        for key, tensor in zip(op.inputs, inputs, strict=True):
            op.require(tensor is not None or key in op.optional, "tensor", **{key: None})
        call = Call(op, inputs, op.check(*map(describe, inputs), **attrs), grad)
        op.check_contents(inputs, call.attrs)
        if grad is not None and call.results["y"].dtype not in FORMATS:
            raise SpecError(f"{op.name}: a result of {call.results['y'].dtype} has no gradient")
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
        return FORMATS[self.dtype].u if self.dtype in FORMATS else 0.0

    @property
    def results(self) -> dict[str, TensorInfo]:
        return self.op.results([describe(array) for array in self.inputs], self.attrs)

    @property
    def signature(self) -> str:
        """Equal for calls that one compiled graph can serve."""
        infos = [describe(array) for array in self.inputs]
        return repr((self.op.name, infos, sorted(self.public_attrs.items()), self.mode))

    @property
    def program(self) -> str:
        """Equal for calls that one Python function can serve, whatever their shapes."""
        stages = self.op.stages if isinstance(self.op, Chain) else ()
        attrs = [self.public_attrs, self.attrs, *((s.inputs, s.attrs) for s in stages)]
        return repr((self.op.name, list(self.named), attrs, self.wanted, self.mode))

    @property
    def ops(self) -> list[Op]:
        """The ops that the backend runs."""
        return [s.op for s in self.op.stages] if isinstance(self.op, Chain) else [self.op]

    @property
    def result_names(self) -> list[str]:
        """The outputs and, with an incoming gradient, the gradients."""
        inputs = self.wanted or [name for name in self.op.differentiable if name in self.named]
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
        shown = {
            name: f"{array.dtype.name}{list(array.shape)}"
            + (f" ({self.views[name]})" if name in self.views else "")
            for name, array in self.tensors.items()
            if name != "grad" or name in self.views
        }
        if isinstance(self.op, Chain):
            text = "the chain " + " -> ".join(
                _spelt(
                    s.op,
                    {k: shown.get(v, v) for k, v in zip(s.op.inputs, s.inputs, strict=True) if v},
                    s.attrs,
                )
                for s in self.op.stages
            )
        else:
            text = _spelt(self.op, shown, self.attrs)
        change = "made anew at the same address" if self.recycled else "updated in place"
        notes = {
            f" in {self.mode} mode": self.mode,
            f", with vjp for {' and '.join(self.wanted or ())} only": self.wanted,
            f", again with {', '.join(self.previous)} {change}": self.previous,
            f", {self.runs} times": self.runs > 1,
        }
        return text + "".join(note for note, applies in notes.items() if applies)


def _spelt(op: Op, tensors: Mapping[str, str], attrs: Attrs) -> str:
    parts = [f"{name}={text}" for name, text in tensors.items()]
    defaults = op.signature.parameters
    for key, value in public_attrs(attrs).items():
        if not _is_default(value, defaults[key].default):
            parts.append(f"{key}={value!r}")
    return f"{op.name}({', '.join(parts)})"


def _is_default(value: Any, default: Any) -> bool:
    if isinstance(value, tuple) and isinstance(default, int):
        return all(_is_default(item, default) for item in value)
    return bool(value == default)
