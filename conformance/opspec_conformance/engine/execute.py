"""Run one call on a backend, hold it to the contract, and bring back what it computed."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opspec import Backend, Unsupported
from opspec.expected import gradient_name
from opspec.runtime.methods import has_gradient, offers, op_forward, op_gradients
from opspec.spec.call import Call
from opspec.spec.dtypes import Array
from opspec_conformance.cases.views import lay_out
from opspec_conformance.engine.witness import GraphWitness

Arrays = dict[str, Array | None]
# Compiled functions, by the pass and the signature of the calls that they serve.
Graphs = dict[tuple[str, str], tuple[Callable[..., Any], GraphWitness]]

ONLY_MODE = "graph"  # of a `compile` that names no modes


class Misbehaviour(Exception):
    """The backend broke the contract in a way other than a wrong value."""

    def __init__(self, subject: str, message: str) -> None:
        super().__init__(message)
        self.subject = subject


class RanEagerly(Misbehaviour):
    def __init__(self) -> None:
        super().__init__("eager", "compile fell back to eager: the Python body ran each time")


def graph_modes(backend: Backend) -> tuple[str, ...]:
    return (tuple(backend.graph_modes) or (ONLY_MODE,)) if offers(backend, "compile") else ()


def execute(backend: Backend, call: Call, results: Arrays | None = None) -> Arrays:
    """The outputs and gradients as NumPy arrays by name, None where the backend gave None.

    `results` is filled as they come, so the forward ones survive a failure in the backward pass.
    """
    run, results = Run(backend, call), {} if results is None else results
    held = [_run_earlier(backend, earlier) for earlier in call.before]
    results.update(run.forward())
    for earlier in held:
        earlier.check_results_kept()
    if run.has_backward:
        if call.before:
            # As in any network, other calls come between a forward pass and its backward pass.
            _run_earlier(backend, call.before[0])
        results.update(run.backward())
    return results


def _run_earlier(backend: Backend, call: Call) -> "Run":
    run = Run(backend, call)
    try:
        run.forward()
        if run.has_backward:
            run.backward()
    except Unsupported:
        pass  # the call under test may still be supported
    return run


def _same_values(first: Array, second: Array) -> bool:
    if first.shape != second.shape:
        return False
    # A backend may hold integer labels in another width.
    return first.tobytes() == second.tobytes() or np.array_equal(
        first.astype(np.float64), second.astype(np.float64), equal_nan=True
    )


class Run:
    """The two passes of one call. Runs that are given the same `graphs` share compilations."""

    def __init__(self, backend: Backend, call: Call, graphs: Graphs | None = None) -> None:
        if not offers(backend, call.op.name):
            raise Unsupported(f"no {call.op.name} method")
        if call.dtype not in backend.dtypes:
            raise Unsupported(f"no {call.dtype}")
        self.backend, self.call, self.op = backend, call, call.op
        self._graphs = {} if graphs is None else graphs
        self._returned: list[tuple[str, Any, Array]] = []

    @property
    def has_backward(self) -> bool:
        return self.call.grad is not None and has_gradient(self.backend, self.op)

    def forward(self) -> Arrays:
        result = self._checked("forward", self._method(), self.op.inputs)
        if self.op.state and (
            not isinstance(result, (tuple, list)) or len(result) != len(self.op.outputs)
        ):
            wanted = ", ".join(self.op.outputs)
            raise Misbehaviour("result", f"{self.op.name} must return the tuple ({wanted})")
        return self._fetch(self.op.name_outputs(result))

    def backward(self) -> Arrays:
        backend, op, attrs = self.backend, self.op, self.call.attrs
        forward = None
        if self.call.mode and not (backend.graph_modes or offers(backend, f"{op.name}_grad")):
            # Nothing says that this `compile` can trace `vjp`, so `vjp` goes around it.
            forward = self._graph("under vjp", self._method(), op.inputs)[0]

        def gradients(grad: Any, *tensors: Any) -> Any:
            return op_gradients(backend, op, grad, tensors, attrs, forward)

        found = self._checked(None if forward else "backward", gradients, ("grad", *op.inputs))
        return self._fetch(dict(zip(map(gradient_name, op.differentiable), found, strict=True)))

    def check_results_kept(self) -> None:
        for name, tensor, copy in self._returned:
            if not _same_values(np.asarray(self.backend.to_numpy(tensor)), copy):
                raise Misbehaviour("reuse", f"a later call changed the {name} of an earlier one")

    def _method(self) -> Callable[..., Any]:
        backend, op, attrs = self.backend, self.op, self.call.attrs
        return lambda *tensors: op_forward(backend, op, tensors, attrs)

    def _fetch(self, tensors: dict[str, Any]) -> Arrays:
        results: Arrays = dict.fromkeys(tensors)
        for name, tensor in tensors.items():
            if tensor is not None:
                # A copy, as a backend may reuse its buffer in the next call.
                results[name] = copy = np.array(self.backend.to_numpy(tensor))
                self._returned.append((name, tensor, copy))
        return results

    def _tensors(self, names: tuple[str, ...], arrays: dict[str, Array]) -> list[Any]:
        views = self.call.views
        return [
            self.backend.from_numpy(lay_out(arrays[name], views.get(name)))
            if name in arrays
            else None
            for name in names
        ]

    def _checked(
        self, graph_name: str | None, function: Callable[..., Any], names: tuple[str, ...]
    ) -> Any:
        """`function` on the named tensors, which must stay as they are."""
        arrays, witness = self.call.tensors, GraphWitness()
        if self.call.mode and graph_name:
            function, witness = self._graph(graph_name, function, names)
            if not witness.runs:
                # Trace on other values, so that a graph which froze its data gives a wrong result.
                other = {name: np.roll(array, 1) for name, array in arrays.items()}
                function(*self._tensors(names, other))
        tensors = self._tensors(names, arrays)
        result = function(*tensors)
        if witness.fell_back:
            raise RanEagerly
        for name, tensor in zip(names, tensors, strict=True):
            kept = tensor is not None and name not in self.op.overwrites
            if kept and not _same_values(np.asarray(self.backend.to_numpy(tensor)), arrays[name]):
                what = "the incoming gradient" if name == "grad" else f"its input {name}"
                raise Misbehaviour(f"changed {name}", f"the backend changed {what}")
        return result

    def _graph(
        self, name: str, function: Callable[..., Any], names: tuple[str, ...]
    ) -> tuple[Callable[..., Any], GraphWitness]:
        """`function` in graph mode. What is compiled sees only the tensors that are present."""
        key = (name, self.call.signature)
        if key in self._graphs:
            return self._graphs[key]
        if not offers(self.backend, "compile"):
            raise Unsupported("no compile method")
        present, witness = [name in self.call.tensors for name in names], GraphWitness()

        def body(*tensors: Any) -> Any:
            witness.note(tensors[0])
            given = iter(tensors)
            return function(*[next(given) if there else None for there in present])

        mode = {} if self.call.mode == ONLY_MODE else {"mode": self.call.mode}
        graph = self.backend.compile(body, **mode)

        def run(*tensors: Any) -> Any:
            witness.runs += 1
            return graph(*[tensor for tensor in tensors if tensor is not None])

        self._graphs[key] = run, witness
        return run, witness
