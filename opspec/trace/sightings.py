"""A framework's call that is one op, and the casts and moves that lie around that op."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from opspec.errors import SpecError
from opspec.graph.spelling import cast, viewed
from opspec.graph.symbols import Symbol, apply
from opspec.ops import OPS
from opspec.spec.dtypes import FLOATS, FORMATS
from opspec.spec.inputs import Autocast
from opspec.spec.op import Attrs, Op, TensorInfo


@dataclass
class Sighting:
    """A framework's call in the spec's terms, before it runs."""

    op: str
    tensors: tuple[Any, ...]
    attrs: Attrs = field(default_factory=dict)
    # Inputs that the framework holds transposed.
    transposed: tuple[str, ...] = ()
    # The shape of the first input, where the framework has given it extra axes of size 1.
    shape: tuple[int, ...] | None = None
    # The inputs' names in the order of the framework's kernel, where that is not the spec's.
    order: tuple[str, ...] = ()

    @property
    def spec(self) -> Op:
        return OPS[self.op].taking(len(self.tensors))

    @property
    def named(self) -> dict[str, Any]:
        pairs = zip(self.spec.inputs, self.tensors, strict=True)
        return {name: tensor for name, tensor in pairs if tensor is not None}

    def fits(self, arguments: Mapping[str, Symbol]) -> bool:
        """Whether the op's rules hold, in one of the types that mixed precision may choose."""
        for dtype in dict.fromkeys(symbol.dtype for symbol in arguments.values()):
            try:
                self._call(arguments, dtype)
            except SpecError:
                continue
            return True
        return False

    def result(self, arguments: Mapping[str, Symbol], got: TensorInfo) -> Symbol:
        y = self._call(arguments, got.dtype)
        if [size for size in y.shape if size != 1] == [size for size in got.shape if size != 1]:
            return viewed(y, got.shape)
        return y  # the audit will say that the kernel's shape is wrong

    def _call(self, arguments: Mapping[str, Symbol], dtype: str) -> Symbol:
        """The casts of mixed precision show in the result's `dtype`."""
        op, inputs = self.spec, dict(arguments)
        narrows = op.autocast in (Autocast.HALF, Autocast.ACTIVATIONS)
        affected = op.activations if op.autocast is Autocast.ACTIVATIONS else op.inputs
        for name, symbol in inputs.items():
            if self.shape is not None and name == op.inputs[0]:
                symbol = viewed(symbol, self.shape)
            if name in self.transposed:
                symbol = apply("transpose", symbol, axes=tuple(reversed(range(symbol.ndim))))
            floating = name in affected and dtype in FLOATS and symbol.dtype in FLOATS
            if floating and (narrows or FORMATS[dtype].u < FORMATS[symbol.dtype].u):
                symbol = cast(symbol, dtype)
            inputs[name] = symbol
        return apply(op.name, *map(inputs.get, op.inputs), **self.attrs)
