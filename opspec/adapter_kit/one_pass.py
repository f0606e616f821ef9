"""Judge one pass of a graph mode by the bound that is propagated through the eager pass."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from opspec.adapter_kit.findings import Findings, Sides, with_spelled_gradients
from opspec.adapter_kit.replica import Arrays, Kind, Label, Pass, Replica
from opspec.graph.judging import Judged
from opspec.graph.symbols import Symbol
from opspec.spec.distances import same_bits
from opspec.spec.dtypes import FORMATS, HALVES
from opspec.spec.op import describe
from opspec.trace.bounded import Bounded
from opspec.trace.calls import INPUT, OUTPUT, PARAMETER
from opspec.trace.program import Program

_FORWARD = (Kind.TAPPED, Kind.OUTPUT, Kind.BUFFER)
_BACKWARD = (Kind.TAPPED_GRADIENT, Kind.GRADIENT)
TAPS = (Kind.TAPPED, Kind.TAPPED_GRADIENT)
# Correct modes are about as far from the exact result. This only decides where to look closer.
_FURTHER = 8


class OnePass:
    """`before` is an eager replica in the state from which the `graph` arrays were computed.

    With `probes`, each layer is judged on the graph mode's own inputs and incoming gradients.
    With a `half` type, any value of the graph mode may have been held in it.
    """

    def __init__(
        self, before: Replica, step: Pass, graph: Arrays, probes: Any, half: str | None
    ) -> None:
        self._before, self._step, self._probes = before, step, probes
        self._incoming = {key: x for key, x in graph.items() if key.kind is Kind.INCOMING}
        self._eager = self._rerun(self._copy())
        given = {key: x for key, x in graph.items() if key.kind in (*_FORWARD, *_BACKWARD)}
        if odd := _taps_of_one_mode(self._eager, given):
            self._probes = {name: x for name, x in probes.items() if _place(name) not in odd}
            given, self._eager = (
                {k: x for k, x in arrays.items() if k.kind not in TAPS or k.name in self._probes}
                for arrays in (given, self._eager)
            )
        # One mode may give zeros for a gradient that the other never reaches.
        for one, other in ((self._eager, given), (given, self._eager)):
            lacking = [key for key in other if key.kind in _BACKWARD and key not in one]
            one |= {key: np.zeros_like(other[key]) for key in lacking}
        for key, x in given.items():
            if x.dtype.name == half and key in self._eager:
                given[key] = x.astype(self._eager[key].dtype)
        self._graph, self._half = given, half
        # Whether a fault may hide within the bound of the whole pass.
        self.is_blunt = False

    def findings(self) -> Findings[Label]:
        if misfits := self._misfits():
            return Findings(faults=misfits)
        return with_spelled_gradients(lambda spells: [self._attempt(spells)])[0]

    def _attempt(self, spells_gradients: bool) -> Findings[Label]:
        trace = self._copy().record(self._step, self._probes, spells_gradients)
        self._program, self._accuracy = Program.of(trace), trace._summary.accuracy
        dtypes = {self._half, *(x.dtype for x in self._program.links)}
        self._tapped = self._taps()
        if self._probes is None:
            blind, (graph, eager) = self._judged(self._graph, self._eager)
            self.is_blunt = not dtypes.isdisjoint(HALVES) or any(
                _is_further(x, eager[key]) for key, x in graph.items()
            )
        else:
            (blind, (graph,)), eager = self._judged(self._graph), {}
            if any(x.is_wrong for x in graph.values()):
                _, (eager,) = self._judged(self._eager)
        found: Findings[Label] = Findings()
        for key, plain in self._eager.items():
            sides = Sides(self._graph[key], plain, graph.get(key), eager.get(key))
            cause = blind.get(key)
            if self._probes is not None and key in eager and eager[key].is_wrong:
                if not cause and key.kind in _BACKWARD:
                    found.hand_written.add(key)
                cause = cause or "a layer that is outside its bound in eager mode too"
            if same_bits(sides.tested, plain):
                found.shares[key] = 0.0
            else:
                found.add(key, sides, lambda: self._wide, cause, key.kind in _BACKWARD)
        return found

    @cached_property
    def _wide(self) -> Arrays:
        try:
            return self._rerun(self._copy(in_float64=True))
        except (RuntimeError, TypeError, ValueError):  # the model does not run in float64
            return {}

    def _copy(self, in_float64: bool = False) -> Replica:
        return self._before.eager_copy(tapped=self._probes is not None, in_float64=in_float64)

    def _rerun(self, replica: Replica) -> Arrays:
        arrays = replica.forward(self._step, self._probes)
        return arrays | (replica.backward(self._incoming) if self._step.training else {})

    def _misfits(self) -> dict[Label, list[str]]:
        def form(arrays: Arrays, key: Label) -> str:
            info = describe(arrays.get(key))
            return f"{info.dtype}{list(info.shape)}" if info else "nothing"

        forms = {k: (form(self._graph, k), form(self._eager, k)) for k in self._eager | self._graph}
        return {
            key: [f"the graph gives {graph}, and eager mode gives {eager}"]
            for key, (graph, eager) in forms.items()
            if graph != eager
        }

    def _judged(self, *sides: Arrays) -> tuple[dict[Label, str], list[dict[Label, Judged]]]:
        """At each tap, the graph goes on from the first side's values and gradients."""
        program, arrays = self._program, sides[0]
        outputs = {node.name: x for node, x in program.of_kind(OUTPUT).items()}
        ends = [key for key in self._eager if key.kind in (Kind.OUTPUT, Kind.BUFFER)]
        results = {key: outputs[str(n)] for n, key in enumerate(ends) if str(n) in outputs}
        gradients = {
            Label(Kind.GRADIENT, node.name.removeprefix("model.")): x
            for node, x in program.of_kind(PARAMETER).items()
        }
        grads = {Label(Kind.OUTPUT, key.name): x for key, x in self._incoming.items()}
        cuts = {}
        for name, (before, after) in self._tapped.items():
            value, gradient = Label(Kind.TAPPED, name), Label(Kind.TAPPED_GRADIENT, name)
            results[value], gradients[gradient], cuts[after] = before, after, arrays[value]
            grads |= {value: arrays[gradient]} if gradient in arrays else {}
        gradients = {key: x for key, x in gradients.items() if key in arrays}
        bounded = Bounded(program, results, gradients, cuts, same_draws=True, half=self._half)
        return bounded.blind, bounded.judge(sides, grads, self._accuracy)

    def _taps(self) -> Mapping[str, tuple[Symbol, Symbol]]:
        """The value before and after each probe is added."""
        inputs = {node.name: x for node, x in self._program.of_kind(INPUT).items()}
        names = {inputs.get(f"1.{n}"): name for n, name in enumerate(self._probes or ())}
        return {
            names[x.inputs[1]]: (x.inputs[0], x)
            for x in self._program.links
            if len(x.inputs) == 2 and x.inputs[0] and x.inputs[1] and x.inputs[1] in names
        }


def _is_further(graph: Judged, eager: Judged) -> bool:
    number = FORMATS.get(graph.expected.dtype)
    return number is not None and graph.distance > _FURTHER * max(eager.distance, number.u)


def _taps_of_one_mode(eager: Arrays, graph: Arrays) -> set[str]:
    """A model may call a layer in one mode, and do its work itself in the other."""
    return {_place(key.name) for key in eager.keys() ^ graph.keys() if key.kind is Kind.TAPPED}


def _place(tap: str) -> str:
    return tap.partition(" (")[0]
