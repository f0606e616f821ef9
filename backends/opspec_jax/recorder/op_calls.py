"""Calls of opspec's own ops, which stay one node whatever kernel they run."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax

from opspec.graph.symbols import Symbol, apply
from opspec.runtime.frameworks import is_traced
from opspec.runtime.frontend import Ops
from opspec.spec.op import Attrs, Op, TensorInfo, public_attrs
from opspec.trace.recording import replaced


class OpCall(NamedTuple):
    op: Op
    attrs: Attrs
    given: tuple[str, ...]  # the inputs that are not None

    @property
    def states(self) -> list[str]:
        return [name for name in self.op.state if name in self.given]

    def spell(self, symbols: list[Symbol], arrays: list[Any]) -> list[Symbol]:
        named = dict(zip(self.given, symbols, strict=True))
        return [apply(self.op.name, *map(named.get, self.op.inputs), **public_attrs(self.attrs))]


# By the name of the `jit` around each. They are kept, as JAX keeps jaxprs between recordings.
CALLS: dict[str, OpCall] = {}


def marked() -> AbstractContextManager[None]:
    """Meanwhile, each call of an op on traced arrays becomes one equation."""
    original = Ops._run

    def run(
        ops: Ops, op: Op, tensors: Sequence[Any], attrs: Attrs, infos: Sequence[TensorInfo | None]
    ) -> Any:
        if ops.backend.framework != "jax" or not any(map(is_traced, tensors)):
            return original(ops, op, tensors, attrs, infos)

        def whole(*arrays: Any) -> Any:
            return original(ops, op, arrays, attrs, infos)

        given = tuple(name for name, x in zip(op.inputs, tensors, strict=True) if x is not None)
        whole.__name__ = f"opspec {op.name} {given} {attrs}"
        CALLS[whole.__name__] = OpCall(op, attrs, given)
        return jax.jit(whole)(*tensors)

    return replaced(Ops, "_run", run)
