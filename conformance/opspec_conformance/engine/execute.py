"""Run one call on a backend, hold it to the contract, and bring back what it computed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from opspec import Backend, Unsupported
from opspec.expected import gradient_name
from opspec.runtime.methods import offers
from opspec.spec.call import Call
from opspec.spec.dtypes import Array
from opspec_conformance.cases.views import lay_out
from opspec_conformance.engine import passes
from opspec_conformance.engine.guards import Guarded
from opspec_conformance.engine.passes import Function
from opspec_conformance.engine.reuse import Kept, same_values
from opspec_conformance.engine.witness import GraphWitness

Arrays = dict[str, Array | None]
# Compiled functions, by the pass and the calls that they serve.
Graphs = dict[tuple[str, str], "Graph"]

ONLY_MODE = "graph"  # of a `compile` that names no modes
_WARMING_CALLS = 2  # some caches fill only when they meet a tensor again
_OLD_TENSORS = 6  # with one, the allocator often gives its place to something else


class Misbehaviour(Exception):
    """The backend broke the contract in a way other than a wrong value."""

    def __init__(self, subject: str, message: str) -> None:
        super().__init__(message)
        self.subject = subject


class RanEagerly(Misbehaviour):
    def __init__(self) -> None:
        super().__init__("eager", "compile fell back to eager: the Python body ran each time")


class EarlierCallFailed(Exception):
    """A call that only prepares the one under test ended in `error`."""

    def __init__(self, error: BaseException, in_backward: bool) -> None:
        super().__init__(str(error))
        self.error, self.in_backward = error, in_backward


def graph_modes(backend: Backend) -> tuple[str, ...]:
    return (tuple(backend.graph_modes) or (ONLY_MODE,)) if offers(backend, "compile") else ()


def execute(backend: Backend, call: Call, results: Arrays | None = None) -> Arrays:
    """The outputs and gradients as NumPy arrays by name, None where the backend gave None.

    `results` is filled as they come, so the forward ones survive a failure in the backward pass.
    """
    results = {} if results is None else results
    graphs: Graphs = {}
    run = Run(backend, call, graphs, any_shape=True)
    held = [_run_earlier(backend, earlier, graphs) for earlier in call.before]
    if call.previous:
        run.kept = _used_and_changed(backend, call, graphs)
    results.update(run.forward())
    for earlier in held:
        earlier.check_untouched()
    if run.has_backward:
        if call.before:
            # As in any network, other calls come between a forward pass and its backward pass.
            _run_earlier(backend, call.before[0], graphs)
            run.check_untouched()
        results.update(run.backward())
    return results


def repeater(backend: Backend, call: Call) -> Callable[[Arrays], None]:
    """Fills its argument with the call's results each time, at little cost beyond the kernels."""
    run = Run(backend, call, watchful=False)

    def again(results: Arrays) -> None:
        results.update(run.forward())
        if run.has_backward:
            results.update(run.backward())

    return again


def _run_earlier(
    backend: Backend, call: Call, graphs: Graphs, kept: dict[str, Kept] | None = None
) -> "Run":
    run = Run(backend, call, graphs, any_shape=True)
    run.kept = kept or {}
    try:
        with _earlier(in_backward=False):
            run.forward()
        if run.has_backward:
            with _earlier(in_backward=True):
                run.backward()
    except Unsupported:
        pass  # the call under test may still be supported
    return run


@contextmanager
def _earlier(in_backward: bool) -> Iterator[None]:
    try:
        yield
    except Unsupported:
        raise
    except (Exception, SystemExit) as error:
        raise EarlierCallFailed(error, in_backward) from error


def _used_and_changed(backend: Backend, call: Call, graphs: Graphs) -> dict[str, Kept]:
    """Tensors that the backend has met with the previous values, and that now hold the call's."""
    first, now = replace(call.with_tensors(**call.previous), previous={}), call.tensors
    arrays = {k: array for k, array in first.tensors.items() if k not in call.op.overwrites}
    changed = [name for name in arrays if name in call.previous]
    kept = {name: Kept(backend, array) for name, array in arrays.items() if name not in changed}
    if call.recycled:
        old = {k: [Kept(backend, arrays[k]) for _ in range(_OLD_TENSORS)] for k in changed}
        for number in range(_OLD_TENSORS):
            _run_earlier(backend, first, graphs, kept | {k: old[k][number] for k in changed})
        return kept | {name: Kept.replacing(old[name], now[name]) for name in changed}
    kept |= {name: Kept.updatable(backend, arrays[name], now[name]) for name in changed}
    for _ in range(_WARMING_CALLS):
        _run_earlier(backend, first, graphs, kept)
    for name in changed:
        kept[name].write(now[name])
    return kept


class Graph:
    """A function in graph mode. What is compiled sees only the tensors that are present."""

    def __init__(self, backend: Backend, function: Function, present: list[bool], mode: str):
        if not offers(backend, "compile"):
            raise Unsupported("no compile method")
        self.witness = witness = GraphWitness()

        def body(*tensors: Any) -> Any:
            witness.note(tensors[0])
            given = iter(tensors)
            return function(*[next(given) if there else None for there in present])

        self._compiled = backend.compile(body, **({} if mode == ONLY_MODE else {"mode": mode}))

    def __call__(self, *tensors: Any) -> Any:
        return self._compiled(*[tensor for tensor in tensors if tensor is not None])


