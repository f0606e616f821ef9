"""Train with a backend that has only some ops: the reference stands in for the rest."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from opspec import Backend, Unsupported
from opspec.expected import gradient_name
from opspec.ops import OPS
from opspec.runtime.methods import offers
from opspec.runtime.reference import NumpyBackend
from opspec.spec.call import Call
from opspec.spec.dtypes import Array
from opspec.spec.op import Op, describe
from opspec_conformance.engine.execute import Arrays, Graphs, Misbehaviour, Run, graph_modes
from opspec_conformance.engine.judge import misfit


def trains_alone(backend: Backend, op_names: Iterable[str]) -> bool:
    return all(offers(backend, name) for name in (*op_names, "value_and_grad"))


class Completed(Backend):
    """`inner` on NumPy arrays. It remembers each kind of call that the reference had to take."""

    framework = "numpy"

    def __init__(self, inner: Backend) -> None:
        self.name, self.dtypes, self.accuracy = inner.name, inner.dtypes, inner.accuracy
        self.graph_modes = graph_modes(inner)
        self._inner, self._reference = inner, NumpyBackend()
        self._stood_in: set[tuple[str, bool]] = set()
        self._mode: str | None = None
        self._graphs: Graphs = {}
        for op in OPS.own.values():
            setattr(self, op.name, partial(self._forward, op))
            setattr(self, f"{op.name}_grad", partial(self._backward, op))

    def ran(self, call: Call, backward: bool = False) -> bool:
        """Whether the backend itself ran this pass of such a call."""
        return (replace(call, mode=None).signature, backward) not in self._stood_in

    def compile(self, function: Callable[..., Any], mode: str) -> Callable[..., Any]:
        """Each of the backend's own ops becomes a graph by itself."""

        def run(*arguments: Any) -> Any:
            self._mode = mode
            try:
                return function(*arguments)
            finally:
                self._mode = None

        return run

    def _forward(self, op: Op, *arrays: Array | None, **attrs: Any) -> Any:
        outputs = tuple(self._pass(Call(op, arrays, attrs), backward=False).values())
        return outputs if op.state else outputs[0]

    def _backward(self, op: Op, grad: Array, *arrays: Array | None, **attrs: Any) -> Any:
        return tuple(self._pass(Call(op, arrays, attrs, grad), backward=True).values())

    def _pass(self, call: Call, backward: bool) -> Arrays:
        one_pass = Run.backward if backward else Run.forward
        try:
            if call.op.name in self._inner.borrowed or (backward and not self.ran(call)):
                raise Unsupported(call.op.name)
            results = one_pass(Run(self._inner, replace(call, mode=self._mode), self._graphs))
        except Unsupported:
            self._stood_in.add((call.signature, backward))
            return one_pass(Run(self._reference, call))
        # The next layer could not take a result of another shape or dtype.
        wanted = call.results | {gradient_name(name): describe(x) for name, x in call.named.items()}
        for name, array in results.items():
            if wrong := misfit(name, wanted.get(name), describe(array)):
                raise Misbehaviour(name, f"{call.op.name}'s {wrong.describe()}")
        return results