class Run:
    """The two passes of one call.

    Runs that are given the same `graphs` share compilations: with `any_shape`, even across shapes.
    One that is not `watchful` makes its inputs once, and does not look for damage.
    """

    def __init__(
        self,
        backend: Backend,
        call: Call,
        graphs: Graphs | None = None,
        any_shape: bool = False,
        watchful: bool = True,
    ) -> None:
        passes.require_methods(backend, call)
        if call.dtype not in backend.dtypes:
            raise Unsupported(f"no {call.dtype}")
        self.backend, self.call, self.op = backend, call, call.op
        self.kept: dict[str, Kept] = {}  # tensors to use in place of fresh ones
        self._graphs = {} if graphs is None else graphs
        self._any_shape, self._watchful = any_shape, watchful
        self._made: dict[str, Any] = {}
        self._given: list[tuple[str, Any, Guarded | None]] = []
        self._returned: list[tuple[str, Any, Array]] = []

    @property
    def has_backward(self) -> bool:
        return passes.differentiates(self.backend, self.call)

    def forward(self) -> Arrays:
        method = passes.forward_pass(self.backend, self.call)
        result = self._call("forward", method, self.op.inputs)
        if self.op.state and (
            not isinstance(result, (tuple, list)) or len(result) != len(self.op.outputs)
        ):
            wanted = ", ".join(self.op.outputs)
            raise Misbehaviour("result", f"{self.op.name} must return the tuple ({wanted})")
        return self._fetch(self.op.name_outputs(result))

    def backward(self) -> Arrays:
        backend, call, op = self.backend, self.call, self.op
        forward: Function | None = None
        if call.mode and not backend.graph_modes and passes.uses_vjp(backend, call):
            # Nothing says that this `compile` can trace `vjp`, so `vjp` goes around it.
            forward = self._graph("under vjp", passes.forward_pass(backend, call), op.inputs)
        gradients = passes.backward_pass(backend, call, forward)
        found = self._call(None if forward else "backward", gradients, ("grad", *op.inputs))
        named = zip(op.differentiable, found, strict=True)
        return self._fetch(
            {gradient_name(k): v for k, v in named if call.wanted is None or k in call.wanted}
        )

    def check_untouched(self) -> None:
        """What this run was given and has returned is still as it was."""
        self._check_inputs()
        self._check_results("a later call", "an earlier one")

    def _check_results(self, by: str, of: str) -> None:
        for name, tensor, copy in self._returned:
            if not same_values(np.asarray(self.backend.to_numpy(tensor)), copy):
                raise Misbehaviour("reuse", f"{by} changed the {name} of {of}")

    def _check_inputs(self) -> None:
        arrays = self.call.tensors
        for name, tensor, guard in self._given:
            what = "the incoming gradient" if name == "grad" else f"its input {name}"
            stays = name not in self.op.overwrites
            if stays and not same_values(np.asarray(self.backend.to_numpy(tensor)), arrays[name]):
                raise Misbehaviour(f"changed {name}", f"the backend changed {what}")
            if where := guard and guard.damage():
                raise Misbehaviour(f"wrote near {name}", f"the backend wrote {where} {what}")

    def _fetch(self, tensors: dict[str, Any]) -> Arrays:
        device = self.backend.device
        # A graph's runner may fetch its results to the host by itself.
        for name, tensor in tensors.items() if device != "cpu" and not self.call.mode else ():
            if tensor is not None and not self.backend.is_on_device(tensor):
                raise Misbehaviour("device", f"its {name} is not on the device {device}")
        # Copies, as a backend may reuse its buffer in the next call.
        results: Arrays = {
            name: None if tensor is None else np.array(self.backend.to_numpy(tensor))
            for name, tensor in tensors.items()
        }
        if self._watchful:
            # Only now, as a lazy backend may have run nothing before.
            self._check_inputs()
            self._check_results("the backward pass", "the forward pass")
            self._returned += [(k, tensors[k], v) for k, v in results.items() if v is not None]
        return results

    def _tensor(self, name: str, array: Array) -> Any:
        view = self.call.views.get(name)
        if not self._watchful:
            if name not in self._made or name in self.op.overwrites:
                self._made[name] = self.backend.from_numpy(lay_out(array, view))
            return self._made[name]
        guard = None
        if name in self.kept:
            tensor = self.kept[name].tensor
        elif array.size:
            guard = Guarded(array, view if array.ndim else None)
            tensor = self.backend.from_numpy(guard.array)
        else:
            tensor = self.backend.from_numpy(lay_out(array, view))
        self._given.append((name, tensor, guard))
        return tensor

    def _call(self, graph_name: str | None, function: Function, names: tuple[str, ...]) -> Any:
        call, arrays, witness = self.call, self.call.tensors, GraphWitness()
        if call.mode and graph_name:
            function = graph = self._graph(graph_name, function, names)
            witness = graph.witness
            if witness.meets_new(call.signature):
                # Trace on other values, so that a graph which froze its data gives a wrong result.
                other = {k: lay_out(np.roll(v, 1), call.views.get(k)) for k, v in arrays.items()}
                graph(*[self.backend.from_numpy(other[k]) if k in other else None for k in names])
        result = function(*[self._tensor(k, arrays[k]) if k in arrays else None for k in names])
        if witness.fell_back:
            raise RanEagerly
        return result

    def _graph(self, name: str, function: Function, names: tuple[str, ...]) -> Graph:
        call = self.call
        key = (name, call.program if self._any_shape else call.signature)
        if key not in self._graphs:
            present = [name in call.tensors for name in names]
            self._graphs[key] = Graph(self.backend, function, present, call.mode or ONLY_MODE)
        return self._graphs[key]
